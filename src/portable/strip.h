// A strip: 128 neighbouring channels of one of V4's entries, which a warp holds, four to a lane.
// An entry has one strip or four, and RoPE turns the upper half of its last.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/append.h"
#include "core/entry_cache.h"
#include "portable/chunk.h"
#include "portable/octet.h"
#include "ptx/early_load.h"
#include "ptx/math.h"
#include "ptx/thread.h"

namespace attentile::gpu::portable {

inline constexpr int kQuadChannels = 4;
inline constexpr int kStripChannels = kWarpLanes * kQuadChannels;
inline constexpr int kMostStrips = V4Format::kChannels / kStripChannels;
inline constexpr int kHalfWarpLanes = kWarpLanes / 2;

using Quad = Floats<kQuadChannels>;

ATTENTILE_DEVICE int quad_channel(int strip) {
  return strip * kStripChannels + lane_in_warp() * kQuadChannels;
}

ATTENTILE_DEVICE bool in_upper_half() { return lane_in_warp() >= kHalfWarpLanes; }

// The quad of make(0) to make(3).
template <class Make>
ATTENTILE_DEVICE Quad quad_of(const Make& make) {
  Quad quad;
  ATTENTILE_UNROLL
  for (int i = 0; i < kQuadChannels; ++i) quad.at[i] = make(i);
  return quad;
}

template <class Element>
ATTENTILE_DEVICE Quad unpacked(uint32_t low, uint32_t high) {
  return quad_of([&](int i) {
    const uint32_t word = i < 2 ? low : high;
    if constexpr (std::is_same_v<Element, Bf16>) {
      return ptx::float_of(i % 2 == 0 ? word << 16U : word & 0xFFFF0000U);
    } else {
      return ptx::to_float(Fp16{static_cast<uint16_t>(word >> 16 * (i % 2))});
    }
  });
}

enum class Reads : uint8_t { kOnce, kAgain };

// A quad as memory holds it, so that all loads are under way before any is waited for.
template <class Element>
struct LoadedQuad {
  uint32_t words[sizeof(Element)];

  ATTENTILE_DEVICE void load(const Element* source, Reads reads = Reads::kAgain) {
    reads == Reads::kOnce ? ptx::load_once(source, words) : ptx::load_early(source, words);
  }

  ATTENTILE_DEVICE Quad values() const {
    if constexpr (std::is_same_v<Element, float>) {
      return quad_of([&](int i) { return ptx::float_of(words[i]); });
    } else {
      return unpacked<Element>(words[0], words[1]);
    }
  }
};

// Likewise two pairs of numbers, of a type that is known only at run time.
class LoadedPairs {
 public:
  ATTENTILE_DEVICE void load(const void* data, attentile_dtype dtype, int64_t first, int step = 2) {
    ATTENTILE_UNROLL
    for (int pair = 0; pair < 2; ++pair) {
      const int64_t offset = first + pair * step;
      if (dtype == ATTENTILE_DTYPE_FP32) {
        ptx::load_early(static_cast<const float*>(data) + offset, words_[pair]);
      } else {
        words_[pair][0] = static_cast<const uint32_t*>(data)[offset >> 1];
      }
    }
  }

  // Of the lane's two pairs, were it in the upper half: the cosines, and then the sines.
  ATTENTILE_DEVICE void load_angles(const attentile_input& table, attentile_dtype dtype,
                                    int32_t position) {
    const int pair = 2 * (lane_in_warp() % kHalfWarpLanes);
    load(table.data, dtype, position * table.strides.token + pair, kRopePairs);
  }

  ATTENTILE_DEVICE Quad values(attentile_dtype dtype) const {
    if (dtype == ATTENTILE_DTYPE_BF16) return unpacked<Bf16>(words_[0][0], words_[1][0]);
    if (dtype == ATTENTILE_DTYPE_FP16) return unpacked<Fp16>(words_[0][0], words_[1][0]);
    return quad_of([&](int i) { return ptx::float_of(words_[i / 2][i % 2]); });
  }

