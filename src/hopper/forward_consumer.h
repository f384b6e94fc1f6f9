// A consumer warpgroup: 64 rows of each work, from q·k to the stored output.
#pragma once

#include <cstdint>

#include "core/schedule.h"
#include "core/score.h"
#include "hopper/forward_params.h"
#include "hopper/forward_shared.h"
#include "hopper/general_scores.h"
#include "ptx/thread.h"
#include "tile/masking.h"
#include "tile/pipeline.h"
#include "tile/product.h"
#include "tile/registers.h"
#include "tile/softmax.h"
#include "tile/store.h"

namespace attentile::hopper {

template <class Config>
class ForwardConsumer {
 public:
  using Shared = ForwardShared<Config>;

  ATTENTILE_DEVICE ForwardConsumer(const ForwardParams& params, Shared& shared, int warpgroup)
      : params_(params),
        shared_(shared),
        first_row_(warpgroup * tile::kWarpgroupRows),
        turns_(warpgroup) {}

  // Every step starts Q·Kᵀ for one block and P·V for the block before, then runs the softmax under
  // the latter. The two blocks may belong to different works, so the tensor cores never drain.
  ATTENTILE_DEVICE void run() {
    if (wait_for_queries()) {
      first_step();
      while (true) {
        bool accumulate = false;
        for (; !last_block_; accumulate = true) inner_step(accumulate);
        const Work& finished = work();
        slot_at_.advance();
        if (!wait_for_queries()) {
          last_step(finished, accumulate);
          break;
        }
        boundary_step(finished, accumulate);
      }
    }
    turns_.end();
  }

 private:
  using Element = typename Config::Element;
  using Scores = tile::Accumulator<Config::kKeys>;
  static constexpr int kThreadRows = tile::kThreadRows;

  ATTENTILE_DEVICE void first_step() {
    Scores scores;
    start_scores(scores);
    turns_.pass();
    find_visible_keys();
    finish_scores<0>(scores);
    softmax_.start(scores, params_.softmax_scale);
    weights_.round_from(scores);
  }

  ATTENTILE_DEVICE void inner_step(bool accumulate) {
    Scores scores;
    start_scores(scores);
    start_output(accumulate);
    turns_.pass();
    finish_scores<1>(scores);
    softmax_.update(scores, params_.softmax_scale);
    // Within one basic block, ptxas would lift the wait for P·V above the exponentials.
    scores.pin();
    if (softmax_.owes_rescale()) {
      tile::finish<0>(output_);
      softmax_.rescale(output_);
    }
    finish_output(scores);
  }

  ATTENTILE_DEVICE void boundary_step(const Work& finished, bool accumulate) {
    Scores scores;
    start_scores(scores);
    start_output(accumulate);
    turns_.pass();
    float scales[kThreadRows];
    finish_softmax(finished, scales);
    find_visible_keys();
    finish_scores<1>(scores);
    softmax_.start(scores, params_.softmax_scale);
    finish_output(scores);
    store_output(finished, scales);
  }

  ATTENTILE_DEVICE void last_step(const Work& finished, bool accumulate) {
    start_output(accumulate);
    float scales[kThreadRows];
    finish_softmax(finished, scales);
    tile::finish<0>(output_);
    store_output(finished, scales);
  }

  ATTENTILE_DEVICE const Work& work() const { return shared_.works[slot_at_.stage()]; }

  // False when the schedule has ended.
  ATTENTILE_DEVICE bool wait_for_queries() {
    shared_.q_pipeline.wait_full(q_at_);
    if (!ptx::any_lane(work().exists())) return false;
    if constexpr (Config::kQInRegisters) {
      queries_.load(shared_.q[q_at_.stage()], first_row_);
      release_queries();
    }
    return true;
  }

  ATTENTILE_DEVICE void release_queries() {
    shared_.q_pipeline.release(q_at_);
    q_at_.advance();
  }

  // The token is negative for a row that the work does not use.
  ATTENTILE_DEVICE RowIndex row_of(const Work& work, int row) const {
    const RowTiling& tiling = params_.schedule.tiling.rows;
    const RowIndex in_tile = tiling.row(first_row_ + tile::thread_row(row));
    return {in_tile.token < tiling.tokens.value() ? work.tokens.begin + in_tile.token : -1,
            work.head + in_tile.head};
  }

