/* What this CPU is and what it can run, from CPUID or from the kernel's hardware capabilities.
 * /proc/cpuinfo is not asked: Windows has none, and under an emulator it describes another CPU. */
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "host/host.h"

#define BIT(number) (1u << (number))
#define AMD 0x80000001

enum { EAX, EBX, ECX, EDX };
enum { FIRST_CAPABILITIES, SECOND_CAPABILITIES };
enum { YMM = 0x6, ZMM = 0xe6, APX = BIT(19) }; /* registers that the system must save, in XCR0 */

/* A feature that generated code may use, by LLVM's name. Each machine knows those of both
 * architectures, since it can compile for either. */
typedef struct {
  const char *name;
  unsigned word, bits;
  unsigned leaf, subleaf, saved; /* on x86 */
} Feature;

static const Feature X86_FEATURES[] = {
    {"sse3", ECX, BIT(0), 1, 0},
    {"ssse3", ECX, BIT(9), 1, 0},
    {"fma", ECX, BIT(12), 1, 0, YMM},
    {"sse4.1", ECX, BIT(19), 1, 0},
    {"sse4.2", ECX, BIT(20), 1, 0},
    {"movbe", ECX, BIT(22), 1, 0},
    {"popcnt", ECX, BIT(23), 1, 0},
    {"avx", ECX, BIT(28), 1, 0, YMM},
    {"f16c", ECX, BIT(29), 1, 0, YMM},
    {"bmi", EBX, BIT(3), 7, 0},
    {"avx2", EBX, BIT(5), 7, 0, YMM},
    {"bmi2", EBX, BIT(8), 7, 0},
    {"avx512f", EBX, BIT(16), 7, 0, ZMM},
    {"avx512dq", EBX, BIT(17), 7, 0, ZMM},
    {"adx", EBX, BIT(19), 7, 0},
    {"avx512ifma", EBX, BIT(21), 7, 0, ZMM},
    {"avx512cd", EBX, BIT(28), 7, 0, ZMM},
    {"avx512bw", EBX, BIT(30), 7, 0, ZMM},
    {"avx512vl", EBX, BIT(31), 7, 0, ZMM},
    {"avx512vbmi", ECX, BIT(1), 7, 0, ZMM},
    {"avx512vbmi2", ECX, BIT(6), 7, 0, ZMM},
    {"gfni", ECX, BIT(8), 7, 0},
    {"avx512vnni", ECX, BIT(11), 7, 0, ZMM},
    {"avx512bitalg", ECX, BIT(12), 7, 0, ZMM},
    {"avx512vpopcntdq", ECX, BIT(14), 7, 0, ZMM},
    {"avx512fp16", EDX, BIT(23), 7, 0, ZMM},
    {"avxvnni", EAX, BIT(4), 7, 1, YMM},
    {"avx512bf16", EAX, BIT(5), 7, 1, ZMM},
    {"avxifma", EAX, BIT(23), 7, 1, YMM},
    {"avxvnniint8", EDX, BIT(4), 7, 1, YMM},
    {"avxneconvert", EDX, BIT(5), 7, 1, YMM},
    {"avxvnniint16", EDX, BIT(10), 7, 1, YMM},
    {"egpr", EDX, BIT(21), 7, 1, APX},
    {"avx10.2", EBX, 0xfe, 0x24, 0, ZMM}, /* a version of 2 or more */
    {"lzcnt", ECX, BIT(5), AMD, 0},
    {"sse4a", ECX, BIT(6), AMD, 0},
    {"xop", ECX, BIT(11), AMD, 0, YMM},
    {"fma4", ECX, BIT(16), AMD, 0, YMM},
    {"tbm", ECX, BIT(21), AMD, 0},
};

