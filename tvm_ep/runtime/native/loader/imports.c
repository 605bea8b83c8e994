/* All that generated code may call. Stored code relies on these names, so none may ever go. */
#include <math.h>
#include <string.h>

#include "loader/loader.h"

/* LLVM calls out for float16 on x86 without F16C, and from float64 on any x86. A float16 travels
 * in the low bits of a float's register. Not every C compiler has these functions to lend. */
typedef union {
  float carrier;
  uint32_t bits;
} Float16;

enum { SIGN = 0x8000, FLOAT16_INFINITY = 0x7c00, FLOAT16_NAN = 0x7e00, FRACTION_BITS = 10 };

static float from_float16(float carrier) {
  uint32_t bits = (Float16){carrier}.bits, exponent = bits >> FRACTION_BITS & 31;
  uint32_t fraction = bits & ((1 << FRACTION_BITS) - 1);
  float size = exponent == 31  ? (fraction ? NAN : INFINITY)
               : exponent == 0 ? fraction * 0x1p-24f
                               : (fraction | 1 << FRACTION_BITS) * 0x1p-25f * (1u << exponent);
  return bits & SIGN ? -size : size;
}

static float double_to_float16(double value) {
  double size = fabs(value);
  uint32_t bits = isnan(value) ? FLOAT16_NAN : FLOAT16_INFINITY;
  if (size < 65520) { /* halfway past the largest float16 */
    int exponent = size < 0x1p-14 ? -14 : ilogb(size);
    bits = ((exponent + 14) << FRACTION_BITS) + lrint(ldexp(size, FRACTION_BITS - exponent));
  }
  return (Float16){.bits = bits | (signbit(value) ? SIGN : 0)}.carrier;
}

static float float_to_float16(float value) { return double_to_float16(value); }

/* LLVM makes calls to these, which not every C library has. */
static void sine_and_cosine(double x, double *sine, double *cosine) {
  *sine = sin(x);
  *cosine = cos(x);
}

static void sine_and_cosine_of_float(float x, float *sine, float *cosine) {
  *sine = sinf(x);
  *cosine = cosf(x);
}

static double power_of_ten(double x) { return pow(10, x); }
static float power_of_ten_of_float(float x) { return powf(10, x); }
static float scaled_float(float x, int exponent) { return (float)ldexp(x, exponent); }

#define AS(name, function) {name, (void *)function, UNIFORM}
#define MIXED(name, function) {name, (void *)function, FLOAT_AND_INTEGERS}
#define NAMED(function) AS(#function, function)
#define MATH(function) NAMED(function), NAMED(function##f)

static const Import IMPORTS[] = {
    NAMED(queue_kernel), NAMED(has_run_ended), NAMED(memcpy), NAMED(memmove), NAMED(memset),
    AS("__extendhfsf2", from_float16), AS("__truncsfhf2", float_to_float16),
    AS("__truncdfhf2", double_to_float16),
    MIXED("sincos", sine_and_cosine), MIXED("sincosf", sine_and_cosine_of_float),
    MIXED("ldexp", ldexp), MIXED("ldexpf", scaled_float),
    AS("exp10", power_of_ten), AS("exp10f", power_of_ten_of_float),
    MATH(sin), MATH(cos), MATH(tan), MATH(asin), MATH(acos), MATH(atan), MATH(atan2),
    MATH(sinh), MATH(cosh), MATH(tanh), MATH(asinh), MATH(acosh), MATH(atanh),
    MATH(exp), MATH(exp2), MATH(expm1), MATH(log), MATH(log2), MATH(log10),
    MATH(log1p), MATH(pow), MATH(sqrt), MATH(cbrt), MATH(erf), MATH(erfc),
    MATH(floor), MATH(ceil), MATH(trunc), MATH(round), MATH(rint), MATH(nearbyint),
    AS("roundeven", nearbyint), AS("roundevenf", nearbyintf),
    MATH(fmod), MATH(fma), MATH(fmin), MATH(fmax),
};

const Import *tvm_ep_import(const char *name) {
  for (size_t i = 0; i < COUNT(IMPORTS); i++)
    if (strcmp(IMPORTS[i].name, name) == 0) return IMPORTS + i;
  return NULL;
}
