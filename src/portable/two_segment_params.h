// What the host tells the portable two-segment kernels.
#pragma once

#include <cstdint>

#include "core/two_segment.h"
#include "gpu/decode_params.h"
#include "ptx/host_types.h"

namespace attentile::gpu::portable {

inline constexpr int kSegmentRows = 32;  // of a block

struct TwoSegmentParams {
  TwoSegmentRows rows;
  attentile_input k;
  attentile_input v;
  bool transposes_v;
  int32_t batch;
  int32_t head_dim;
  Divisor splits;
  Divisor row_tiles;  // of a batch item
  float scale;
  RowSums* part_sums;  // by part_row, if the keys are split
  float* part_values;  // likewise, head_dim to a row

  ATTENTILE_HOST_DEVICE int64_t part_row(int32_t item, int32_t row, int32_t split) const {
    return (int64_t{item} * rows.count() + row) * splits.value() + split;
  }
};

// With split keys, it also launches their merge.
Status launch_two_segment(ptx::Launch launch, attentile_dtype dtype,
                          const TwoSegmentParams& params);

}  // namespace attentile::gpu::portable