static const Feature ARM_FEATURES[] = {
    {"neon", FIRST_CAPABILITIES, BIT(1)},
    {"fullfp16", FIRST_CAPABILITIES, BIT(10)},
    {"rdm", FIRST_CAPABILITIES, BIT(12)},
    {"complxnum", FIRST_CAPABILITIES, BIT(14)},
    {"sha3", FIRST_CAPABILITIES, BIT(17)},
    {"dotprod", FIRST_CAPABILITIES, BIT(20)},
    {"sve", FIRST_CAPABILITIES, BIT(22)},
    {"fp16fml", FIRST_CAPABILITIES, BIT(23)},
    {"sve2", SECOND_CAPABILITIES, BIT(1)},
    {"i8mm", SECOND_CAPABILITIES, BIT(13)},
    {"bf16", SECOND_CAPABILITIES, BIT(14)},
};

#if defined(__x86_64__) || defined(_M_X64)
#define ARCHITECTURE "x86_64"
#define FEATURES X86_FEATURES

#ifdef _MSC_VER
#include <intrin.h>

static void ask(unsigned leaf, unsigned subleaf, unsigned words[4]) {
  __cpuidex((int *)words, leaf, subleaf);
}

static unsigned read_xcr0(void) { return (unsigned)_xgetbv(0); }
#else
#include <cpuid.h>

static void ask(unsigned leaf, unsigned subleaf, unsigned words[4]) {
  __cpuid_count(leaf, subleaf, words[EAX], words[EBX], words[ECX], words[EDX]);
}

static unsigned read_xcr0(void) {
  unsigned low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}
#endif

static unsigned cpuid(unsigned leaf, unsigned subleaf, unsigned word) {
  unsigned words[4];
  ask(leaf & 0x80000000, 0, words); /* gives the last leaf of that range */
  if (words[EAX] < leaf) return 0;
  ask(leaf, subleaf, words);
  return words[word];
}

static bool detect(const Feature *feature) {
  bool has_xcr0 = cpuid(1, 0, ECX) & BIT(27);
  unsigned saved = has_xcr0 ? read_xcr0() : 0;
  return cpuid(feature->leaf, feature->subleaf, feature->word) & feature->bits &&
         (saved & feature->saved) == feature->saved;
}

/* The CPU's vendor, family and model, as Linux numbers them. Tuning logs store this text. */
EXPORT void tvm_ep_cpu_model(char *text, size_t room) {
  unsigned vendor[4] = {cpuid(0, 0, EBX), cpuid(0, 0, EDX), cpuid(0, 0, ECX)};
  unsigned version = cpuid(1, 0, EAX), family = version >> 8 & 15, model = version >> 4 & 15;
  if (family == 15) family += version >> 20 & 255;
  if (family >= 6) model += (version >> 16 & 15) << 4;
  snprintf(text, room, "%s-%u-%u", (const char *)vendor, family, model);
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

#define ARCHITECTURE "aarch64"
#define FEATURES ARM_FEATURES

static bool detect(const Feature *feature) {
  return getauxval(feature->word == FIRST_CAPABILITIES ? AT_HWCAP : AT_HWCAP2) & feature->bits;
}

/* The CPU's implementer and part, as Linux prints them. Tuning logs store this text. */
EXPORT void tvm_ep_cpu_model(char *text, size_t room) {
  uint64_t id = 0;
  bool may_read_id = getauxval(AT_HWCAP) & BIT(11);
  if (may_read_id) __asm__ volatile("mrs %0, midr_el1" : "=r"(id));
  snprintf(text, room, "0x%02x-0x%03x", (unsigned)(id >> 24 & 255), (unsigned)(id >> 4 & 4095));
}

#else
#error "tvm_ep's library is for x86-64, and for AArch64 on Linux"
#endif

const char *tvm_ep_architecture(void) { return ARCHITECTURE; }

/* An architecture's features in turn, and then NULL. */
EXPORT const char *tvm_ep_feature_name(const char *architecture, size_t number) {
  if (strcmp(architecture, "x86_64") == 0)
    return number < COUNT(X86_FEATURES) ? X86_FEATURES[number].name : NULL;
  return number < COUNT(ARM_FEATURES) ? ARM_FEATURES[number].name : NULL;
}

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
