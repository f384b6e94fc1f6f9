// Writes -infinity outside the ranges of the indexer's rows.
#pragma once

#include <cstdint>

#include "core/indexer.h"
#include "ptx/thread.h"
#include "tile/registers.h"

namespace attentile::gpu {

// If rows are few, several warps share each.
template <int kFillingWarps>
ATTENTILE_DEVICE void fill_outside_ranges(const LogitsCall& call, int own_warp) {
  const int32_t warps = ptx::block_count() * kFillingWarps;
  const int32_t warp = ptx::block_index() * kFillingWarps + own_warp;
  const int32_t row_warps = greater(warps / call.rows.size(), 1);
  const int32_t teams = warps / row_warps;
  if (warp / row_warps >= teams) return;
  const int32_t first = warp % row_warps * tile::kWarpThreads + ptx::lane_index();
  const int32_t step = row_warps * tile::kWarpThreads;
  for (int32_t row = call.rows.begin + warp / row_warps; row < call.rows.end; row += teams) {
    const RowPlace at = call.ranges.place(row);
    uint32_t ignored = 0;
    const Range live = call.columns(call.scored(at, ignored));
    float* const out = call.out.row(at);
    for (int32_t column = first; column < live.begin; column += step) out[column] = -kInfinity;
    for (int32_t column = live.end + first; column < call.filled_columns; column += step) {
      out[column] = -kInfinity;
    }
  }
}

}  // namespace attentile::gpu
