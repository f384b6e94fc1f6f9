// From a group of floats to its 8-bit numbers.
#pragma once

#include <cfloat>
#include <cstdint>

#include "core/quantisation.h"
#include "portable/chunk.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/bytes.h"

namespace attentile::gpu {

// What one thread turns into a chunk of an image.
inline constexpr int kChunkChannels = portable::kAccessBytes;
using Channels = portable::Floats<kChunkChannels>;
using ChannelBytes = portable::Chunk<uint32_t, kChunkChannels / 4>;

// A magnitude's bits order as it does, and put NaN on top, where a maximum of floats would drop it.
ATTENTILE_DEVICE uint32_t largest_magnitude(const Channels& values, uint32_t largest = 0) {
  ATTENTILE_UNROLL
  for (const float value : values.at) largest = greater(largest, ptx::bits_of(value) & 0x7FFFFFFFU);
  return largest;
}

class Divider {
 public:
  Divider() = default;
  ATTENTILE_DEVICE explicit Divider(float step) : step_(step), inverse_(ptx::reciprocal(step)) {}

  // With one correction. E4M3's ties are common among 16-bit numbers, and fall as a division's do.
  ATTENTILE_DEVICE float quotient(float value) const {
    const float guess = value * inverse_;
    return ptx::fma(ptx::fma(-guess, step_, value), inverse_, guess);
  }

  ATTENTILE_DEVICE float inverse() const { return inverse_; }

  // A value that has overflowed saturates.
  ATTENTILE_DEVICE ChannelBytes quantise(const Channels& values, bool to_int8) const {
    const auto in_words = [&](auto pack, auto divide) {
      ChannelBytes bytes;
      ATTENTILE_UNROLL
      for (int word = 0; word < kChunkChannels / 4; ++word) {
        const float* x = &values.at[4 * word];
        bytes.at[word] = pack(divide(x[0]), divide(x[1]), divide(x[2]), divide(x[3]));
      }
      return bytes;
    };
    if (to_int8) {
      constexpr float kSpread = 2 * kLargestInt8;
      return in_words([](auto... four) { return tile::low_bytes(four...); },
                      [&](float x) {
                        const float share =
                            ptx::saturate(ptx::fma(x, inverse_ * (1 / kSpread), 0.5F));
                        return ptx::fma(share, kSpread, tile::kRoundsToInteger - kLargestInt8);
                      });
    }
    return in_words([](auto... four) { return ptx::pack_fp8(four...); },
                    [&](float x) { return quotient(clamped(x, -FLT_MAX, FLT_MAX)); });
  }

 private:
  float step_;
  float inverse_;
};

}  // namespace attentile::gpu
