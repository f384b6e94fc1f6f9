// The special-function unit, conversions and bit counts.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/numeric.h"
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
