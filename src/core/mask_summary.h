// A coarse map of an explicit mask: a byte of flags for each square cell. From it a kernel learns
// which tiles it can skip, and which it can compute without reading the mask.
#pragma once

#include <cstdint>

#include "core/numeric.h"
#include "core/problem.h"

namespace attentile {

struct MaskSummary {
  static constexpr int32_t kCellSize = 32;
  static constexpr uint32_t kSomeVisible = 1;
  static constexpr uint32_t kSomeChanged = 2;  // hidden, or given a nonzero term

  uint8_t* cells;  // [batch, heads, token_cells, key_cells]
  int32_t batch;   // these three are 1 where the mask is shared
  int32_t heads;
  int32_t token_cells;
  int32_t key_cells;

  ATTENTILE_HOST_DEVICE int64_t size() const {
    return int64_t{batch} * heads * token_cells * key_cells;
  }

  // The cells that hold a range, which is not empty, on an axis of `extent` cells.
  ATTENTILE_HOST_DEVICE static Range cells_of(Range range, int32_t extent) {
    const int32_t last = extent - 1;
    return {lesser(range.begin / kCellSize, last), lesser((range.end - 1) / kCellSize, last) + 1};
  }

  ATTENTILE_HOST_DEVICE const uint8_t* row(int32_t sequence, int32_t head,
                                           int32_t token_cell) const {
    const int64_t plane = int64_t{lesser(sequence, batch - 1)} * heads + lesser(head, heads - 1);
    return cells + (plane * token_cells + token_cell) * key_cells;
  }

  ATTENTILE_HOST_DEVICE static uint32_t flags_of(float term) {
    return (term != -kInfinity ? kSomeVisible : 0) | (term != 0 ? kSomeChanged : 0);
  }
};

inline MaskSummary mask_summary_shape(const AttentionProblem& problem) {
  if (problem.mask_dtype == ATTENTILE_DTYPE_NONE) return {};
  const auto cells = [](int64_t extent) {
    return static_cast<int32_t>(ceil_div<int64_t>(extent, MaskSummary::kCellSize));
  };
  return {nullptr, static_cast<int32_t>(problem.mask_batch),
          static_cast<int32_t>(problem.mask_heads), cells(problem.mask_tokens),
          cells(problem.k_tokens)};
}

}  // namespace attentile
