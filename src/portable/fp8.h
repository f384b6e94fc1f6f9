// The portable 8-bit kernel, on the images of gpu/fp8_images.h. Each of eight warps owns 16 rows,
// and all load the next block's K and V under this one's products.
//
// Each block's P·V starts from zero and then joins sums in FP32, since Ada's FP8 products truncate.
#pragma once

#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "gpu/custom_blocks.h"
#include "gpu/fp8_output.h"
#include "gpu/fp8_work.h"
#include "gpu/general_scores.h"
#include "portable/persistent.h"
#include "ptx/driver.h"
#include "ptx/mma8.h"
#include "tile/bytes.h"
#include "tile/fp8_softmax.h"

namespace attentile::gpu::portable {

// `Row::kShape` is an Fp8Shape.
template <class Row>
struct Fp8Config : TileConfig<Row> {
  static constexpr ImageShape kImages = Row::kShape.images();
  static constexpr int kWidth = kImages.width;
  static constexpr int kKeys = kImages.keys;
  static constexpr bool kRepairs = kImages.repairs;
  static constexpr int kThreads = kImages.rows / kWarpRows * kWarpThreads;
  using Dot = std::conditional_t<Row::kShape.tile.dtype == ATTENTILE_DTYPE_INT8, int32_t, float>;

  struct Shared {
    [[no_unique_address]] Optional<kRepairs, tile::SharedTile<Bf16, kKeys, kWidth>[2]> wide_v;
    tile::ByteTile<kImages.rows, kWidth> q;
    KeyImage<kKeys, kWidth> k[2];
    tile::ByteTile<kWidth + kRowsOfOnes, kKeys> v[2];
    Work scheduled;
    ImageWork work;
  };

  static constexpr Footprint footprint() { return {sizeof(Shared)}; }
};

// The 16 rows from `first_row` by the 32 bytes of `step`: as one left operand, or two right ones.
template <bool kLeft, int kRows, int kDepth>
ATTENTILE_DEVICE void load_bytes(uint32_t (&words)[4], const tile::ByteTile<kRows, kDepth>& source,
                                 int first_row, int step) {
  const int lane = ptx::thread_index() % kWarpThreads;
  const int own = kLeft ? tile::place_in_tile(kRows, lane % 16, lane / 16 * 16)
                        : tile::place_in_tile(kRows, lane % 8 + lane / 16 * 8, lane / 8 % 2 * 16);
  ptx::load_matrices(words, &source.bytes[own + (step * kRows + first_row) * tile::kStepBytes]);
}

template <class Sum, int kRows, int kDepth>
ATTENTILE_DEVICE void add_byte_product(tile::Accumulator<16, Sum>& result,
                                       const uint32_t (&left)[4],
                                       const tile::ByteTile<kRows, kDepth>& b, int first_row,
                                       int step) {
  uint32_t words[4];
  load_bytes<false>(words, b, first_row, step);
  ptx::mma8(result.template columns<8>(0).sums, left, {words[0], words[1]});
  ptx::mma8(result.template columns<8>(8).sums, left, {words[2], words[3]});
}

template <class Config>
class Fp8Work {
 public:
  using Shared = typename Config::Shared;

  ATTENTILE_DEVICE Fp8Work(const Fp8Params& params, Shared& shared)
      : params_(params), shared_(shared), work_(shared.work) {}

  ATTENTILE_DEVICE void run() {
    if (ptx::thread_index() == 0) {
      describe_images<Config>(params_, shared_.scheduled, Config::kCustom, shared_.work);
    }
    ptx::sync_block();
    RowWeights weights[kThreadRows] = {{-kInfinity, 0}, {-kInfinity, 0}};
    if (work_.has_keys()) {
      attend();
      ATTENTILE_UNROLL
      for (int row = 0; row < kThreadRows; ++row) {
        const float reference = ptx::fma(softmax_.offset(row), -kLn2, row_scale(row).lse_shift);
        weights[row] = {clamped(reference, -FLT_MAX, FLT_MAX), total_weights_[row]};
      }
    }
    Fp8Output<kWidth>(params_, work_, row_in_tile(0)).store(values_, weights);
  }

 private:
  static constexpr ImageShape kImages = Config::kImages;
  static constexpr int kWidth = Config::kWidth;
  static constexpr int kKeys = Config::kKeys;
  using Scores = tile::ScaledScores<kKeys>;

  ATTENTILE_DEVICE static int first_row() { return ptx::thread_index() / kWarpThreads * kWarpRows; }
  ATTENTILE_DEVICE static int row_in_tile(int row) { return first_row() + row_in_warp(row); }

  ATTENTILE_DEVICE const RowScale& row_scale(int row) const {
    return params_.images.row_scales[work_.query_slot * Config::kRows + row_in_tile(row)];
  }

  ATTENTILE_DEVICE static void copy(void* target, const std::byte* image, uint32_t bytes) {
    for (uint32_t at = 16 * ptx::thread_index(); at < bytes; at += 16 * Config::kThreads) {
      ptx::copy_async(static_cast<std::byte*>(target) + at, reinterpret_cast<uintptr_t>(image + at),
                      true);
    }
  }

  ATTENTILE_DEVICE void start_block(Block block, int stage) const {
    const int64_t slot = work_.key_slot + block.first / kKeys;
    const std::byte* values = params_.images.values + slot * kImages.value_stride();
    copy(&shared_.k[stage], params_.images.keys + slot * kImages.key_stride(), params_.key_bytes);
    copy(&shared_.v[stage], values, kImages.value_bytes());
    if constexpr (Config::kRepairs) {
      copy(&shared_.wide_v[stage], values + kImages.value_bytes(), sizeof(shared_.wide_v[0]));
    }
  }

