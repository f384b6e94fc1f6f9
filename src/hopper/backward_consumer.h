// A consumer warpgroup: the gradients of 64 rows of each work, which are queries or keys.
//
// With rows of queries, a step makes S = Q·Kᵀ and dP = dO·Vᵀ, and adds dS·K to dQ. With rows of
// keys it makes their transposes by the same two products, and adds dSᵀ·Q to dK and Pᵀ·dO to dV.
#pragma once

#include <cfloat>
#include <cstdint>
#include <type_traits>

#include "core/schedule.h"
#include "gpu/backward_params.h"
#include "gpu/block.h"
#include "gpu/custom_blocks.h"
#include "gpu/general_scores.h"
#include "hopper/backward_shared.h"
#include "hopper/query_sums.h"
#include "hopper/row_statistics.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/masking.h"
#include "tile/pipeline.h"
#include "tile/product.h"
#include "tile/registers.h"
#include "tile/store.h"

namespace attentile::gpu::hopper {

template <class Config>
class BackwardConsumer {
 public:
  using Shared = BackwardShared<typename Config::Whole>;

  ATTENTILE_DEVICE BackwardConsumer(const BackwardParams& params, Shared& shared, int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        query_sums_(shared, warp),
        turns_(warp / 4) {}

  ATTENTILE_DEVICE void run() {
    for (;; slot_at_.advance(), row_at_.advance()) {
      shared_.row_pipeline.wait_full(row_at_);
      if (!ptx::any_lane(work().exists())) break;
      start_work();
      bool follows_another = false;
      do {
        shared_.column_pipeline.wait_full(at_);
        block_ = shared_.blocks[at_.stage()];
        step(follows_another);
        at_.advance();
        follows_another = true;
      } while (!block_.warp_has(Block::kLast));
      if constexpr (Config::kFused) query_sums_.add_latest(row_at_.stage());
      shared_.row_pipeline.release(row_at_);
      store_gradients();
    }
    if constexpr (Config::kFused) query_sums_.end();
    turns_.end();
  }

 private:
  using Element = typename Config::Element;
  static constexpr int kColumns = Config::kColumns;
  static constexpr int kThreadRows = tile::kThreadRows;
  using Scores = tile::Accumulator<kColumns>;
  static constexpr bool kReceivesWeights = Config::kSplit && Config::kMakesScoring;
  using Factor = tile::Operand<Element, kColumns>;

  using Offsets = float[Scores::kSlots];

  ATTENTILE_DEVICE const Work& work() const { return shared_.works[slot_at_.stage()]; }
  ATTENTILE_DEVICE int first_row() const { return warp_ / 4 * tile::kWarpgroupRows; }

  // These count within the warpgroup. Unlike tile::thread_row, they keep no register busy.
  ATTENTILE_DEVICE int warp_row() const { return warp_ % 4 * 16; }
  ATTENTILE_DEVICE int thread_row(int row) const {
    return warp_row() + ptx::lane_index() / 4 + 8 * row;
  }

  // The token is outside the work's for a row that it does not use.
  ATTENTILE_DEVICE RowIndex row_at(int index) const {
    const RowIndex in_tile = Config::kByKeys
                                 ? RowIndex{first_row() + index, 0}
                                 : params_.schedule.tiling.rows.row(first_row() + index);
    return {work().tokens.begin + in_tile.token, work().head + in_tile.head};
  }

  // An unused row stands in for the nearest token in use, so that it reads only valid memory.
  ATTENTILE_DEVICE RowIndex readable_row(int index) const {
    const RowIndex at = row_at(index);
    return {clamped(at.token, 0, work().tokens.end - 1), at.head};
  }

  ATTENTILE_DEVICE void start_work() {
    if constexpr (Config::kHoldsPanel) {
      auto& values = shared_.row_mixing()[Config::kFreesMixing ? 0 : row_at_.stage()];
      held_.load(values.template columns<tile::kPanelColumns>(0), first_row() + warp_row());
      if constexpr (Config::kFreesMixing) shared_.mixing_pipeline.release({});
    }
    if constexpr (Config::kFindsStatistics) find_statistics();
    if constexpr (Config::kMakesScoring) d_scoring_.clear();
    if constexpr (Config::kMakesValues) d_values_.clear();
    if constexpr (!Config::kByKeys && !Config::kFindsStatistics) {
      ATTENTILE_UNROLL
      for (int row = 0; row < kThreadRows; ++row) {
        own_[row] = statistics_of(readable_row(thread_row(row)));
      }
    }
  }

  ATTENTILE_DEVICE RowStatistics& statistics_of(RowIndex at) const {
    const BackwardRows& rows = params_.queries;
    return rows.statistics[offset_of(rows.strides, work().sequence.q_slab, at.token, at.head)];
  }

  ATTENTILE_DEVICE void find_statistics() {
    float d_lses[kThreadRows];
    ATTENTILE_UNROLL
    for (int row = 0; row < kThreadRows; ++row) {
      const RowIndex at = readable_row(thread_row(row));
      own_[row].lse = request_of_row(params_.lse, work().sequence.q_slab, at);
      d_lses[row] = request_of_row(params_.d_lse, work().sequence.q_slab, at);
    }
    ATTENTILE_UNROLL
    for (int row = 0; row < kThreadRows; ++row) {
      own_[row].delta =
          row_product(shared_.row_outputs[row_at_.stage()], shared_.row_mixing()[row_at_.stage()],
                      first_row() + thread_row(row));
    }
    ATTENTILE_UNROLL
    for (int row = 0; row < kThreadRows; ++row) {
      const int index = thread_row(row);
      own_[row] = row_statistics(own_[row].lse, own_[row].delta - d_lses[row]);
      const RowIndex at = row_at(index);
      if (tile::lane_in_quad() == 0 && Range{0, work().tokens.end}.contains(at.token)) {
        statistics_of(at) = own_[row];
      }
    }
  }

  // Whether the band and the masks hide the block from all of the warpgroup's rows.
  ATTENTILE_DEVICE bool sees_nothing() const {
    if (Config::kGeneral && block_.warp_has(Block::kHidden)) return true;
    if (!block_.warp_has(Block::kPartial)) return false;
    const Range rows{row_at(0).token, row_at(tile::kWarpgroupRows - 1).token + 1};
    const Range used = rows.intersect({0, work().tokens.end});
    const Range seen = params_.schedule.tiling.band.keys_of_any(work().sequence, used);
    return ptx::any_lane(used.empty() ||
                         seen.intersect({block_.first, block_.first + kColumns}).empty());
  }

  ATTENTILE_DEVICE void step(bool follows_another) {
    Scores weights;
    Scores d_scores;
    Offsets offsets;
    if constexpr (Config::kSplit) fetch_statistics(offsets, d_scores);
    // A fused kernel's warpgroups need each other's dS.
    if (!Config::kFused && sees_nothing()) {
      turns_.take();
      turns_.pass();
      return shared_.column_pipeline.release(at_);
    }

    const auto scoring = shared_.column_scoring[0].operand().in_stage(at_.stage());
    const auto mixing = shared_.column_mixing[0].operand().in_stage(at_.stage());
    ptx::wgmma_fence();
    if constexpr (!kReceivesWeights)
      tile::start_a_bt(weights, row_operand(shared_.row_scoring), scoring);
    if constexpr (Config::kAddsTerms) shared_.terms.start_adding(2 * at_.stage(), weights);
    if constexpr (Config::kHoldsPanel) {
      tile::start_a_bt(d_scores, held_, row_operand(shared_.row_mixing()), mixing);
    } else if constexpr (Config::kMakesScoring) {
      tile::start_a_bt(d_scores, row_operand(shared_.row_mixing()), mixing, Config::kSplit);
    }
    if constexpr (Config::kAddsTerms) shared_.terms.start_adding(2 * at_.stage() + 1, d_scores);
    if constexpr (Config::kGeneral) {
      differentiate_general(weights, d_scores);
    } else if constexpr (kReceivesWeights) {
      apply_received_weights(d_scores);
    } else {
      differentiate_plain(weights, d_scores, offsets);
    }

    Factor rounded_weights;
    Factor rounded_d_scores;
    if constexpr (Config::kMakesValues) rounded_weights.round_from(weights);
    if constexpr (Config::kMakesScoring) rounded_d_scores.round_from(d_scores);
    // A wait among the products below would make ptxas run out of registers.
    if constexpr (Config::kFused) query_sums_.wait_for_earlier(follows_another);
    ptx::wgmma_fence();
    if constexpr (Config::kMakesValues) tile::start_a_b(d_values_, rounded_weights, mixing, true);
    if constexpr (Config::kSplit && !kReceivesWeights) pass_on(weights);
    if constexpr (Config::kFused) query_sums_.store(rounded_d_scores, block_);
    if constexpr (Config::kMakesScoring)
      tile::start_a_b(d_scoring_, rounded_d_scores, scoring, true);
    if constexpr (Config::kFused) {
      query_sums_.add_earlier(row_at_.stage(), follows_another, [&] { release_columns<1>(); });
    } else {
      release_columns<0>();
    }
  }

  template <int kLaterProducts>
  ATTENTILE_DEVICE void release_columns() {
    if constexpr (Config::kMakesScoring) tile::finish<kLaterProducts>(d_scoring_);
    if constexpr (Config::kMakesValues) tile::finish<kLaterProducts>(d_values_);
    shared_.column_pipeline.release(at_);
  }

  // Products starve other reads of shared memory, so the columns' statistics are read before them:
  // the offsets into registers, and the deltas as what dP is added to.
  ATTENTILE_DEVICE void fetch_statistics(Offsets& offsets, Scores& d_scores) const {
    if constexpr (kReceivesWeights) {
      d_scores.for_each([&](float& value, int row, int slot) { value = minus_delta(row, slot); });
      d_scores.pin();
    } else {
      ATTENTILE_UNROLL
      for (int slot = 0; slot < Scores::kSlots; ++slot) {
        offsets[slot] = tile::column_value(shared_.queries[at_.stage()].offsets, slot);
      }
      for (float& offset : offsets) ptx::pin(offset);
    }
  }

  template <class Tile>
  ATTENTILE_DEVICE auto row_operand(const Tile* stages) const {
    return stages[0].operand(first_row()).in_stage(row_at_.stage());
  }

  ATTENTILE_DEVICE float lse(int row, int slot) const {
    if constexpr (Config::kByKeys) {
      // A plain kernel seldom needs these, and so had better not keep their address.
      const int lane = Config::kGeneral ? ptx::thread_index() : ptx::lane_index();
      return tile::column_value(shared_.queries[at_.stage()].lses, slot, lane);
    } else {
      return own_[row].lse;
    }
  }

  ATTENTILE_DEVICE float minus_delta(int row, int slot) const {
    if constexpr (Config::kByKeys) {
      return tile::column_value(shared_.queries[at_.stage()].minus_deltas, slot);
    } else {
      return -own_[row].delta;
    }
  }

  ATTENTILE_DEVICE bool has_huge_lse() const {
    if constexpr (Config::kByKeys) {
      return block_.has(Block::kHuge);
    } else {
      return is_huge(own_[0].lse) || is_huge(own_[1].lse);
    }
  }

  ATTENTILE_DEVICE tile::ElementMask<kColumns> position_mask() const {
    tile::ElementMask<kColumns> mask;
    set_band(mask, params_.schedule.tiling.band, work().sequence,
             {readable_row(thread_row(0)), readable_row(thread_row(1))}, block_.first);
    if constexpr (Config::kMayBeCustom) {
      if (block_.warp_has(Block::kCustom)) keep_custom(mask);
    }
    return mask;
  }

  ATTENTILE_DEVICE void keep_custom(tile::ElementMask<kColumns>& mask) const {
    const int32_t batch = work().sequence.batch;
    if constexpr (Config::kByKeys) {
      keep_custom_queries(mask, params_.custom_mask, {batch, shared_.queries[at_.stage()].head},
                          row_at(warp_row()).token, block_.first);
    } else {
      keep_custom_keys(mask, params_.custom_mask, batch,
                       {readable_row(thread_row(0)), readable_row(thread_row(1))}, block_.first);
    }
  }

  // Turns S into P and dP into dS, less the scale.
  ATTENTILE_DEVICE void differentiate_plain(Scores& weights, Scores& d_scores,
                                            const Offsets& offsets) {
    const float scale = params_.score.scale;
    const bool is_unusual = ptx::any_lane(block_.has(Block::kPartial) || has_huge_lse());
    tile::ElementMask<kColumns> mask;
    if (Config::kMasksEarly && is_unusual) mask = position_mask();
    tile::finish<Config::kAddsTerms ? 2 : Config::kMakesScoring ? 1 : 0>(weights);
    bool subtracts_lse = false;
    // One branch for both, since each costs the usual block as much as a dozen instructions.
    if (is_unusual) {
      if constexpr (!Config::kMasksEarly) mask = position_mask();
      mask.apply(weights, -kInfinity);
      subtracts_lse = ptx::any_lane(has_huge_lse());
      if (subtracts_lse) {
        weights.for_each([&](float& score, int row, int slot) {
          score = lesser(tile::rounded_product(score, scale) - lse(row, slot), 0.0F);
        });
      }
    }
    turns_.take();
    const float factor = subtracts_lse ? kLog2E : scale * kLog2E;
    const auto exponent = [&](float score, int row, int slot) {
      if constexpr (Config::kAddsTerms) {
        return score * factor;
      } else if constexpr (Config::kSplit) {
        return ptx::fma(score, factor, offsets[slot]);
      } else {
        return ptx::fma(score, factor, subtracts_lse ? 0 : exponent_offset(own_[row].lse));
      }
    };
    // Always taken. The branch keeps ptxas from lifting the wait for dP above the exponentials.
    if (ptx::any_lane(factor != 0)) {
      // The free -|x| keeps a row of zeros before key 0, which no LSE bounds, from overflowing.
      weights.for_each([&](float& score, int row, int slot) {
        score = ptx::exp2(-ptx::abs(exponent(score, row, slot)));
      });
      weights.pin();
    }
    turns_.pass();

    if constexpr (Config::kMakesScoring) {
      tile::finish<0>(d_scores);
      d_scores.for_each([&](float& value, int row, int slot) {
        if constexpr (!Config::kByKeys) value += minus_delta(row, slot);
        value *= weights.at(row, slot);
      });
    }
  }

  ATTENTILE_DEVICE void pass_on(const Scores& weights) {
    auto& passed = shared_.weights[weights_at_.stage()];
    const int thread = ptx::thread_index() % tile::kWarpgroupThreads;
    shared_.weights_pipeline.wait_empty(weights_at_);
    ATTENTILE_UNROLL
    for (int i = 0; i < kColumns / 2; i += 4) {
      const float* four = &weights.sums[i];
      passed[i / 4][thread] = {four[0], four[1], four[2], four[3]};
    }
    shared_.weights_pipeline.fill_without_loads(weights_at_);
    weights_at_.advance();
  }

  // Turns dP - Δ into dS.
  ATTENTILE_DEVICE void apply_received_weights(Scores& d_scores) {
    const auto& passed = shared_.weights[weights_at_.stage()];
    const int thread = ptx::thread_index() % tile::kWarpgroupThreads;
    shared_.weights_pipeline.wait_full(weights_at_);
    tile::FourSlots weights[kColumns / 8];
    ATTENTILE_UNROLL
    for (int i = 0; i < kColumns / 8; ++i) weights[i] = passed[i][thread];
    shared_.weights_pipeline.release(weights_at_);
    weights_at_.advance();
    tile::finish<0>(d_scores);
    ATTENTILE_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) d_scores.sums[i] *= weights[i / 4].at[i % 4];
  }