  // An unused row stands in for the work's last token, so that it reads only valid memory.
  ATTENTILE_DEVICE RowIndex readable_row(int row) const {
    const RowIndex at = row_of(work(), row);
    return {at.token >= 0 ? at.token : work().tokens.end - 1, at.head};
  }

  ATTENTILE_DEVICE void find_visible_keys() {
    ATTENTILE_UNROLL
    for (int row = 0; row < kThreadRows; ++row) {
      visible_[row] = params_.schedule.tiling.band.keys_of(work().sequence, readable_row(row).token);
    }
  }

  ATTENTILE_DEVICE void start_scores(Scores& scores) {
    shared_.k_pipeline.wait_full(k_at_);
    turns_.take();
    if constexpr (Config::kQInRegisters) {
      tile::start_a_bt(scores, queries_, shared_.k[k_at_.stage()]);
    } else {
      tile::start_a_bt(scores, shared_.q[q_at_.stage()], first_row_, shared_.k[k_at_.stage()]);
    }
  }

  template <int kLater>
  ATTENTILE_DEVICE void finish_scores(Scores& scores) {
    const KeyBlock block = shared_.blocks[k_at_.stage()];
    last_block_ = ptx::any_lane(block.has(KeyBlock::kLast));
    tile::finish<kLater>(scores);
    shared_.k_pipeline.release(k_at_);
    k_at_.advance();
    if (!Config::kQInRegisters && last_block_) release_queries();

    if constexpr (Config::kGeneral) {
      const RowIndex rows[kThreadRows] = {readable_row(0), readable_row(1)};
      apply_score_options<Element>(scores, shared_.score, params_.schedule.tiling.band, work().sequence, rows, block);
    }
    tile::hide_outside(scores, visible_, block.first_key);
  }

  ATTENTILE_DEVICE void start_output(bool accumulate) {
    shared_.v_pipeline.wait_full(v_at_);
    tile::start_a_b(output_, weights_, shared_.v[v_at_.stage()], accumulate);
  }

  // Only now are the weights' registers free for the next block's.
  ATTENTILE_DEVICE void finish_output(Scores& next_weights) {
    tile::finish<0>(output_);
    shared_.v_pipeline.release(v_at_);
    v_at_.advance();
    weights_.round_from(next_weights);
    weights_.pin();
  }

  // Stores the LSE, and gives the factors that normalise the output.
  ATTENTILE_DEVICE void finish_softmax(const Work& finished, float (&scales)[kThreadRows]) {
    ATTENTILE_UNROLL
    for (int row = 0; row < kThreadRows; ++row) {
      const RowIndex at = row_of(finished, row);
      const RowResult result =
          softmax_.finish(row, params_.score.sink(at.head), params_.softmax_scale);
      scales[row] = result.output_scale;
      if (params_.lse.data != nullptr && at.token >= 0 && tile::lane_in_quad() == 0) {
        *address<float>(params_.lse, finished, at) = result.lse;
      }
    }
  }

  ATTENTILE_DEVICE void store_output(const Work& finished, const float (&scales)[kThreadRows]) {
    ATTENTILE_UNROLL
    for (int row = 0; row < kThreadRows; ++row) {
      const RowIndex at = row_of(finished, row);
      tile::store_row(address<Element>(params_.out, finished, at),
                      at.token >= 0 ? params_.value_dim : 0, output_, row, scales[row]);
    }
  }

  template <class Value>
  ATTENTILE_DEVICE static Value* address(const attentile_output& tensor, const Work& work,
                                         RowIndex at) {
    return static_cast<Value*>(tensor.data) +
           offset_of(tensor.strides, work.sequence.q_slab, at.token, at.head);
  }

  const ForwardParams& params_;
  Shared& shared_;
  int first_row_;
  tile::Turns<Config::kConsumers> turns_;
  tile::Cursor<Shared::kWorkSlots> slot_at_;
  tile::Cursor<Config::kQStages> q_at_;
  tile::Cursor<Config::kKvStages> k_at_;
  tile::Cursor<Config::kKvStages> v_at_;
  bool last_block_ = false;
  Range visible_[kThreadRows];
  tile::OnlineSoftmax softmax_;
  tile::Operand<Element, Config::kHeadDim> queries_;
  tile::Operand<Element, Config::kKeys> weights_;
  tile::Accumulator<Config::kValueDim> output_;
};

}  // namespace attentile::hopper
