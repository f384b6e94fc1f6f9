// The fused backward kernel's dQ. A block's terms are two squares of 64, one from each consumer.
// They are staged in shared memory, and a warp of the producer adds them to the sums by TMA:
// atomics or fences in the consumers would clog the queue that their shared-memory accesses use.
#pragma once

#include <cstdint>

#include "gpu/backward_support.h"
#include "hopper/backward_shared.h"
#include "ptx/mbarrier.h"
#include "ptx/thread.h"
#include "ptx/tma.h"
#include "tile/pipeline.h"
#include "tile/product.h"
#include "tile/registers.h"

namespace attentile::gpu::hopper {

// A square's place, in 64s.
template <class Config>
struct Square {
  int queries;
  int columns;

  ATTENTILE_DEVICE explicit Square(int index)
      : queries(Config::kColumns > 64 ? index : 0), columns(Config::kColumns > 64 ? 0 : index) {}
};

// A consumer warp's side.
template <class Config>
class QuerySumsMaker {
 public:
  using Shared = BackwardShared<Config>;
  using Place = typename Shared::SumsPlace;

  ATTENTILE_DEVICE QuerySumsMaker(Shared& shared, int warp) : shared_(shared), warp_(warp) {}

  // dQ contracts over both consumers' keys, so dSᵀ goes through shared memory.
  template <class Operand>
  ATTENTILE_DEVICE void share(const Operand& d_scores) {
    d_scores.store(shared_.d_scores[scores_at_.stage()], 16 * warp_);
    ptx::fence_async_proxy();
    ptx::mbarrier_arrive_as_warp(shared_.d_scores_stored[scores_at_.stage()]);
  }

  // Also waits for every earlier product.
  ATTENTILE_DEVICE void add(uint32_t row_stage, Place place) {
    static_assert(Config::kColumns * Config::kHeadDim == 2 * 64 * 64 && Config::kConsumers == 2);
    const Square<Config> square(warp_ / 4);
    tile::Accumulator<64> terms;
    ptx::mbarrier_wait(shared_.d_scores_stored[scores_at_.stage()], scores_at_.parity());
    ptx::wgmma_fence();
    tile::start_at_b(
        terms, shared_.d_scores[0].operand().in_stage(scores_at_.stage()).panel(square.queries),
        shared_.row_scoring[0].operand().in_stage(row_stage).panel(square.columns));
    scores_at_.advance();
    tile::finish<0>(terms);
    shared_.sums_pipeline.wait_empty(sums_at_);
    stage(terms, place.first_row);
    hand_over(place);
  }

  ATTENTILE_DEVICE void end() {
    shared_.sums_pipeline.wait_empty(sums_at_);
    hand_over({0, -1});
  }

 private:
  // In the layout that BackwardRows gives.
  ATTENTILE_DEVICE void stage(tile::Accumulator<64>& terms, int64_t first_row) {
    const int lane = ptx::lane_index();
    ATTENTILE_UNROLL
    for (int row = 0; row < tile::kThreadRows; ++row) {
      float* const staged = shared_.query_sums[warp_ / 4].at[warp_ % 4 * 16 + lane / 4 + 8 * row];
      ATTENTILE_UNROLL
      for (int slot = 0; slot < terms.kSlots; slot += 4) {
        const int place = BackwardRows::place_of_sixteen(first_row + lane / 4, slot / 4);
        reinterpret_cast<tile::FourSlots*>(staged + place)[lane % 4] = {
            terms.at(row, slot), terms.at(row, slot + 1), terms.at(row, slot + 2),
            terms.at(row, slot + 3)};
      }
    }
  }

  ATTENTILE_DEVICE void hand_over(Place place) {
    if (warp_ == 0 && ptx::elect_one()) shared_.sums_place = place;
    shared_.sums_pipeline.fill_without_loads(sums_at_);
    sums_at_.advance();
  }

  Shared& shared_;
  int warp_;
  tile::Cursor<2> scores_at_;
  tile::Cursor<1> sums_at_;
};

// The producer warp's side.
template <class Config>
ATTENTILE_DEVICE void send_query_sums(const BackwardRows& rows, BackwardShared<Config>& shared) {
  for (tile::Cursor<1> at;; at.advance()) {
    shared.sums_pipeline.wait_full(at);
    const auto place = shared.sums_place;
    if (ptx::any_lane(place.skipped < 0)) return;
    ptx::fence_async_proxy();
    if (ptx::elect_one()) {
      ATTENTILE_UNROLL
      for (int index = 0; index < Config::kConsumers; ++index) {
        const Square<Config> square(index);
        const auto& staged = shared.query_sums[index].at;
        const int first = greater(place.skipped - 64 * square.queries, 0);
        if (first >= 64) continue;
        ptx::bulk_add(rows.sums_of(place.first_row + 64 * square.queries + first, square.columns),
                      staged[first], (64 - first) * sizeof(staged[0]));
      }
      ptx::wait_for_bulk_reads();
    }
    shared.sums_pipeline.release(at);
  }
}

}  // namespace attentile::gpu::hopper
