// From BF16 to FP16, whose range a power of two for each row makes up for.
#pragma once

#include <cstdint>

#include "core/numeric.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/registers.h"

namespace attentile::tile {

// Takes one of the thread's rows whose words still hold BF16, and returns the scale to multiply its
// products by. Every number from 2^-31 of the row's largest stays exact.
template <int kColumns>
ATTENTILE_DEVICE float rescale_to_fp16(Operand<Fp16, kColumns>& operand, int row) {
  constexpr int kWords = kColumns / 8;
  constexpr uint32_t kTopExponent = 127 + 14;
  const auto word = [&](int i) -> uint32_t& { return operand.words[i / 2][i % 2 * 2 + row]; };
  const auto low = [&](int i) { return ptx::float_of(word(i) << 16U); };
  const auto high = [&](int i) { return ptx::float_of(word(i) & 0xFFFF0000U); };
  float largest = 0x1p-100F;
  ATTENTILE_UNROLL
  for (int i = 0; i < kWords; ++i) {
    largest = ptx::max(largest, ptx::max(ptx::abs(low(i)), ptx::abs(high(i))));
  }
  const uint32_t exponent = ptx::bits_of(quad_max(largest)) >> 23U;
  const float factor = ptx::float_of((127 + kTopExponent - exponent) << 23U);
  ATTENTILE_UNROLL
  for (int i = 0; i < kWords; ++i) word(i) = ptx::pack<Fp16>(low(i) * factor, high(i) * factor);
  return ptx::float_of((127 + exponent - kTopExponent) << 23U);
}

}  // namespace attentile::tile
