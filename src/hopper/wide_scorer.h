// The wide kernel's first consumer warpgroup: from q·k to weights in shared memory.
#pragma once

#include <cstdint>

#include "gpu/decode_params.h"
#include "gpu/decode_results.h"
#include "gpu/decode_scores.h"
#include "hopper/wide_shared.h"
#include "ptx/thread.h"
#include "tile/gather.h"
#include "tile/pipeline.h"
#include "tile/product.h"
#include "tile/softmax.h"

namespace attentile::gpu::hopper {

template <class Config>
class WideScorer {
 public:
  using Shared = WideShared<Config>;

  ATTENTILE_DEVICE WideScorer(const DecodeParams& params, Shared& shared)
      : params_(params), shared_(shared) {}

  ATTENTILE_DEVICE void run() {
    shared_.ring.for_each([&](const DecodeWork& work) {
      has_rows_ = ptx::any_lane(warp_row() < work.rows.size());
      has_few_rows_ = ptx::any_lane(work.rows.size() <= Config::kRows / 2);
      take_queries();
      softmax_.clear();
      const float k_scale =
          Config::kFp8 ? cache_scale(params_.k_scale, work.sequence.batch, work.k_head) : 1;
      const Range blocks{ptx::shuffle(work.blocks.begin, 0), ptx::shuffle(work.blocks.end, 0)};
      const bool is_usual = has_usual_blocks(work);
      int32_t block = blocks.begin;
      while (true) {
        if (is_usual && block > blocks.begin && is_plain_when_landed()) {
          weigh<true>(work, block, true, k_scale);
        } else {
          weigh<false>(work, block, block > blocks.begin, k_scale);
        }
        if (++block == blocks.end) break;
        at_.advance();
      }
      finish_rows(work);
      ptx::fence_async_proxy();
      announce_weights();
      at_.advance();
    });
  }

 private:
  using Element = typename Config::Element;
  using Scores = tile::Accumulator<Config::kKeys>;
  using Panel = tile::Operand<Element, tile::kPanelColumns>;

  ATTENTILE_DEVICE static int warp_row() { return tile::thread_row(0) / 16 * 16; }
  ATTENTILE_DEVICE static void sync() { ptx::named_barrier_sync(1, tile::kWarpgroupThreads); }

  ATTENTILE_DEVICE void take_queries() {
    const auto take = [&](auto& operand, auto& source) {
      if (has_rows_) {
        operand.load(source, warp_row());
      } else {
        operand = {};
      }
    };
    shared_.wait_for(at_);
    ATTENTILE_NO_UNROLL
    for (int column = 0; column < Config::kHalf; column += tile::kPanelColumns) {
      Panel panel;
      take(panel, shared_.half(at_, 0).template columns<tile::kPanelColumns>(column));
      panel.store(shared_.first_queries.template columns<tile::kPanelColumns>(column), warp_row());
    }
    ptx::fence_async_proxy();
    take(extra_queries_, shared_.extras[at_.extra()]);
    take(second_queries_, shared_.half(at_, 1));
    shared_.release(at_, 1 + Config::kOutputWarps / Config::kScorerWarps);
    at_.advance();
    sync();
  }

  // Follows a fence.
  ATTENTILE_DEVICE void announce_weights() {
    ptx::mbarrier_arrive_as_warp(shared_.weighted[weighted_at_.stage()]);
    weighted_at_.advance();
  }

  ATTENTILE_DEVICE void widen_halves() {
    ATTENTILE_NO_UNROLL
    for (int half = 0; half < 2; ++half) {
      shared_.pipeline.wait_full(at_.half(half));
      tile::widen_rows<16>(shared_.half(at_, half), warp_row());
    }
  }

  // Few rows are bound by memory, so their values' place had better come free before any wait.
  template <bool kUsual = false>
  ATTENTILE_DEVICE void wait_for_half(int half, bool& owes_weights) {
    if (!kUsual && has_few_rows_ && owes_weights &&
        (Config::kFp8 || !shared_.pipeline.is_full(at_.half(half)))) {
      ptx::fence_async_proxy();
      announce_weights();
      owes_weights = false;
    }
    shared_.pipeline.wait_full(at_.half(half));
  }

  // Whether its plain blocks may take the kUsual path, which has none of the others' branches. The
  // scorer's own instructions set a step's time.
  ATTENTILE_DEVICE bool has_usual_blocks(const DecodeWork& work) const {
    return !Config::kFp8 &&
           ptx::any_lane(params_.values_are_keys && params_.run_keys > 0 &&
                         !params_.scales_scores && work.rows.size() == Config::kRows);
  }

