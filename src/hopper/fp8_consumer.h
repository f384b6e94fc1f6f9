// A consumer warpgroup of the 8-bit kernel: 64 rows of each work, from q·k to the stored output.
#pragma once

#include <cfloat>
#include <cstdint>

#include "core/quantisation.h"
#include "gpu/block.h"
#include "gpu/custom_blocks.h"
#include "gpu/fp8_output.h"
#include "gpu/fp8_params.h"
#include "gpu/general_scores.h"
#include "hopper/fp8_relay.h"
#include "hopper/fp8_shared.h"
#include "hopper/fp8_sums.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/bytes.h"
#include "tile/fp8_softmax.h"
#include "tile/masking.h"
#include "tile/pipeline.h"
#include "tile/product.h"
#include "tile/registers.h"

namespace attentile::gpu::hopper {

template <class Config>
class Fp8Consumer {
 public:
  // `warp` counts among the consumers'.
  ATTENTILE_DEVICE Fp8Consumer(const Fp8Params& params, Fp8Shared<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp), turns_(warp), sums_(shared, warp) {}

  ATTENTILE_DEVICE void run() {
    for (;; slot_at_.advance()) {
      shared_.q_pipeline.wait_full(q_at_);
      if (ptx::any_lane(work().tokens.empty())) break;
      RowWeights weights[kThreadRows] = {{-kInfinity, 0}, {-kInfinity, 0}};
      if (work().has_keys()) {
        attend(weights);
      } else {
        release_queries();
      }
      if (!work().is(Leg::kFirst)) {
        Fp8Output<Config::kWidth>(params_, work(), row_in_tile(0)).store(sums_.values(), weights);
      }
    }
    turns_.end();
  }

 private:
  static constexpr int kThreadRows = tile::kThreadRows;
  static constexpr int kKeys = Config::kKeys;
  using Dots = tile::Accumulator<kKeys, typename Config::Dot>;
  using Scores = tile::ScaledScores<kKeys>;

  ATTENTILE_DEVICE void attend(RowWeights (&weights)[kThreadRows]) {
    q_step_[0] = row_scale(0).step;
    q_step_[1] = row_scale(1).step;
    softmax_.clear();
    sums_.clear();
    if (work().is(Leg::kSecond)) sums_.take_over(params_.relays, work().relay, softmax_);
    first_step();
    while (!block_.warp_has(Block::kLast)) {
      bool accumulate = false;
      do {
        inner_step(accumulate);
        accumulate = true;
      } while (!block_.warp_has(Block::kLast | Block::kStartsSum));
      if (block_.warp_has(Block::kStartsSum)) sums_.move_to_totals(softmax_);
    }
    release_queries();

    ptx::wgmma_fence();
    sums_.start(v_at_.stage(), !block_.warp_has(Block::kStartsSum));
    const float shifts[kThreadRows] = {row_scale(0).lse_shift, row_scale(1).lse_shift};
    finish_sums();
    sums_.gather(softmax_);
    if (work().is(Leg::kFirst)) sums_.hand_over(params_.relays, work().relay);
    ATTENTILE_UNROLL
    for (int row = 0; row < kThreadRows; ++row) {
      const float reference = ptx::fma(softmax_.offset(row), -kLn2, shifts[row]);
      weights[row] = {clamped(reference, -FLT_MAX, FLT_MAX), sums_.weight(row)};
    }
  }

  ATTENTILE_DEVICE void first_step() {
    Dots dots;
    wait_for_keys();
    ptx::wgmma_fence();
    start_dots(dots);
    Scores scores;
    finish_scores<0>(dots, scores);
    float unused[kThreadRows];
    softmax_.move(scores, params_.range, unused);
    weigh(scores);
  }

  // Starts Q·Kᵀ for one block and P·V for the block before. The latter has about ended once the
  // maxima are known, and waiting for it lets the weights be rounded among their exponentials.
  ATTENTILE_DEVICE void inner_step(bool accumulate) {
    Dots dots;
    wait_for_keys();
    ptx::wgmma_fence();
    start_dots(dots);
    sums_.start(v_at_.stage(), accumulate);
    Scores scores;
    finish_scores<Fp8Sums<Config>::kProducts>(dots, scores);
    const bool moves = softmax_.must_move(scores, params_.range);
    finish_sums();
    if (moves) {
      float factor[kThreadRows];
      softmax_.move(scores, params_.range, factor);
      sums_.rescale(factor);
    }
    weigh(scores);
  }

