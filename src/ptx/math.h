// The special-function unit, conversions and bit counts.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/numeric.h"
#include "ptx/soft_fp8.h"
#include "ptx/thread.h"

namespace attentile::ptx {

// Approximate, with subnormals flushed to zero: good to about 2^-22, and tanh to 2^-11.
ATTENTILE_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// At most 1, and 0 for NaN. Hopper's special-function unit cannot saturate, so this adds an FADD.
ATTENTILE_DEVICE float exp2_saturated(float x) { return __saturatef(exp2(x)); }

ATTENTILE_DEVICE float log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

ATTENTILE_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

ATTENTILE_DEVICE float tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

ATTENTILE_DEVICE float fma(float a, float b, float c) { return fmaf(a, b, c); }
ATTENTILE_DEVICE float abs(float x) { return fabsf(x); }

// With one NaN operand, the other.
ATTENTILE_DEVICE float max(float a, float b) { return fmaxf(a, b); }

// Into [0, 1], and 0 for NaN. It can fuse with the addition or multiplication that gives `x`.
ATTENTILE_DEVICE float saturate(float x) { return __saturatef(x); }

// Rounds both to nearest, ties to even.
template <class Element>
ATTENTILE_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair = 0;
  if constexpr (std::is_same_v<Element, Bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Two E4M3 numbers: rounded to nearest, ties to even, and saturated at 448. NaN stays NaN.
ATTENTILE_DEVICE uint16_t pack_fp8(float low, float high) {
#ifdef ATTENTILE_BEFORE_ADA
  return static_cast<uint16_t>(soft_round_to_fp8(low) | soft_round_to_fp8(high) << 8U);
#else
  uint16_t pair = 0;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#endif
}

// Four, with `a` in the lowest byte. In one statement, the second conversion also joins the halves.
ATTENTILE_DEVICE uint32_t pack_fp8(float a, float b, float c, float d) {
#ifdef ATTENTILE_BEFORE_ADA
  return pack_fp8(a, b) | uint32_t{pack_fp8(c, d)} << 16U;
#else
  uint32_t word = 0;
  asm("{ .reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
#endif
}

// Two E4M3 numbers as two of FP16, exactly.
ATTENTILE_DEVICE uint32_t widen_fp8(uint16_t pair) {
#ifdef ATTENTILE_BEFORE_ADA
  uint32_t wide = shrunk_fp16_pair(pair);
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(wide) : "r"(kFp16Pair256));
  return wide;
#else
  uint32_t wide = 0;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(pair));
  return wide;
#endif
}

// Byte i of the result is the byte that hex digit i of `choice` names: 0 to 3 of `low`, 4 to 7 of
// `high`.
ATTENTILE_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t choice) {
  return __byte_perm(low, high, choice);
}

ATTENTILE_DEVICE uint32_t bits_of(float x) { return __float_as_uint(x); }
ATTENTILE_DEVICE float float_of(uint32_t bits) { return __uint_as_float(bits); }

ATTENTILE_DEVICE float to_float(float x) { return x; }
ATTENTILE_DEVICE float to_float(Bf16 x) { return __uint_as_float(uint32_t{x.bits} << 16U); }

ATTENTILE_DEVICE float to_float(Fp16 x) {
  float wide = 0;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// A word whose lowest `count` bits are set; all of them from 32 up.
ATTENTILE_DEVICE uint32_t low_bits(uint32_t count) { return cuda::ptx::bmsk_clamp(0, count); }

ATTENTILE_DEVICE int count_ones(uint32_t word) { return __popc(word); }
ATTENTILE_DEVICE int leading_zeros(uint32_t word) { return __clz(static_cast<int>(word)); }

}  // namespace attentile::ptx
