// Whole-tile products. Each starts one wgmma group; its result is ready after a matching wait.
#pragma once

#include "ptx/thread.h"
#include "ptx/wgmma.h"
#include "tile/registers.h"
#include "tile/shared.h"

namespace attentile::tile {

// result = a[first_row : first_row + 64] · bᵀ
template <class Element, int kRows, int kColumns, int kDepth>
ATTENTILE_DEVICE void start_a_bt(Accumulator<kColumns>& result,
                                 const SharedTile<Element, kRows, kDepth>& a, int first_row,
                                 const SharedTile<Element, kColumns, kDepth>& b) {
  const Descriptor left = a.descriptor(first_row);
  const Descriptor right = b.descriptor();
  ptx::wgmma_fence();
  ATTENTILE_UNROLL
  for (int step = 0; step < kDepth / 16; ++step) {
    ptx::wgmma<Element, false>(result.sums, left.at(a.column_step(step)),
                               right.at(b.column_step(step)), step > 0);
  }
  ptx::wgmma_commit();
}

// result = a · bᵀ
template <class Element, int kColumns, int kDepth>
ATTENTILE_DEVICE void start_a_bt(Accumulator<kColumns>& result, Operand<Element, kDepth>& a,
                                 const SharedTile<Element, kColumns, kDepth>& b) {
  const Descriptor right = b.descriptor();
  a.pin();
  ptx::wgmma_fence();
  ATTENTILE_UNROLL
  for (int step = 0; step < kDepth / 16; ++step) {
    ptx::wgmma<Element, false>(result.sums, a.words[step], right.at(b.column_step(step)), step > 0);
  }
  ptx::wgmma_commit();
}

// result = a · b, plus its old value if `accumulate`
template <class Element, int kColumns, int kDepth>
ATTENTILE_DEVICE void start_a_b(Accumulator<kColumns>& result, Operand<Element, kDepth>& a,
                                const SharedTile<Element, kDepth, kColumns>& b, bool accumulate) {
  const Descriptor right = b.descriptor();
  ptx::wgmma_fence();
  ATTENTILE_UNROLL
  for (int step = 0; step < kDepth / 16; ++step) {
    ptx::wgmma<Element, true>(result.sums, a.words[step], right.at(b.row_step(step)),
                              accumulate || step > 0);
  }
  ptx::wgmma_commit();
}

// Waits for `result`, which kLater products were started after.
template <int kLater, int kColumns>
ATTENTILE_DEVICE void finish(Accumulator<kColumns>& result) {
  ptx::wgmma_wait<kLater>();
  result.pin();
}

}  // namespace attentile::tile
