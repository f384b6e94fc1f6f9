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
  using Terms = tile::Accumulator<64>;

  ATTENTILE_DEVICE QuerySumsMaker(Shared& shared, int warp) : shared_(shared), warp_(warp) {}

  // dQ contracts over both consumers' keys, so dSᵀ goes through shared memory.
  template <class Operand>
  ATTENTILE_DEVICE void share(const Operand& d_scores) {
    d_scores.store(shared_.d_scores[scores_at_.stage()], 16 * warp_);
    ptx::fence_async_proxy();
    ptx::mbarrier_arrive_as_warp(shared_.d_scores_stored[scores_at_.stage()]);
  }

  // Where the terms of the dS that was last shared belong. All earlier ones have been sent.
  ATTENTILE_DEVICE void address(Place place) {
    if (warp_ % 4 == 0 && ptx::elect_one()) own().places[sums_at_.parity()] = place;
    starts_odd_ = ptx::any_lane(place.first_row % 2 != 0);
  }

  // One wgmma group. Unless `exists`, a work has no dS yet, and its keys stand in for one: ptxas
  // would serialise the products around a branch.
  ATTENTILE_DEVICE void start(Terms& terms, uint32_t row_stage, bool exists = true) {
    static_assert(Config::kColumns * Config::kHeadDim == 2 * 64 * 64 && Config::kConsumers == 2);
    const Square<Config> square(warp_ / 4);
    const auto keys = shared_.row_scoring[0].operand().in_stage(row_stage).panel(square.columns);
    auto d_scores =
        shared_.d_scores[0].operand().in_stage(scores_at_.stage()).panel(square.queries);
    if (exists) {
      ptx::mbarrier_wait(shared_.d_scores_stored[scores_at_.stage()], scores_at_.parity());
      scores_at_.advance();
    } else {
      d_scores = decltype(d_scores)(&shared_.row_scoring[row_stage]);
    }
    ptx::wgmma_fence();
    tile::start_at_b(terms, d_scores, keys);
  }

  ATTENTILE_DEVICE void send(Terms& terms) {
    own().pipeline.wait_empty(sums_at_);
    stage(terms);
    own().pipeline.fill_without_loads(sums_at_);
    sums_at_.advance();
  }

  // Both of those, with meanwhile() under the product. It also waits for every earlier product.
  template <class Meanwhile>
  ATTENTILE_DEVICE void add(uint32_t row_stage, Meanwhile meanwhile) {
    Terms terms;
    start(terms, row_stage);
    meanwhile();
    tile::finish<0>(terms);
    send(terms);
  }

  ATTENTILE_DEVICE void end() {
    address({0, -1});
    own().pipeline.wait_empty(sums_at_);
    own().pipeline.fill_without_loads(sums_at_);
  }

 private:
  ATTENTILE_DEVICE auto& own() const { return shared_.sums_hand_overs[warp_ / 4]; }

  // In the layout that BackwardRows gives.
  ATTENTILE_DEVICE void stage(Terms& terms) {
    const int lane = ptx::lane_index();
    ATTENTILE_UNROLL
    for (int row = 0; row < tile::kThreadRows; ++row) {
      float* const staged = shared_.query_sums[warp_ / 4].at[warp_ % 4 * 16 + lane / 4 + 8 * row];
      ATTENTILE_UNROLL
      for (int slot = 0; slot < terms.kSlots; slot += 4) {
        const int place = BackwardRows::place_of_sixteen(int{starts_odd_} + lane / 4, slot / 4);
        reinterpret_cast<tile::FourSlots*>(staged + place)[lane % 4] = {
            terms.at(row, slot), terms.at(row, slot + 1), terms.at(row, slot + 2),
            terms.at(row, slot + 3)};
      }
    }
  }

  Shared& shared_;
  int warp_;
  bool starts_odd_ = false;
  tile::Cursor<2> scores_at_;
  tile::Cursor<1> sums_at_;
};

// The producer warp's side.
template <class Config>
ATTENTILE_DEVICE void send_query_sums(const BackwardRows& rows, BackwardShared<Config>& shared) {
  for (tile::Cursor<1> at;; at.advance()) {
    ATTENTILE_UNROLL
    for (int index = 0; index < Config::kConsumers; ++index) {
      auto& hand_over = shared.sums_hand_overs[index];
      hand_over.pipeline.wait_full(at);
      const auto place = hand_over.places[at.parity()];
      if (ptx::any_lane(place.skipped < 0)) return;
      ptx::fence_async_proxy();
      const Square<Config> square(index);
      const auto& staged = shared.query_sums[index].at;
      const int first = greater(place.skipped - 64 * square.queries, 0);
      if (ptx::elect_one() && first < 64) {
        ptx::bulk_add(rows.sums_of(place.first_row + 64 * square.queries + first, square.columns),
                      staged[first], (64 - first) * sizeof(staged[0]));
        ptx::wait_for_bulk_reads();
      }
      hand_over.pipeline.release(at);
    }
  }
}

}  // namespace attentile::gpu::hopper