  ATTENTILE_DEVICE bool is_plain() const {
    const auto& keys = shared_.keys[at_.extra()];
    return ptx::any_lane((keys[0].is_plain & keys[1].is_plain) != 0);
  }

  ATTENTILE_DEVICE bool is_plain_when_landed() {
    shared_.pipeline.wait_full(at_.half(0));
    return is_plain();
  }

  // The slower product, with Q in shared memory, comes first: the second half is the last to land.
  // It also hides the fence for the block before's weights.
  template <bool kUsual>
  ATTENTILE_DEVICE void start_scores(Scores& scores, bool owes_weights) {
    if constexpr (!kUsual) wait_for_half(0, owes_weights);
    const auto& keys = shared_.keys[at_.extra()];
    if constexpr (Config::kFp8) {
      tile::widen_rows<16>(shared_.extras[at_.extra()], warp_row());
      widen_halves();
      ptx::fence_async_proxy();
      sync();
    } else if (!kUsual && !goes_by_tma(params_, {keys[0].live & keys[1].live, 0})) {
      wait_for_half(1, owes_weights);
      ptx::fence_async_proxy();
    }
    ptx::wgmma_fence();
    tile::start_a_bt(scores, shared_.first_queries.operand(), shared_.half(at_, 0).operand());
    tile::start_a_bt(scores, extra_queries_, shared_.extras[at_.extra()].operand(), true);
    ptx::fence_async_proxy();
    wait_for_half<kUsual>(1, owes_weights);
    ptx::wgmma_fence();
    tile::start_a_bt(scores, second_queries_, shared_.half(at_, 1).operand(), true);
    if (owes_weights) announce_weights();
  }

  // Leaves the cursor at the tile that holds the block's values and weights.
  template <bool kUsual>
  ATTENTILE_DEVICE void weigh(const DecodeWork& work, int32_t block, bool follows_another,
                              float k_scale) {
    Scores scores;
    start_scores<kUsual>(scores, follows_another);
    // The output warps keep a tile of values until these weights have been used.
    if (kUsual || params_.values_are_keys) shared_.release(at_);
    const auto& keys = shared_.keys[at_.extra()];
    const bool only_scales = kUsual || is_plain();
    tile::finish<0>(scores);

    // A warp without rows leaves zeros, which draw the least power.
    tile::Operand<Element, Config::kKeys> weights;
    if (kUsual || has_rows_) {
      if (only_scales) {
        if constexpr (!kUsual) scale_plain_scores(scores, params_, k_scale);
      } else {
        ATTENTILE_UNROLL
        for (int word = 0; word < Config::kLoaders; ++word) {
          ptx::sync_warp();
          DecodeScores<Element, 32>(params_, work, warp_row(), block * Config::kKeys + 32 * word)
              .finish(scores.template columns<32>(32 * word), k_scale, keys[word].live);
        }
      }
      softmax_.weigh(scores, params_.softmax_scale, weights);
    } else {
      weights = {};
    }
    if (!kUsual && !params_.values_are_keys) {
      shared_.release(at_);
      at_.advance();
      shared_.wait_for(at_);
      shared_.release(at_);
      if constexpr (Config::kFp8) widen_halves();
    }
    sync();  // no warp still reads the extra columns
    weights.store(shared_.extras[at_.extra()], warp_row());
    ATTENTILE_UNROLL
    for (int row = 0; row < tile::kThreadRows; ++row) {
      shared_.owed_factors[at_.extra()][tile::thread_row(row)] = softmax_.owed_factor(row);
    }
  }

  ATTENTILE_DEVICE void finish_rows(const DecodeWork& work) {
    ATTENTILE_UNROLL
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const int index = tile::thread_row(row);
      const RowSums sums = row_sums(params_, softmax_, row);
      const bool writes = index < work.rows.size() && tile::lane_in_quad() == 0;
      if (work.part_row < 0) {
        shared_.output_scales[at_.extra()][index] = finish_output_row(
            params_.results, work, params_.splitting.row(work, index), sums, writes);
      } else if (writes) {
        params_.results.part_sums[work.part_row + index] = sums;
      }
    }
  }

  const DecodeParams& params_;
  Shared& shared_;
  WideCursor at_;
  tile::Cursor<Shared::kExtras> weighted_at_;
  bool has_rows_ = false;  // this warp
  bool has_few_rows_ = false;
  tile::OnlineSoftmax softmax_;
  Panel extra_queries_;
  tile::Operand<Element, Config::kHalf> second_queries_;
};

}  // namespace attentile::gpu::hopper
