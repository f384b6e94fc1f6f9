// One of the decode kernel's consumer warps: 16 rows against its own keys of each stage.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/decode_results.h"
#include "gpu/decode_scores.h"
#include "gpu/decode_shared.h"
#include "ptx/thread.h"
#include "tile/pipeline.h"
#include "tile/rescale.h"
#include "tile/softmax.h"
#include "tile/warp_product.h"

namespace attentile::gpu {

template <class Config>
class DecodeConsumer {
 public:
  using Shared = DecodeShared<Config>;

  ATTENTILE_DEVICE DecodeConsumer(const DecodeParams& params, Shared& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  ATTENTILE_DEVICE void run() {
    shared_.ring.for_each([&](const DecodeWork& work) {
      // The warps that share rows are neighbours.
      int key_warps = Config::kWarps;
      while (Config::kWarps * tile::kWarpRows < key_warps * work.rows.size()) key_warps /= 2;
      const int warp_row = (warp_ & -key_warps) * tile::kWarpRows / key_warps;
      const int first_step = warp_row < work.rows.size() ? warp_ & (key_warps - 1) : Config::kWarps;
      if (ptx::any_lane(work.follows_same_unit == 0)) load_queries(work, warp_row);
      softmax_.clear();
      output_.clear();
      for (int32_t block = work.blocks.begin; block < work.blocks.end; ++block, at_.advance()) {
        shared_.pipeline.wait_full(at_);
        ATTENTILE_NO_UNROLL
        for (int step = first_step; step < Config::kWarps; step += key_warps) {
          attend(work, warp_row, block * Config::kKeys, step * Config::kStepKeys);
        }
        if (block + 1 == work.blocks.end) {
          share_sums(work.rows.size() - warp_row);
          join_warps(work, key_warps);
          if constexpr (Config::kHopper) ptx::fence_async_proxy();
        }
        shared_.pipeline.release(at_);
      }
    });
    if constexpr (Config::kHopper) {
      if (params_.cluster_parts > 1) merge_in_cluster();
    }
  }

 private:
  using Element = typename Config::Element;
  // E4M3 becomes FP16 in a quarter of the instructions that BF16 takes, so Q and P follow it there.
  using Factor = std::conditional_t<Config::kFp8, Fp16, Element>;
  static constexpr bool kRescalesQueries = !std::is_same_v<Factor, Element>;
  static constexpr int kConsumerThreads = Config::kWarps * tile::kWarpThreads;

  ATTENTILE_DEVICE void load_queries(const DecodeWork& work, int warp_row) {
    ATTENTILE_UNROLL
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const int index = warp_row + ptx::lane_index() / 4 + 8 * row;
      const RowIndex at = params_.splitting.row(work, index);
      const auto* pairs =
          reinterpret_cast<const uint32_t*>(params_.q.row(work.sequence.q_slab, at.token, at.head));
      const int columns = index < work.rows.size() ? params_.q.row_bytes / 2 : 0;
      ATTENTILE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int first = tile::paired_column<Config::kFp8>(half);
        ATTENTILE_UNROLL
        for (int step = 0; step < Config::kWidth / 16; ++step) {
          queries_.words[step][2 * half + row] =
              16 * step < columns - first ? pairs[first / 2 + 8 * step] : 0;
        }
      }
      if constexpr (kRescalesQueries) q_scales_[row] = tile::rescale_to_fp16(queries_, row);
    }
    k_scale_ = Config::kFp8 ? cache_scale(params_.k_scale, work.sequence.batch, work.k_head) : 1;
  }

