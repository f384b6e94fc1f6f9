// The steps that take a row of FP32 channels into one of DeepSeek's queries or caches.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <span>

#include "core/append.h"
#include "core/entry_cache.h"
#include "core/preparation.h"
#include "cpu/convert.h"

namespace attentile::cpu {

using Channels = std::span<float>;
using Angles = std::array<float, kRopeChannels>;  // cosines, then sines

inline void read(const attentile_input& tensor, attentile_dtype dtype, int64_t token, int64_t head,
                 Channels row) {
  read_row(tensor, dtype, offset_of(tensor.strides, 0, token, head), narrow(std::ssize(row)),
           row.data());
}

inline void write(Channels row, attentile_dtype dtype, void* data, int64_t offset) {
  with_stored_type(dtype, [&]<class Stored>(Stored) {
    std::ranges::transform(row, static_cast<Stored*>(data) + offset,
                           [](float value) { return from_float<Stored>(value); });
  });
}

inline Angles read_angles(const attentile_input& table, attentile_dtype dtype, int32_t position) {
  Angles angles;
  read(table, dtype, position, 0, angles);
  return angles;
}

// The row's first 64 channels.
inline void rotate(Channels row, const Angles& angles, bool interleaved) {
  for (int pair = 0; pair < kRopePairs; ++pair) {
    float& first = row[interleaved ? 2 * pair : pair];
    float& second = row[interleaved ? 2 * pair + 1 : pair + kRopePairs];
    const float old_first = first;
    first = rotated(first, second, true, angles[pair], angles[kRopePairs + pair]);
    second = rotated(second, old_first, false, angles[pair], angles[kRopePairs + pair]);
  }
}

// Writes the group's codes, and returns their scale.
inline float quantise(Channels group, bool is_tight, void* data, int64_t offset) {
  float largest = 0;
  for (const float value : group) largest = greater(largest, std::fabs(value));
  const float scale = is_tight ? tight_scale(largest) : power_of_two_scale(largest).scale;
  for (float& value : group) value /= scale;
  write(group, ATTENTILE_DTYPE_FP8_E4M3, data, offset);
  return scale;
}

// What an RMS norm multiplies the row by.
inline float norm_factor(Channels row, float eps) {
  double squares = 0;
  for (const float value : row) squares += value * value;
  return inverse_root_mean(static_cast<float>(squares), narrow(std::ssize(row)), eps);
}

// One of V4's entries, which has been turned. It is quantised by way of BF16.
inline void store_entry(Channels row, const EntryCache& cache, SlotPlace place) {
  if (cache.format() == ATTENTILE_WRITE_V4_PLAIN) {
    return write(row, cache.dtype(), cache.plain_row(place), 0);
  }
  for (float& value : row) value = to_float(from_float<Bf16>(value));
  if (cache.format() == ATTENTILE_WRITE_INDEXER) {
    *cache.index_scale(place) = quantise(row, false, cache.index_codes(place), 0);
    return;
  }
  char* codes = cache.v4_codes(place);
  uint8_t* scales = cache.v4_scales(place);
  for (int group = 0; group < V4Format::kScaleCount; ++group) {
    const int first = group * V4Format::kGroupChannels;
    scales[group] =
        to_ue8m0(quantise(row.subspan(first, V4Format::kGroupChannels), false, codes, first));
  }
  scales[V4Format::kScaleCount] = 0;
  write(row.last(kRopeChannels), ATTENTILE_DTYPE_BF16, codes + V4Format::kRopeAt, 0);
}

}  // namespace attentile::cpu
