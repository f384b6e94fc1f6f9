// A warp's 16 rows of sums in shared memory, where they wait to be joined with other warps'.
#pragma once

#include "gpu/decode_results.h"
#include "gpu/decode_scores.h"
#include "tile/softmax.h"
#include "tile/warp_product.h"

namespace attentile::gpu {

template <int kWidth>
struct WarpOutputs {
  FourColumns fours[tile::kWarpRows][kWidth / 4];

  // Rows differ in where their columns lie, so that they use different banks.
  ATTENTILE_DEVICE FourColumns& at(int row, int column) {
    return fours[row][column / 4 ^ row % 4 * 2];
  }
};

// Only the first `rows` rows. With kFp8, the values that `output` sums were E4M3.
template <bool kFp8, int kWidth>
ATTENTILE_DEVICE void set_out_sums(const DecodeParams& params, const tile::OnlineSoftmax& softmax,
                                   tile::Accumulator<kWidth>& output, int rows, RowSums* sums,
                                   WarpOutputs<kWidth>& outputs) {
  ATTENTILE_UNROLL
  for (int row = 0; row < tile::kThreadRows; ++row) {
    const int index = ptx::lane_index() / 4 + 8 * row;
    const RowSums own = row_sums(params, softmax, row);
    if (index >= rows) continue;
    sums[index] = own;
    ATTENTILE_UNROLL
    for (int pair = 0; pair < kWidth / 8; ++pair) {
      const int column = pair / 2 * 16 + tile::paired_column<kFp8>(pair % 2);
      const auto value = [&](int next) {
        return output.at(row, pair / 2 * 4 + tile::paired_slot<kFp8>(pair % 2, next));
      };
      reinterpret_cast<TwoColumns&>(outputs.at(index, column).at[column % 4]) = {
          {value(0), value(1)}};
    }
  }
}

}  // namespace attentile::gpu