  ATTENTILE_DEVICE void attend(const DecodeWork& work, int warp_row, int32_t block_key, int key) {
    LoadedKeys keys = shared_.keys[at_.stage()][key / 32];
    // TMA may overwrite what was gathered.
    if (Config::kHopper && params_.run_keys > 0 && keys.live != ~0U) ptx::fence_async_proxy();
    keys.live = keys.live >> key % 32 & ptx::low_bits(Config::kStepKeys);
    if (!ptx::any_lane(keys.live != 0)) return;
    auto& tiles = shared_.stages[at_.stage()].tiles;
    tile::Accumulator<Config::kStepKeys> scores;
    scores.clear();
    tile::warp_a_bt<Config::kFp8>(scores, queries_, tiles[0], key);
    if constexpr (kRescalesQueries) {
      scores.for_each([&](float& dot, int row, int) { dot *= q_scales_[row]; });
    }
    if (ptx::any_lane(keys.is_plain != 0)) {
      scale_plain_scores(scores, params_, k_scale_);
    } else {
      DecodeScores<Element, Config::kStepKeys>(params_, work, warp_row, block_key + key)
          .finish(scores, k_scale_, keys.live);
    }
    softmax_.update(scores, params_.softmax_scale);
    if (softmax_.owes_rescale()) softmax_.rescale(output_);
    softmax_.exponentiate(scores, params_.softmax_scale);
    tile::Operand<Factor, Config::kStepKeys> weights;
    weights.round_from(scores);
    tile::warp_a_b<Config::kFp8>(output_, weights, tiles[1], key);
  }

  ATTENTILE_DEVICE auto& outputs_of(int warp) const {
    return shared_.stages[at_.stage()].outputs[warp];
  }

  ATTENTILE_DEVICE void share_sums(int rows) {
    ptx::named_barrier_sync(1, kConsumerThreads);
    set_out_sums<Config::kFp8>(params_, softmax_, output_, rows, shared_.sums[warp_],
                               outputs_of(warp_));
    ptx::named_barrier_sync(1, kConsumerThreads);
  }

  ATTENTILE_DEVICE void join_warps(const DecodeWork& work, int key_warps) const {
    const DecodeResults& results = params_.results;
    ATTENTILE_NO_UNROLL
    for (int place = 4 * (warp_ * tile::kWarpThreads + ptx::lane_index());
         place < work.rows.size() * Config::kWidth; place += 4 * kConsumerThreads) {
      const int row = place / Config::kWidth;
      const int column = place % Config::kWidth;
      if (column >= results.value_dim) continue;
      const int first_warp = row / tile::kWarpRows * key_warps;
      const PartSums sums = join_some<Config::kWarps>(key_warps, [&](int index) {
        const int own = row % tile::kWarpRows;
        return PartSums{shared_.sums[first_warp + index][own],
                        outputs_of(first_warp + index).at(own, column)};
      });
      if (work.part_row < 0) {
        write_output<Element>(results, work, params_.splitting.row(work, row), column, sums);
      } else {
        leave_part(results, work.part_row + row, column, sums);
      }
    }
  }

  // Adds as the merge kernel would, so a row's bits do not depend on which of them does it.
  ATTENTILE_DEVICE void merge_in_cluster() const {
    ptx::sync_cluster();
    const CutUnit& cut = shared_.ring.cluster_unit;
    if (cut.parts.count < 2) return;
    ATTENTILE_NO_UNROLL
    for (int32_t four = cut.fours.begin + warp_ * tile::kWarpThreads + ptx::lane_index();
         four < cut.fours.end; four += kConsumerThreads) {
      write_four<Element>(
          params_.splitting, params_.results, cut.unit, four,
          join_some<kReadsInFlight>(cut.parts.count, PartReader(params_.results, cut.parts, four)));
    }
  }

  const DecodeParams& params_;
  Shared& shared_;
  int warp_;
  tile::Cursor<Config::kStages> at_;
  float k_scale_;
  float q_scales_[tile::kThreadRows];
  tile::OnlineSoftmax softmax_;
  tile::Operand<Factor, Config::kWidth> queries_;
  tile::Accumulator<Config::kWidth> output_;
};

}  // namespace attentile::gpu