  // As differentiate_plain, with every option. The weights end as dropout leaves them, less its
  // scale.
  ATTENTILE_DEVICE void differentiate_general(Scores& weights, Scores& d_scores) {
    const Score& score = shared_.score;
    const Dropout& dropout = shared_.dropout;
    const ScorePlace<Config::kByKeys> place = score_place();
    tile::ElementMask<kColumns> kept;
    const bool drops = params_.dropout.seed != nullptr;
    if (drops) draw_dropout(kept, dropout, place);

    tile::finish<0>(weights);
    scale_scores(weights, score);
    if constexpr (Config::kMakesScoring) {
      d_scores.pin();
      if (drops) kept.apply(d_scores, 0);
      const float kept_scale = dropout.kept_scale;
      d_scores.for_each([&](float& value, int row, int slot) {
        value = ptx::fma(value, kept_scale, minus_delta(row, slot));
      });
      if (params_.score.softcap > 0) differentiate_softcap(d_scores, weights, score);
    }

    add_score_terms<Element>(weights, score, params_.schedule.tiling.band, place);
    if (block_.warp_has(Block::kPartial)) position_mask().apply(weights, -kInfinity);
    weights.for_each([&](float& logit, int row, int slot) {
      logit = weight_of(logit, lse(row, slot));
      if constexpr (Config::kMakesScoring) d_scores.at(row, slot) *= logit;
    });
    if (Config::kMakesValues && drops) kept.apply(weights, 0);
  }

