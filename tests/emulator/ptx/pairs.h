// The emulated src/ptx/pairs.h.
#pragma once

#include <cstdint>

#include "ptx/math.h"

namespace attentile::ptx {

template <int kPair>
uint32_t extend_signs(uint32_t word) {
  const auto widened = [word](uint32_t byte) -> uint32_t {
    return static_cast<uint16_t>(static_cast<int8_t>(word >> 8 * byte));
  };
  return widened(2 * kPair) | widened(2 * kPair + 1) << 16U;
}

inline uint32_t multiply_bf16(uint32_t a, uint32_t b) {
  constexpr uint32_t kHigh = 0xFFFF0000;
  return pack<Bf16>(float_of(a << 16U) * float_of(b << 16U),
                    float_of(a & kHigh) * float_of(b & kHigh));
}

}  // namespace attentile::ptx
