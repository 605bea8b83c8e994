/* What this CPU can run. We ask the CPU itself, since /proc/cpuinfo is wrong under an emulator. */
#include <stdatomic.h>
#include <string.h>

#include "stored.h"

#define BIT(number) (1u << (number))

#if defined(__x86_64__)
#include <cpuid.h>

const char ARCHITECTURE[] = "x86_64";

enum { EAX, EBX, ECX, EDX };
enum { YMM = 0x6, ZMM = 0xe6, APX = BIT(19) }; /* registers that the system must save, in XCR0 */
#define AMD 0x80000001

static const struct Feature {
  const char *name;
  unsigned leaf, subleaf, word, bits, saved;
} FEATURES[] = {
    {"sse3", 1, 0, ECX, BIT(0)},
    {"ssse3", 1, 0, ECX, BIT(9)},
    {"fma", 1, 0, ECX, BIT(12), YMM},
    {"sse4.1", 1, 0, ECX, BIT(19)},
    {"sse4.2", 1, 0, ECX, BIT(20)},
    {"movbe", 1, 0, ECX, BIT(22)},
    {"popcnt", 1, 0, ECX, BIT(23)},
    {"avx", 1, 0, ECX, BIT(28), YMM},
    {"f16c", 1, 0, ECX, BIT(29), YMM},
    {"bmi", 7, 0, EBX, BIT(3)},
    {"avx2", 7, 0, EBX, BIT(5), YMM},
    {"bmi2", 7, 0, EBX, BIT(8)},
    {"avx512f", 7, 0, EBX, BIT(16), ZMM},
    {"avx512dq", 7, 0, EBX, BIT(17), ZMM},
    {"adx", 7, 0, EBX, BIT(19)},
    {"avx512ifma", 7, 0, EBX, BIT(21), ZMM},
    {"avx512cd", 7, 0, EBX, BIT(28), ZMM},
    {"avx512bw", 7, 0, EBX, BIT(30), ZMM},
    {"avx512vl", 7, 0, EBX, BIT(31), ZMM},
    {"avx512vbmi", 7, 0, ECX, BIT(1), ZMM},
    {"avx512vbmi2", 7, 0, ECX, BIT(6), ZMM},
    {"gfni", 7, 0, ECX, BIT(8)},
    {"avx512vnni", 7, 0, ECX, BIT(11), ZMM},
    {"avx512bitalg", 7, 0, ECX, BIT(12), ZMM},
    {"avx512vpopcntdq", 7, 0, ECX, BIT(14), ZMM},
    {"avx512fp16", 7, 0, EDX, BIT(23), ZMM},
    {"avxvnni", 7, 1, EAX, BIT(4), YMM},
    {"avx512bf16", 7, 1, EAX, BIT(5), ZMM},
    {"avxifma", 7, 1, EAX, BIT(23), YMM},
    {"avxvnniint8", 7, 1, EDX, BIT(4), YMM},
    {"avxneconvert", 7, 1, EDX, BIT(5), YMM},
    {"avxvnniint16", 7, 1, EDX, BIT(10), YMM},
    {"egpr", 7, 1, EDX, BIT(21), APX},
    {"avx10.2", 0x24, 0, EBX, 0xfe, ZMM}, /* a version of 2 or more */
    {"lzcnt", AMD, 0, ECX, BIT(5)},
    {"sse4a", AMD, 0, ECX, BIT(6)},
    {"xop", AMD, 0, ECX, BIT(11), YMM},
    {"fma4", AMD, 0, ECX, BIT(16), YMM},
    {"tbm", AMD, 0, ECX, BIT(21)},
};

static unsigned cpuid(unsigned leaf, unsigned subleaf, unsigned word) {
  unsigned words[4] = {0};
  __get_cpuid_count(leaf, subleaf, words + EAX, words + EBX, words + ECX, words + EDX);
  return words[word];
}

static unsigned saved_registers(void) {
  unsigned low = 0, high, has_xgetbv = cpuid(1, 0, ECX) & BIT(27);
  if (has_xgetbv) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

static bool detect(const struct Feature *feature) {
  return cpuid(feature->leaf, feature->subleaf, feature->word) & feature->bits &&
         (saved_registers() & feature->saved) == feature->saved;
}

#elif defined(__aarch64__)
#include <sys/auxv.h>

const char ARCHITECTURE[] = "aarch64";

static const struct Feature {
  const char *name;
  unsigned word, bits;
} FEATURES[] = {
    {"neon", AT_HWCAP, BIT(1)},  {"fullfp16", AT_HWCAP, BIT(10)},
    {"rdm", AT_HWCAP, BIT(12)},  {"complxnum", AT_HWCAP, BIT(14)},
    {"sha3", AT_HWCAP, BIT(17)}, {"dotprod", AT_HWCAP, BIT(20)},
    {"sve", AT_HWCAP, BIT(22)},  {"fp16fml", AT_HWCAP, BIT(23)},
    {"sve2", AT_HWCAP2, BIT(1)}, {"i8mm", AT_HWCAP2, BIT(13)},
    {"bf16", AT_HWCAP2, BIT(14)},
};

static bool detect(const struct Feature *feature) {
  return getauxval(feature->word) & feature->bits;
}

#else
#error "tvm_ep works on x86-64 and AArch64"
#endif

bool tvm_ep_has_feature(const char *name) {
  enum { UNKNOWN, ABSENT, PRESENT };
  static atomic_int answers[COUNT(FEATURES)]; /* a hypervisor makes asking slow */
  for (size_t i = 0; i < COUNT(FEATURES); i++) {
    if (strcmp(FEATURES[i].name, name) != 0) continue;
    if (answers[i] == UNKNOWN) answers[i] = detect(FEATURES + i) ? PRESENT : ABSENT;
    return answers[i] == PRESENT;
  }
  return false;
}