  ATTENTILE_DEVICE void weigh(Scores& scores) {
    turns_.take();
    sums_.weigh(scores, softmax_, params_, [&] { turns_.pass(); });
    shared_.v_pipeline.wait_full(v_at_);
  }

  ATTENTILE_DEVICE const Fp8Work& work() const { return shared_.works[slot_at_.stage()]; }
  ATTENTILE_DEVICE int row_in_tile(int row) const {
    return 16 * warp_ + ptx::lane_index() / 4 + 8 * row;
  }

  ATTENTILE_DEVICE const RowScale& row_scale(int row) const {
    return params_.images.row_scales[work().query_slot * Config::kRows + row_in_tile(row)];
  }

  ATTENTILE_DEVICE void release_queries() {
    shared_.q_pipeline.release(q_at_);
    q_at_.advance();
  }

  ATTENTILE_DEVICE void wait_for_keys() {
    shared_.k_pipeline.wait_full(k_at_);
    block_ = shared_.blocks[k_at_.stage()];
    group_ = shared_.k[k_at_.stage()].groups[tile::lane_in_quad()];
  }

  ATTENTILE_DEVICE void start_dots(Dots& dots) {
    tile::start_a_bt(dots,
                     tile::ByteOperand(shared_.q[q_at_.stage()], warp_ / 4 * tile::kWarpgroupRows),
                     tile::ByteOperand(shared_.k[k_at_.stage()].tile));
  }

  template <int kLater>
  ATTENTILE_DEVICE void finish_scores(Dots& dots, Scores& block) {
    block.factor[0] = logit_factor(q_step_[0], group_.step);
    block.factor[1] = logit_factor(q_step_[1], group_.step);
    const bool is_plain = !ptx::any_lane(block_.has(Block::kPartial) || group_.has_terms != 0);
    tile::finish<kLater>(dots);
    const auto convert = [&] {
      block.scores.for_each(
          [&](float& score, int row, int slot) { score = static_cast<float>(dots.at(row, slot)); });
    };
    const auto find_highest = [&](auto& scores) {
      block.highest[0] = static_cast<float>(tile::thread_max(scores, 0)) * block.factor[0];
      block.highest[1] = static_cast<float>(tile::thread_max(scores, 1)) * block.factor[1];
    };
    if (is_plain) {
      find_highest(dots);  // of integers, Hopper compares three at once
      convert();
    } else {
      convert();
      apply_terms_and_band(block);
      find_highest(block.scores);
    }
    shared_.k_pipeline.release(k_at_);
    k_at_.advance();
  }

  // Hidden scores become -inf.
  ATTENTILE_DEVICE void apply_terms_and_band(Scores& block) const {
    if (ptx::any_lane(group_.has_terms != 0)) add_key_terms(block, shared_.k[k_at_.stage()].terms);
    hide_unseen<Config::kCustom>(block.scores, params_, work(), block_, row_in_tile(0));
  }

  ATTENTILE_DEVICE void finish_sums() {
    sums_.finish();
    shared_.v_pipeline.release(v_at_);
    v_at_.advance();
  }

  const Fp8Params& params_;
  Fp8Shared<Config>& shared_;
  uint32_t warp_;
  tile::Turns<Config::kConsumers, tile::kWarpThreads> turns_;
  tile::Cursor<kWorkSlots> slot_at_;
  tile::Cursor<Config::kQStages> q_at_;
  tile::Cursor<Config::kKvStages> k_at_;
  tile::Cursor<Config::kKvStages> v_at_;
  Block block_;
  KeyGroup group_;  // the thread's, of that block
  float q_step_[kThreadRows];
  tile::Fp8Softmax softmax_;
  Fp8Sums<Config> sums_;
};

}  // namespace attentile::gpu::hopper
