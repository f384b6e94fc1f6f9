// What the host tells the two-segment kernel.
#pragma once

#include <cstdint>

#include "core/status.h"
#include "core/two_segment.h"
#include "ptx/host_types.h"

namespace attentile::gpu::hopper {

// The side of the square panels that the kernel loads and multiplies.
inline constexpr int kSegmentPanel = 64;
inline constexpr int kSegmentStepKeys = 256;

enum class ValueLayout : uint8_t {
  kByKey,       // each key's channels are contiguous
  kTransposed,  // each channel's keys are
  kUnaligned    // likewise, from addresses that TMA cannot take
};

// A tile of a batch item's rows, over one part of the keys that they see.
struct TwoSegmentWork {
  int32_t batch;
  Range rows;
  Range keys;
};

struct TwoSegmentParams {
  ptx::TensorMap k_map;  // axes (channel, key, batch item), which end with the window
  ptx::TensorMap v_map;  // likewise, with the contiguous axis first; unused if that is unaligned
  TwoSegmentRows rows;
  attentile_input v;
  uintptr_t v_end;  // just past its last element that is read
  ValueLayout layout;
  ptx::Eviction eviction;
  Divisor splits;     // also the blocks of a cluster
  Divisor row_tiles;  // of a batch item
  Divisor step_keys;  // at most kSegmentStepKeys
  int32_t channel_panels;
  float scale;

  // Neighbouring clusters read the same keys at the same time, so that L2 serves all but one.
  ATTENTILE_HOST_DEVICE TwoSegmentWork work(int32_t block) const {
    const int32_t tile = splits.quotient(block);
    const int32_t first_row = row_tiles.remainder(tile) * kSegmentPanel;
    const int32_t end_row = lesser(first_row + kSegmentPanel, rows.count());
    const int32_t steps = step_keys.ceil_quotient(rows.keys_end(end_row - 1));
    const auto first_key = [&](int32_t part) {
      return splits.quotient(steps * part) * step_keys.value();
    };
    const int32_t part = splits.remainder(block);
    return {row_tiles.quotient(tile), {first_row, end_row}, {first_key(part), first_key(part + 1)}};
  }
};

Status launch_two_segment(ptx::Launch launch, attentile_dtype dtype,
                          const TwoSegmentParams& params);

}  // namespace attentile::gpu::hopper
