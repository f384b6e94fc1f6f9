// The emulated src/ptx/math.h. The special functions are the host's, so closer than the chip's.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "core/numeric.h"
#include "ptx/thread.h"

namespace attentile::emulator {

inline float flush_subnormal(float x) {
  return __builtin_fabsf(x) < 0x1p-126F ? __builtin_copysignf(0.0F, x) : x;
}

// Drops the low bits of a word, rounding to nearest with ties to even.
inline uint32_t round_off(uint32_t word, uint32_t bits) {
  return (word + (1U << (bits - 1)) - 1 + ((word >> bits) & 1U)) >> bits;
}

inline constexpr uint32_t kNan16 = 0x7FFF;  // in both 16-bit types
inline constexpr uint32_t kFp16BiasGap = (127U - 15U) << 23U;

inline uint32_t bf16_bits(float x) {
  return __builtin_isnan(x) != 0 ? kNan16 : round_off(std::bit_cast<uint32_t>(x), 16);
}

inline uint32_t fp16_bits(float x) {
  if (__builtin_isnan(x) != 0) return kNan16;
  const uint32_t sign = (std::bit_cast<uint32_t>(x) >> 16U) & 0x8000U;
  const float magnitude = __builtin_fabsf(x);
  if (magnitude >= 0x1p16F) return sign | 0x7C00U;
  // Floats just above one half are 2^-24 apart, as FP16's subnormals are.
  if (magnitude < 0x1p-14F) return sign | (std::bit_cast<uint32_t>(magnitude + 0.5F) & 0x7FFU);
  return sign | round_off(std::bit_cast<uint32_t>(magnitude) - kFp16BiasGap, 13);
}

}  // namespace attentile::emulator

namespace attentile::ptx {

inline float exp2(float x) { return x < -126.0F ? 0.0F : __builtin_exp2f(x); }

inline float exp2_saturated(float x) {
  return __builtin_isnan(x) != 0 ? 0.0F : exp2(lesser(x, 0.0F));
}

inline float log2(float x) { return __builtin_log2f(emulator::flush_subnormal(x)); }

inline float reciprocal(float x) {
  return emulator::flush_subnormal(1.0F / emulator::flush_subnormal(x));
}

inline float tanh(float x) { return __builtin_tanhf(x); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float abs(float x) { return __builtin_fabsf(x); }
inline float max(float a, float b) { return a < b || __builtin_isnan(a) != 0 ? b : a; }

template <class Element>
uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<Element, Bf16>) {
    return emulator::bf16_bits(low) | emulator::bf16_bits(high) << 16U;
  } else {
    return emulator::fp16_bits(low) | emulator::fp16_bits(high) << 16U;
  }
}

inline float to_float(float x) { return x; }
inline float to_float(Bf16 x) { return std::bit_cast<float>(uint32_t{x.bits} << 16U); }

// Free of branches, so that loops over it vectorise.
inline float to_float(Fp16 x) {
  const uint32_t magnitude = x.bits & 0x7FFFU;
  const uint32_t if_subnormal = magnitude < 0x400U ? ~0U : 0U;
  const uint32_t top_exponent = magnitude >= 0x7C00U ? 0x7F800000U : 0U;
  const uint32_t normal = ((magnitude << 13U) + emulator::kFp16BiasGap) | top_exponent;
  const auto subnormal =
      std::bit_cast<uint32_t>(static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24F);
  const uint32_t sign = (x.bits & 0x8000U) << 16U;
  return std::bit_cast<float>(sign | (subnormal & if_subnormal) | (normal & ~if_subnormal));
}

inline uint32_t low_bits(uint32_t count) { return count >= 32 ? ~0U : (1U << count) - 1; }
inline int count_ones(uint32_t word) { return std::popcount(word); }
inline int leading_zeros(uint32_t word) { return std::countl_zero(word); }

}  // namespace attentile::ptx