  ATTENTILE_DEVICE void attend() {
    SeenBlocks<kKeys> seen(work_.first_block * kKeys);
    int32_t index = work_.first_block;
    const auto next = [&] {
      Block block{index * kKeys, 0};
      if constexpr (Config::kCustom) block = seen.next(params_.mask_tiles, work_);
      if (++index == work_.blocks.end) index = work_.blocks.begin;
      if (!work_.common_keys.covers({block.first, block.first + kKeys})) {
        block.flags |= Block::kPartial;
      }
      return block;
    };
    copy(&shared_.q, params_.images.queries + work_.query_slot * kImages.query_bytes(),
         kImages.query_bytes());
    Block ahead = next();
    start_block(ahead, 0);
    const float q_steps[] = {row_scale(0).step, row_scale(1).step};
    softmax_.clear();
    for (int32_t left = work_.blocks.size(), stage = 0; left > 0; --left, stage ^= 1) {
      const Block block = ahead;
      ptx::wait_for_copies();
      ptx::sync_block();
      if (left > 1) start_block(ahead = next(), stage ^ 1);
      Scores scores;
      find_scores(scores, block, stage, q_steps);
      if (softmax_.must_move(scores, params_.range)) move_references(scores);
      add_values(scores, stage);
    }
  }

  ATTENTILE_DEVICE void find_scores(Scores& scores, Block block, int stage,
                                    const float (&q_steps)[kThreadRows]) const {
    const auto& keys = shared_.k[stage];
    tile::Accumulator<kKeys, typename Config::Dot> dots{};
    ATTENTILE_UNROLL
    for (int step = 0; step < kWidth / tile::kStepBytes; ++step) {
      uint32_t queries[4];
      load_bytes<true>(queries, shared_.q, first_row(), step);
      ATTENTILE_UNROLL
      for (int key = 0; key < kKeys; key += 16) {
        add_byte_product(dots.template columns<16>(key), queries, keys.tile, key, step);
      }
    }
    scores.scores.for_each(
        [&](float& score, int row, int slot) { score = static_cast<float>(dots.at(row, slot)); });
    const KeyGroup group = keys.groups[tile::lane_in_quad()];
    scores.factor[0] = logit_factor(q_steps[0], group.step);
    scores.factor[1] = logit_factor(q_steps[1], group.step);
    if (ptx::any_lane(group.has_terms != 0)) add_key_terms(scores, keys.terms);
    hide_unseen<Config::kCustom>(scores.scores, params_, work_, block, row_in_tile(0));
    scores.highest[0] = tile::thread_max(scores.scores, 0) * scores.factor[0];
    scores.highest[1] = tile::thread_max(scores.scores, 1) * scores.factor[1];
  }

  ATTENTILE_DEVICE void move_references(const Scores& scores) {
    float factors[kThreadRows];
    softmax_.move(scores, params_.range, factors);
    values_.for_each([&](float& sum, int row, int) { sum *= factors[row]; });
    total_weights_[0] *= factors[0];
    total_weights_[1] *= factors[1];
  }

  ATTENTILE_DEVICE void add_values(Scores& scores, int stage) {
    constexpr uint32_t kOnes = 0x38383838;
    tile::Fp8Operand<kKeys> weights;
    if (params_.bit_exp) {
      weights.template fill<0, kKeys / 8>(
          [&](int row, int slot) { return softmax_.weights_by_bits(scores, row, slot); });
    } else {
      weights.template fill<0, kKeys / 8>(
          [&](int row, int slot) { return softmax_.weights(scores, row, slot); });
    }
    float sums[4]{};
    ATTENTILE_UNROLL
    for (const auto& words : weights.words) ptx::mma8(sums, words, {kOnes, kOnes});
    total_weights_[0] += sums[0];
    total_weights_[1] += sums[2];
    ATTENTILE_UNROLL
    for (int channel = 0; channel < kWidth; channel += 16) {
      tile::Accumulator<16> run{};
      ATTENTILE_UNROLL
      for (int step = 0; step < weights.kSteps; ++step) {
        add_byte_product(run, weights.words[step], shared_.v[stage], channel, step);
      }
      run.for_each(
          [&](float sum, int row, int slot) { values_.at(row, channel / 4 + slot) += sum; });
    }
    if constexpr (Config::kRepairs) {
      float repaired[kThreadRows]{};
      softmax_.find_residuals(scores, weights, params_.repair_tau, repaired);
      total_weights_[0] += tile::quad_sum(repaired[0]);
      total_weights_[1] += tile::quad_sum(repaired[1]);
      tile::Operand<Bf16, kKeys> residuals;
      residuals.round_from(scores.scores);
      tile::warp_a_b<false>(values_, residuals, shared_.wide_v[stage], 0);
    }
  }

  const Fp8Params& params_;
  Shared& shared_;
  const ImageWork& work_;
  tile::Fp8Softmax softmax_;
  float total_weights_[kThreadRows]{};
  tile::Accumulator<kWidth> values_{};
};

template <class Config>
ATTENTILE_KERNEL(Config::kThreads)
void attention_fp8(const ATTENTILE_GRID_CONSTANT Fp8Params params) {
  auto& shared = ptx::shared_storage<typename Config::Shared>();
  for_each_work<false>(params.schedule, params.mask_tiles, Config::kKeys, shared.scheduled,
                       [&] { Fp8Work<Config>(params, shared).run(); });
}

template <class Config>
Status launch_fp8(ptx::Launch launch, const Fp8Params& params) {
  static_assert(sizeof(typename Config::Shared) <= kLeastSharedBytes);
  launch.threads = Config::kThreads;
  launch.shared_bytes = sizeof(typename Config::Shared);
  return ptx::launch<attention_fp8<Config>>(launch, params);
}

}  // namespace attentile::gpu::portable
