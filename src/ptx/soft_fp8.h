// E4M3 conversions in plain arithmetic, for cards that have no instruction for them.
#pragma once

#include <bit>
#include <cstdint>

#include "core/numeric.h"

namespace attentile::ptx {

// Rounds to nearest, ties to even, and saturates at 448. NaN stays NaN.
ATTENTILE_HOST_DEVICE uint32_t soft_round_to_fp8(float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  const uint32_t magnitude = bits & 0x7FFFFFFFU;
  if (magnitude > 0x7F800000U) return 0x7F;
  const uint32_t bounded = lesser(magnitude, std::bit_cast<uint32_t>(448.0F));
  // Just above `rounder`, floats are as far apart as E4M3 is around x. So the sum counts steps.
  const uint32_t exponent = greater(bounded >> 23U, 127U - 6);
  const uint32_t rounder = (exponent + 20) << 23U;
  const float sum = std::bit_cast<float>(bounded) + std::bit_cast<float>(rounder);
  const uint32_t steps = std::bit_cast<uint32_t>(sum) - rounder;
  return (8 * (exponent - (127 - 6)) + steps) | (bits >> 24U & 0x80U);
}

inline constexpr uint32_t kFp16Pair256 = 0x5C005C00;

// Two E4M3 numbers as FP16, each 256 times too small.
ATTENTILE_HOST_DEVICE uint32_t shrunk_fp16_pair(uint32_t pair) {
  const uint32_t bytes = (pair << 8U & 0xFF00U) | (pair << 16U & 0xFF000000U);
  const uint32_t fields = bytes >> 1U & 0x3F803F80U;
  // Only NaN's seven ones carry into the exponent's top bit.
  return (bytes & 0x80008000U) | fields | ((fields + 0x00800080U) & 0x40004000U);
}

}  // namespace attentile::ptx