  ATTENTILE_DEVICE ScorePlace<Config::kByKeys> score_place() const {
    ScorePlace<Config::kByKeys> place{
        work().sequence, {readable_row(thread_row(0)), readable_row(thread_row(1))}, block_};
    if constexpr (Config::kByKeys)
      place.rows[0].head = place.rows[1].head = shared_.queries[at_.stage()].head;
    return place;
  }

  ATTENTILE_DEVICE void store_gradients() {
    if constexpr (Config::kMakesScoring) store(d_scoring_, params_.d_scoring, params_.score.scale);
    if constexpr (Config::kMakesValues)
      store(d_values_, params_.d_values, params_.dropout.kept_scale);
  }

  template <int kWidth>
  ATTENTILE_DEVICE void store(tile::Accumulator<kWidth>& gradient, const RowOutput& output,
                              float scale) {
    // A dead key's row took no part in any other, but is itself meaningless.
    if (Config::kGeneral && Config::kByKeys && params_.score.key_mask.data != nullptr) {
      const uint8_t* live = params_.score.key_mask_of(transposed(work().sequence));
      const bool kept[kThreadRows] = {live[readable_row(thread_row(0)).token] != 0,
                                      live[readable_row(thread_row(1)).token] != 0};
      gradient.for_each([&](float& value, int row, int) { value = kept[row] ? value : 0; });
    }
    ATTENTILE_UNROLL
    for (int row = 0; row < kThreadRows; ++row) {
      const RowIndex at = row_at(thread_row(row));
      const bool used = Range{0, work().tokens.end}.contains(at.token);
      tile::store_row(
          static_cast<Element*>(output.tensor.data) +
              offset_of(output.tensor.strides, work().sequence.q_slab, at.token, at.head),
          used ? output.columns : 0, gradient, row, scale);
    }
  }

  const BackwardParams& params_;
  Shared& shared_;
  int warp_;
  QuerySumsMaker<typename Config::Whole> query_sums_;
  std::conditional_t<Config::kTakesTurns, tile::Turns<Config::kConsumers>, tile::NoTurns> turns_;
  tile::Cursor<2> weights_at_;
  tile::Cursor<kWorkSlots> slot_at_;
  tile::Cursor<Config::kRowStages> row_at_;
  tile::Cursor<Config::kColumnStages> at_;
  Block block_;
  tile::Operand<Element, tile::kPanelColumns> held_;
  RowStatistics own_[kThreadRows];  // where the rows are queries
  tile::Accumulator<Config::kHeadDim> d_scoring_;
  tile::Accumulator<Config::kValueDim> d_values_;
};

}  // namespace attentile::gpu::hopper
