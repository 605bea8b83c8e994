/* All that generated code may call. Stored code relies on these names, so none may ever go. */
#define _GNU_SOURCE
#include <math.h>
#include <string.h>
#include <time.h>

#include "stored.h"

/* LLVM calls out for float16 on x86 without F16C, and from float64 on any x86. A float16 travels
 * in the low bits of a float's register. Not every C compiler has these functions to lend. */
typedef union {
  float carrier;
  uint32_t bits;
} Half;

enum { SIGN = 0x8000, HALF_INFINITY = 0x7c00, HALF_NAN = 0x7e00, FRACTION_BITS = 10 };

static float from_half(float carrier) {
  uint32_t bits = (Half){carrier}.bits, exponent = bits >> FRACTION_BITS & 31;
  uint32_t fraction = bits & ((1 << FRACTION_BITS) - 1);
  float size = exponent == 31  ? (fraction ? NAN : INFINITY)
               : exponent == 0 ? fraction * 0x1p-24f
                               : (fraction | 1 << FRACTION_BITS) * 0x1p-25f * (1u << exponent);
  return bits & SIGN ? -size : size;
}

static float double_to_half(double value) {
  double size = fabs(value);
  uint32_t bits = isnan(value) ? HALF_NAN : HALF_INFINITY;
  if (size < 65520) { /* halfway past the largest float16 */
    int exponent = size < 0x1p-14 ? -14 : ilogb(size);
    bits = ((exponent + 14) << FRACTION_BITS) + lrint(ldexp(size, FRACTION_BITS - exponent));
  }
  return (Half){.bits = bits | (signbit(value) ? SIGN : 0)}.carrier;
}

static float float_to_half(float value) { return double_to_half(value); }

#define NAMED(function) {#function, (void *)function}
#define MATH(function) NAMED(function), NAMED(function##f)

static const struct {
  const char *name;
  void *address;
} IMPORTS[] = {
    NAMED(parallel_launch), NAMED(stop_requested), NAMED(clock_gettime),
    NAMED(memcpy), NAMED(memmove), NAMED(memset),
    {"__extendhfsf2", from_half}, {"__truncsfhf2", float_to_half}, {"__truncdfhf2", double_to_half},
    MATH(sin), MATH(cos), MATH(sincos), MATH(tan), MATH(asin), MATH(acos), MATH(atan), MATH(atan2),
    MATH(sinh), MATH(cosh), MATH(tanh), MATH(asinh), MATH(acosh), MATH(atanh),
    MATH(exp), MATH(exp2), MATH(exp10), MATH(expm1), MATH(log), MATH(log2), MATH(log10),
    MATH(log1p), MATH(pow), MATH(sqrt), MATH(cbrt), MATH(erf), MATH(erfc), MATH(ldexp),
    MATH(floor), MATH(ceil), MATH(trunc), MATH(round), MATH(rint), MATH(nearbyint),
    {"roundeven", nearbyint}, {"roundevenf", nearbyintf},
    MATH(fmod), MATH(fma), MATH(fmin), MATH(fmax),
};

void *tvm_ep_import(const char *name) {
  for (size_t i = 0; i < COUNT(IMPORTS); i++)
    if (strcmp(IMPORTS[i].name, name) == 0) return IMPORTS[i].address;
  return NULL;
}