 private:
  uint32_t words_[2][2]{};
};

// An entry's last strip after RoPE, or with a `direction` of -1 before it.
ATTENTILE_DEVICE Quad turned(const Quad& quad, const Quad& angles, float direction = 1) {
  if (!in_upper_half()) return quad;
  return quad_of([&](int i) {
    return rotated(quad.at[i], quad.at[i ^ 1], i % 2 == 0, angles.at[i / 2],
                   direction * angles.at[2 + i / 2]);
  });
}

// Over the whole strip.
ATTENTILE_DEVICE float dot(const Quad& first, const Quad& second) {
  float sum = 0;
  ATTENTILE_UNROLL
  for (int i = 0; i < kQuadChannels; ++i) sum = ptx::fma(first.at[i], second.at[i], sum);
  return sum_over_warp(sum);
}

template <class Element>
ATTENTILE_DEVICE void store_quad(void* data, int64_t offset, const Quad& quad) {
  if constexpr (std::is_same_v<Element, float>) {
    store_chunk(data, offset, quad);
  } else {
    const Chunk<uint32_t, 2> words{ptx::pack<Element>(quad.at[0], quad.at[1]),
                                   ptx::pack<Element>(quad.at[2], quad.at[3])};
    store_chunk(static_cast<Element*>(data) + offset, 0, words);
  }
}

struct QuadCodes {
  uint32_t codes;
  float scale;
};

// By way of BF16. Each `kLanes` lanes share a scale.
template <int kLanes>
ATTENTILE_DEVICE QuadCodes quantised(const Quad& quad) {
  const Quad narrow = unpacked<Bf16>(ptx::pack<Bf16>(quad.at[0], quad.at[1]),
                                     ptx::pack<Bf16>(quad.at[2], quad.at[3]));
  float largest = 0;
  ATTENTILE_UNROLL
  for (const float value : narrow.at) largest = ptx::max(largest, ptx::abs(value));
  ATTENTILE_UNROLL
  for (int mask = 1; mask < kLanes; mask *= 2) {
    largest = ptx::max(largest, ptx::shuffle_xor(largest, mask));
  }
  const auto [scale, inverse] = power_of_two_scale(largest);
  return {ptx::pack_fp8(narrow.at[0] * inverse, narrow.at[1] * inverse, narrow.at[2] * inverse,
                        narrow.at[3] * inverse),
          scale};
}

ATTENTILE_DEVICE void store_584_bytes(const EntryCache& cache, SlotPlace place, int strip,
                                      const Quad& quad) {
  const auto [codes, scale] = quantised<kHalfWarpLanes>(quad);
  const int channel = quad_channel(strip);
  const bool is_coded = channel < V4Format::kCodedChannels;
  char* row = cache.v4_codes(place);
  if (is_coded) {
    *reinterpret_cast<uint32_t*>(row + channel) = codes;
  } else {
    store_quad<Bf16>(row + V4Format::kRopeAt, channel - V4Format::kCodedChannels, quad);
  }
  if (lane_in_warp() % kHalfWarpLanes == 0) {
    cache.v4_scales(place)[channel / V4Format::kGroupChannels] = is_coded ? to_ue8m0(scale) : 0;
  }
}

ATTENTILE_DEVICE void store_strip(const EntryCache& cache, SlotPlace place, int strip,
                                  const Quad& quad) {
  const int channel = quad_channel(strip);
  if (cache.format() == ATTENTILE_WRITE_V4_584_BYTES) {
    store_584_bytes(cache, place, strip, quad);
  } else if (cache.format() == ATTENTILE_WRITE_INDEXER) {
    const auto [codes, scale] = quantised<kWarpLanes>(quad);
    *reinterpret_cast<uint32_t*>(cache.index_codes(place) + channel) = codes;
    ptx::store_if(lane_in_warp() == 0, cache.index_scale(place), scale);
  } else if (cache.dtype() == ATTENTILE_DTYPE_BF16) {
    store_quad<Bf16>(cache.plain_row(place), channel, quad);
  } else if (cache.dtype() == ATTENTILE_DTYPE_FP16) {
    store_quad<Fp16>(cache.plain_row(place), channel, quad);
  } else {
    store_quad<float>(cache.plain_row(place), channel, quad);
  }
}

}  // namespace attentile::gpu::portable
