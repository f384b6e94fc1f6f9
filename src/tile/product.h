// Whole-tile products. Each starts one wgmma group, and finish() waits for it. A run of them
// follows one ptx::wgmma_fence().
#pragma once

#include "ptx/thread.h"
#include "ptx/wgmma.h"
#include "tile/registers.h"
#include "tile/shared.h"

namespace attentile::tile {

// result = a · bᵀ, for the 64 rows at which `a` starts, plus its old value if `accumulate`
template <class Element, int kRows, int kColumns, int kDepth>
ATTENTILE_DEVICE void start_a_bt(Accumulator<kColumns>& result,
                                 SharedOperand<Element, kRows, kDepth> a,
                                 SharedOperand<Element, kColumns, kDepth> b,
                                 bool accumulate = false) {
  ATTENTILE_UNROLL
  for (int step = 0; step < kDepth / 16; ++step) {
    ptx::wgmma<Element, false>(result.sums, a.columns(step), b.columns(step),
                               accumulate || step > 0);
  }
  ptx::wgmma_commit();
}

// result = a · bᵀ, plus its old value if `accumulate`
template <class Element, int kColumns, int kDepth>
ATTENTILE_DEVICE void start_a_bt(Accumulator<kColumns>& result, const Operand<Element, kDepth>& a,
                                 SharedOperand<Element, kColumns, kDepth> b,
                                 bool accumulate = false) {
  ATTENTILE_UNROLL
  for (int step = 0; step < kDepth / 16; ++step) {
    ptx::wgmma<Element, false>(result.sums, a.words[step], b.columns(step), accumulate || step > 0);
  }
  ptx::wgmma_commit();
}

// result += a · bᵀ, as two groups with their own fences, between which it calls midway()
template <class Element, int kColumns, int kDepth, class Midway>
ATTENTILE_DEVICE void start_a_bt_in_two(Accumulator<kColumns>& result,
                                        const Operand<Element, kDepth>& a,
                                        SharedTile<Element, kColumns, kDepth>& b, Midway midway) {
  constexpr int kHalf = kDepth / 2;
  ATTENTILE_UNROLL
  for (int first = 0; first < kDepth; first += kHalf) {
    if (first > 0) midway();
    ptx::wgmma_fence();
    start_a_bt(result, a.template columns<kHalf>(first), b.template columns<kHalf>(first).operand(),
               true);
  }
}

// result = a · bᵀ, for an `a` in shared memory whose first columns are also `held` in registers.
template <class Element, int kRows, int kColumns, int kHeld, int kDepth>
ATTENTILE_DEVICE void start_a_bt(Accumulator<kColumns>& result, const Operand<Element, kHeld>& held,
                                 SharedOperand<Element, kRows, kDepth> a,
                                 SharedOperand<Element, kColumns, kDepth> b) {
  ATTENTILE_UNROLL
  for (int step = 0; step < kHeld / 16; ++step) {
    ptx::wgmma<Element, false>(result.sums, held.words[step], b.columns(step), step > 0);
  }
  ATTENTILE_UNROLL
  for (int step = kHeld / 16; step < kDepth / 16; ++step) {
    ptx::wgmma<Element, false>(result.sums, a.columns(step), b.columns(step), true);
  }
  ptx::wgmma_commit();
}

// result = a · b, plus its old value if `accumulate`
template <class Element, int kColumns, int kDepth>
ATTENTILE_DEVICE void start_a_b(Accumulator<kColumns>& result, const Operand<Element, kDepth>& a,
                                SharedOperand<Element, kDepth, kColumns> b, bool accumulate) {
  ATTENTILE_UNROLL
  for (int step = 0; step < kDepth / 16; ++step) {
    ptx::wgmma<Element, true>(result.sums, a.words[step], b.rows(step), accumulate || step > 0);
  }
  ptx::wgmma_commit();
}

// result += a · b
template <class Element, int kColumns, int kDepth>
ATTENTILE_DEVICE void start_a_b(Accumulator<kColumns>& result,
                                SharedOperand<Element, kWarpgroupRows, kDepth> a,
                                SharedOperand<Element, kDepth, kColumns> b) {
  ATTENTILE_UNROLL
  for (int step = 0; step < kDepth / 16; ++step) {
    ptx::wgmma<Element, true>(result.sums, a.columns(step), b.rows(step), true);
  }
  ptx::wgmma_commit();
}

// result = aᵀ · b, for the panels at which the two start
template <class Element, int kDepth, int kLeftColumns, int kRightColumns>
ATTENTILE_DEVICE void start_at_b(Accumulator<kPanelColumns>& result,
                                 SharedOperand<Element, kDepth, kLeftColumns> a,
                                 SharedOperand<Element, kDepth, kRightColumns> b) {
  ATTENTILE_UNROLL
  for (int step = 0; step < kDepth / 16; ++step) {
    ptx::wgmma_transposed<Element>(result.sums, a.rows(step), b.rows(step), step > 0);
  }
  ptx::wgmma_commit();
}

// Waits for `result`, which kLater products were started after.
template <int kLater, int kColumns, class Sum>
ATTENTILE_DEVICE void finish(Accumulator<kColumns, Sum>& result) {
  ptx::wgmma_wait<kLater>();
  result.pin();
}

}  // namespace attentile::tile
