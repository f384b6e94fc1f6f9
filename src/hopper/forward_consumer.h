// A consumer warpgroup: 64 rows of each work, from q·k to the stored output.
#pragma once

#include <cstdint>

#include "core/schedule.h"
#include "core/score.h"
#include "gpu/custom_blocks.h"
#include "gpu/forward_params.h"
#include "gpu/general_scores.h"
#include "hopper/forward_shared.h"
#include "ptx/global.h"
#include "ptx/thread.h"
#include "tile/masking.h"
#include "tile/pipeline.h"
#include "tile/product.h"
#include "tile/registers.h"
#include "tile/softmax.h"
#include "tile/store.h"

namespace attentile::gpu::hopper {

template <class Config>
class ForwardConsumer {
 public:
  using Shared = ForwardShared<Config>;

  ATTENTILE_DEVICE ForwardConsumer(const ForwardParams& params, Shared& shared, int warpgroup)
      : params_(params),
        shared_(shared),
        first_row_(warpgroup * tile::kWarpgroupRows),
        rows_(&shared.rows[first_row_ + tile::thread_row(0)]),
        turns_(warpgroup) {}

  // Every step starts Q·Kᵀ for one block and P·V for the block before, then runs the softmax under
  // the latter. The two blocks may belong to different works, so the tensor cores never drain.
  ATTENTILE_DEVICE void run() {
    if (wait_for_queries()) {
      first_step();
      while (true) {
        bool accumulate = false;
        for (; !block_.warp_has(Block::kLast); accumulate = true) inner_step(accumulate);
        const Posted& finished = work();
        slot_at_.advance();
        if (!Config::kQInRegisters && !kFreesQueriesEarly) release_queries();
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
  using Posted = typename Shared::Posted;
  using Scores = tile::Accumulator<Config::kKeys>;
  static constexpr int kThreadRows = tile::kThreadRows;
  // With one stage, the next work's Q waits for it. With more, the test is not worth its place.
  static constexpr bool kFreesQueriesEarly = !Config::kQInRegisters && Config::kQStages == 1;

  ATTENTILE_DEVICE void first_step() {
    Scores scores;
    wait_for_keys();
    turns_.take();
    ptx::wgmma_fence();
    start_scores(scores);
    turns_.pass();
    finish_scores<0>(scores);
    softmax_.start(scores, params_.softmax_scale);
    softmax_.exponentiate(scores, params_.softmax_scale);
    round_weights(scores);
  }

  ATTENTILE_DEVICE void inner_step(bool accumulate) {
    Scores scores;
    start_both(scores, accumulate);
    finish_scores<1>(scores);
    if constexpr (Config::kShortOutputProduct && !Config::kGeneral) {
      finish_output();
      softmax_.weigh(scores, params_.softmax_scale, weights_);
      if (softmax_.owes_rescale()) softmax_.rescale(output_);
      return;
    }
    softmax_.update(scores, params_.softmax_scale);
    // Always taken. The branch keeps ptxas from lifting the wait for P·V above the exponentials.
    if (!Config::kShortOutputProduct && params_.softmax_scale.to_exponent != 0) {
      softmax_.exponentiate(scores, params_.softmax_scale);
      scores.pin();
    }
    // All warps must wait at one instruction, whether they rescale or not.
    finish_output();
    if (softmax_.owes_rescale()) softmax_.rescale(output_);
    if constexpr (Config::kShortOutputProduct) softmax_.exponentiate(scores, params_.softmax_scale);
    round_weights(scores);
  }

  ATTENTILE_DEVICE void boundary_step(const Posted& finished, bool accumulate) {
    Scores scores;
    start_both(scores, accumulate);
    float scales[kThreadRows];
    finish_softmax(finished, scales);
    finish_scores<1>(scores);
    softmax_.start(scores, params_.softmax_scale);
    finish_output();
    softmax_.exponentiate(scores, params_.softmax_scale);
    round_weights(scores);
    store_output(finished, scales);
  }

  ATTENTILE_DEVICE void last_step(const Posted& finished, bool accumulate) {
    shared_.v_pipeline.wait_full(v_at_);
    if constexpr (Config::kGathers) ptx::fence_async_proxy();
    ptx::wgmma_fence();
    start_output(accumulate);
    float scales[kThreadRows];
    finish_softmax(finished, scales);
    finish_output();
    store_output(finished, scales);
  }

  ATTENTILE_DEVICE const Posted& work() const { return shared_.works[slot_at_.stage()]; }

  // False when the schedule has ended.
  ATTENTILE_DEVICE bool wait_for_queries() {
    shared_.q_pipeline.wait_full(q_at_);
    if (!ptx::any_lane(work().exists())) return false;
    if constexpr (Config::kQInRegisters) {
      queries_.load(shared_.q[q_at_.stage()], first_row_ + tile::thread_row(0) / 16 * 16);
      release_queries();
    }
    return true;
  }

  // Its fence also covers a V that has been waited for.
  ATTENTILE_DEVICE void wait_for_keys() {
    shared_.k_pipeline.wait_full(k_at_);
    block_ = shared_.blocks[k_at_.stage()];
    if constexpr (Config::kGathers) {
      // Lanes read different loaders' words, and warp_has() joins them.
      const int loader = lesser(tile::lane_in_quad(), Config::kLoaderWarps - 1);
      if (shared_.lost_keys[k_at_.stage()][loader] != 0) {
        block_.flags |= Block::kPartial | Block::kHasLostKeys;
      }
      ptx::fence_async_proxy();
    }
  }

  ATTENTILE_DEVICE void release_queries() {
    shared_.q_pipeline.release(q_at_);
    q_at_.advance();
  }

  ATTENTILE_DEVICE const PlacedRow& row_in_tile(int row) const { return rows_[8 * row]; }

  // The token is negative for a row that the work does not use.
  ATTENTILE_DEVICE RowIndex row_of(const Work& work, int row) const {
    const RowIndex in_tile = row_in_tile(row);
    const int32_t token = work.tokens.begin + in_tile.token;
    return {token < work.tokens.end ? token : -1, work.head + in_tile.head};
  }

  // An unused row stands in for the work's last token, so that it reads only valid memory.
  ATTENTILE_DEVICE RowIndex readable_row(int row) const {
    const uint32_t token = work().tokens.begin + row_in_tile(row).token;
    return {static_cast<int32_t>(lesser<uint32_t>(token, work().tokens.end - 1)),
            work().head + row_in_tile(row).head};
  }

  ATTENTILE_DEVICE void start_scores(Scores& scores) {
    const auto keys = shared_.k[0].operand().in_stage(k_at_.stage());
    if constexpr (Config::kQInRegisters) {
      tile::start_a_bt(scores, queries_, keys);
    } else {
      tile::start_a_bt(scores, shared_.q[0].operand(first_row_).in_stage(q_at_.stage()), keys);
    }
  }

  ATTENTILE_DEVICE void start_output(bool accumulate) {
    tile::start_a_b(output_, weights_, shared_.v[0].operand().in_stage(v_at_.stage()), accumulate);
  }

  // All waiting comes before the turn, which the other warpgroups are waiting for.
  ATTENTILE_DEVICE void start_both(Scores& scores, bool accumulate) {
    shared_.v_pipeline.wait_full(v_at_);
    wait_for_keys();
    turns_.take();
    ptx::wgmma_fence();
    start_scores(scores);
    start_output(accumulate);
    turns_.pass();
  }

  // Leaves the scores final, with hidden ones at -inf.
  template <int kLater>
  ATTENTILE_DEVICE void finish_scores(Scores& scores) {
    const Band& band = params_.schedule.tiling.band;
    tile::ElementMask<Config::kKeys> mask;
    if (block_.warp_has(Block::kPartial)) {
      set_band(mask, band, work().sequence, {readable_row(0), readable_row(1)}, block_.first);
      if (Config::kGathers && block_.warp_has(Block::kHasLostKeys)) hide_lost_keys(mask);
      if constexpr (Config::kMayBeCustom) {
        if (block_.warp_has(Block::kCustom)) {
          CustomMask custom = params_.custom_mask;
          // Such tiles never take a block mask, and have no registers for one.
          if (Config::kRows != 128) custom.block_shift = 0;
          const int32_t head = work().head;  // heads that share a tile share their mask
          keep_custom_keys(mask, custom, work().sequence.batch,
                           {{readable_row(0).token, head}, {readable_row(1).token, head}},
                           block_.first);
        }
      }
    }

    if constexpr (Config::kGeneral) {
      if (drops()) draw_dropout(kept_, shared_.dropout, score_place());
    }
    tile::finish<kLater>(scores);
    shared_.k_pipeline.release(k_at_);
    k_at_.advance();
    if (kFreesQueriesEarly && block_.warp_has(Block::kLast)) release_queries();

    if constexpr (Config::kGeneral) {
      scale_block(scores);
      add_score_terms<Element>(scores, shared_.score, band, score_place());
    }
    if (block_.warp_has(Block::kPartial)) mask.apply(scores, -kInfinity);
  }

  ATTENTILE_DEVICE void hide_lost_keys(tile::ElementMask<Config::kKeys>& mask) const {
    mask.hide_columns([&](uint32_t column) {
      const uint32_t lost = shared_.lost_keys[k_at_.stage()][column / Config::kLoaderKeys];
      return (lost >> column % Config::kLoaderKeys & 1U) != 0;
    });
  }

  ATTENTILE_DEVICE void scale_block(Scores& scores) const {
    if constexpr (Config::kGathers) {
      scale_scores(scores, shared_.score.with_key_scale(work().k_scale));
    } else {
      scale_scores(scores, shared_.score);
    }
  }

  ATTENTILE_DEVICE float output_factor(const Posted& finished) const {
    if constexpr (Config::kGathers) {
      return finished.v_scale;
    } else {
      return params_.dropout.kept_scale;
    }
  }

  ATTENTILE_DEVICE ScorePlace<false> score_place() const {
    return {work().sequence, {readable_row(0), readable_row(1)}, block_};
  }

  ATTENTILE_DEVICE bool drops() const {
    return Config::kGeneral && !Config::kGathers && params_.dropout.seed != nullptr;
  }

  ATTENTILE_DEVICE void round_weights(Scores& weights) {
    if (drops()) kept_.apply(weights, 0);
    weights_.round_from(weights);
  }

  ATTENTILE_DEVICE void finish_output() {
    tile::finish<0>(output_);
    shared_.v_pipeline.release(v_at_);
    v_at_.advance();
  }

  // Stores the LSE, and gives the factors that normalise the output.
  ATTENTILE_DEVICE void finish_softmax(const Work& finished, float (&scales)[kThreadRows]) {
    if (params_.lse.data == nullptr && params_.score.sinks == nullptr) {
      ATTENTILE_UNROLL
      for (int row = 0; row < kThreadRows; ++row) scales[row] = softmax_.output_scale(row);
      return;
    }
    ATTENTILE_UNROLL
    for (int row = 0; row < kThreadRows; ++row) {
      const RowIndex at = row_of(finished, row);
      const RowResult result =
          softmax_.finish(row, params_.score.sink(at.head), params_.softmax_scale);
      scales[row] = result.output_scale;
      const int64_t offset =
          offset_of(params_.lse.strides, finished.sequence.q_slab, at.token, at.head);
      ptx::store_if(params_.lse.data != nullptr && at.token >= 0 && tile::lane_in_quad() == 0,
                    static_cast<float*>(params_.lse.data) + offset, result.lse);
    }
  }

  ATTENTILE_DEVICE void store_output(const Posted& finished, const float (&scales)[kThreadRows]) {
    Element* const first = static_cast<Element*>(params_.out.data) + finished.out_offset;
    const int columns[kThreadRows] = {row_of(finished, 0).token >= 0 ? params_.value_dim : 0,
                                      row_of(finished, 1).token >= 0 ? params_.value_dim : 0};
    ATTENTILE_UNROLL
    for (int row = 0; row < kThreadRows; ++row) {
      const float scale = Config::kGeneral ? scales[row] * output_factor(finished) : scales[row];
      tile::store_row(first + row_in_tile(row).out_offset, columns[row], output_, row, scale);
    }
  }

  const ForwardParams& params_;
  Shared& shared_;
  int first_row_;
  const PlacedRow* rows_;  // the thread's first
  tile::Turns<Config::kConsumers> turns_;
  tile::Cursor<kWorkSlots> slot_at_;
  tile::Cursor<Config::kQStages> q_at_;
  tile::Cursor<Config::kKvStages> k_at_;
  tile::Cursor<Config::kKvStages> v_at_;
  Block block_;
  tile::ElementMask<Config::kKeys> kept_;  // by dropout
  tile::OnlineSoftmax softmax_;
  tile::Operand<Element, Config::kHeadDim> queries_;
  tile::Operand<Element, Config::kKeys> weights_;
  tile::Accumulator<Config::kValueDim> output_;
};

}  // namespace attentile::gpu::hopper
