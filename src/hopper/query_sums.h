// The fused backward kernel's dQ. A block's terms are two squares of 64, one from each consumer.
// They are made a step late, so that neither consumer waits for the other's dS. They are staged in
// shared memory, and a warp of the producer adds them to the sums by TMA: atomics or fences in the
// consumers would clog the queue that their shared-memory accesses use.
#pragma once

#include <cstdint>

#include "gpu/backward_support.h"
#include "gpu/block.h"
#include "hopper/backward_shared.h"
#include "ptx/math.h"
#include "ptx/matrix.h"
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

  ATTENTILE_DEVICE QuerySumsMaker(Shared& shared, int warp) : shared_(shared), warp_(warp) {}

  // Comes before store(). The other consumer has then also finished with the buffer that it fills.
  ATTENTILE_DEVICE void wait_for_earlier(bool exists) {
    if (exists) ptx::mbarrier_wait(shared_.d_scores_stored[used_at_.stage()], used_at_.parity());
  }

  // dQ contracts over both consumers' keys, so dSᵀ goes through shared memory.
  template <class Operand>
  ATTENTILE_DEVICE void store(const Operand& d_scores, Block block) {
    d_scores.store(shared_.d_scores[stored_at_.stage()], 16 * warp_);
    earlier_row_ = latest_row_;
    latest_row_ = block.flags >> Block::kRowShift;
  }

  // Ends the step: makes the terms of the one before, with meanwhile() under their one wgmma group.
  template <class Meanwhile>
  ATTENTILE_DEVICE void add_earlier(uint32_t row_stage, bool exists, Meanwhile meanwhile) {
    Terms terms;
    start(terms, row_stage, exists);
    meanwhile();
    ptx::fence_async_proxy();
    tile::finish<0>(terms);
    // No sooner, since this also frees the buffer that the product has read.
    ptx::mbarrier_arrive_as_warp(shared_.d_scores_stored[stored_at_.stage()]);
    stored_at_.advance();
    if (exists) send(terms, earlier_row_);
  }

  // Ends the work.
  ATTENTILE_DEVICE void add_latest(uint32_t row_stage) {
    wait_for_earlier(true);
    Terms terms;
    start(terms, row_stage, true);
    tile::finish<0>(terms);
    send(terms, latest_row_);
  }

  // The sender serves the first consumer first, and so needs to hear only from that one.
  ATTENTILE_DEVICE void end() {
    if (warp_ >= 4) return;
    hand_over([&] {
      if (warp_ == 0 && ptx::elect_one()) shared_.sums_places[place_at_.stage()].skipped = -1;
    });
  }

 private:
  using Terms = tile::Accumulator<64>;

  // Unless a dS `exists`, the keys stand in for one: ptxas would serialise the products around a
  // branch.
  ATTENTILE_DEVICE void start(Terms& terms, uint32_t row_stage, bool exists) {
    static_assert(Config::kColumns * Config::kHeadDim == 2 * 64 * 64 && Config::kConsumers == 2);
    const Square<Config> square(warp_ / 4);
    const auto keys = shared_.row_scoring[0].operand().in_stage(row_stage).panel(square.columns);
    auto d_scores = shared_.d_scores[0].operand().in_stage(used_at_.stage()).panel(square.queries);
    if (!exists) d_scores = decltype(d_scores)(&shared_.row_scoring[row_stage]);
    ptx::wgmma_fence();
    tile::start_at_b(terms, d_scores, keys);
  }

  ATTENTILE_DEVICE void send(Terms& terms, uint32_t first_row) {
    hand_over([&] { stage(terms, first_row); });
    used_at_.advance();
    place_at_.advance();
  }

  template <class Fill>
  ATTENTILE_DEVICE void hand_over(Fill fill) {
    auto& pipeline = shared_.sums_pipelines[warp_ / 4];
    pipeline.wait_empty(sums_at_);
    fill();
    pipeline.fill_without_loads(sums_at_);
    sums_at_.advance();
  }

  // In SumsOrder::kByMatrices. Each register of the warp makes one matrix.
  ATTENTILE_DEVICE void stage(Terms& terms, uint32_t first_row) {
    const int lane = ptx::lane_index();
    float* const row = shared_.query_sums[warp_ / 4].at[warp_ % 4 * 16 + lane / 16 * 8 + lane % 8];
    const int first_place = BackwardRows::swizzled_place(first_row + lane, lane / 8 % 2);
    ATTENTILE_UNROLL
    for (int eight = 0; eight < 8; ++eight) {
      const float* sums = &terms.sums[4 * eight];
      ptx::store_matrices(row + eight / 4 * 32 + (first_place ^ eight % 4 * 8),
                          {ptx::bits_of(sums[0]), ptx::bits_of(sums[1]), ptx::bits_of(sums[2]),
                           ptx::bits_of(sums[3])});
    }
  }

  Shared& shared_;
  int warp_;
  uint32_t earlier_row_ = 0;
  uint32_t latest_row_ = 0;
  tile::Cursor<2> stored_at_;
  tile::Cursor<2> used_at_;
  tile::Cursor<1> sums_at_;
  tile::Cursor<Shared::kSumsPlaces> place_at_;
};

// The producer warp's side.
template <class Config>
ATTENTILE_DEVICE void send_query_sums(const BackwardRows& rows, BackwardShared<Config>& shared) {
  tile::Cursor<BackwardShared<Config>::kSumsPlaces> place_at;
  for (tile::Cursor<1> at;; at.advance(), place_at.advance()) {
    ATTENTILE_UNROLL
    for (int index = 0; index < Config::kConsumers; ++index) {
      shared.sums_pipelines[index].wait_full(at);
      const auto place = shared.sums_places[place_at.stage()];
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
      shared.sums_pipelines[index].release(at);
    }
  }
}

}  // namespace attentile::gpu::hopper
