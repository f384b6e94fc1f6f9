// The portable backward kernel. Its rows are queries, for dQ, or keys, for dK and dV, and a warp
// owns 16 of them. A step makes S and dP, or their transposes, and multiplies dS and P with the
// columns.
//
// A fused kernel also passes dSᵀ through shared memory, and its warps share out dS·K, which they
// add to FP32 sums of dQ.
//
// Barriers. One says that a step's columns have landed, and one that dS has been passed on.
//
// Bound. Shared memory's bandwidth.
#pragma once

#include <cfloat>
#include <cstdint>

#include "gpu/general_scores.h"
#include "gpu/weights.h"
#include "portable/backward_columns.h"
#include "portable/products.h"
#include "ptx/add_pair.h"
#include "ptx/driver.h"
#include "tile/store.h"

namespace attentile::gpu::portable {

template <class Config>
class BackwardWork {
 public:
  using Shared = typename Config::Shared;

  ATTENTILE_DEVICE BackwardWork(const BackwardParams& params, Shared& shared)
      : params_(params), shared_(shared), work_(shared.work) {}

  ATTENTILE_DEVICE void run() {
    ColumnWalk<Config> walk(params_, work_);
    ColumnLoader<Config> loader(params_, shared_);
    ColumnStep ahead = walk.next();
    if (ahead.exists()) {
      start_rows();
      loader.start(ahead, 0);
    }
    for (; ahead.exists(); stage_ ^= Config::kStages - 1) {
      step_ = ahead;
      loader.wait(stage_);
      ahead = walk.next();
      if (Config::kStages == 2 && ahead.exists()) loader.start(ahead, stage_ ^ 1);
      add_step();
      if constexpr (Config::kStages == 1) {
        ptx::sync_block();
        if (ahead.exists()) loader.start(ahead, 0);
      }
    }
    store(d_scoring_, params_.d_scoring, params_.score.scale);
    if constexpr (kByKeys) store(d_values_, params_.d_values, params_.dropout.kept_scale);
  }

 private:
  using Element = typename Config::Element;
  static constexpr bool kByKeys = Config::kByKeys;
  static constexpr int kHalves = Config::kHalves;
  static constexpr int kColumns = Config::kColumns;
  static constexpr int kOwnColumns = kColumns / kHalves;
  static constexpr int kScoringChannels = Config::kHeadDim / kHalves;
  static constexpr int kValueChannels = Config::kValueDim / kHalves;
  using Scores = tile::Accumulator<kOwnColumns>;

  ATTENTILE_DEVICE static int warp() { return ptx::thread_index() / kWarpThreads; }
  ATTENTILE_DEVICE static int half() { return warp() % kHalves; }
  ATTENTILE_DEVICE static int first_row() { return warp() / kHalves * kWarpRows; }
  ATTENTILE_DEVICE int32_t first_column() const { return step_.block.first + half() * kOwnColumns; }

  ATTENTILE_DEVICE WorkRow row_at(int index) const {
    return {work_, params_.schedule.tiling.rows, first_row() + index};
  }
  ATTENTILE_DEVICE RowIndex row(int index) const { return row_at(row_in_warp(index)).readable(); }

  ATTENTILE_DEVICE void start_rows() {
    const SideInputs& side = kByKeys ? params_.key_inputs : params_.query_inputs;
    const WorkRow own = row_at(ptx::lane_index() % kWarpRows);
    const int32_t head = kByKeys ? params_.parts.quotient(work_.head) : own.readable().head;
    const auto copy = [&](auto& target, const RowInput& source) {
      tile::gather_rows<kWarpRows>(
          target, first_row(),
          own.is_used() ? source.row(work_.sequence.q_slab, own.token(), head) : nullptr,
          2 * source.columns);
    };
    if (half() == 0) copy(shared_.row_scoring, side.scoring);
    if (half() == kHalves - 1) copy(shared_.row_mixing, side.mixing);
    if constexpr (!kByKeys) {
      const BackwardRows& rows = params_.queries;
      ATTENTILE_UNROLL
      for (int index = 0; index < kThreadRows; ++index) {
        own_[index] = rows.statistics[offset_of(rows.strides, work_.sequence.q_slab,
                                                row(index).token, row(index).head)];
      }
    }
  }

  ATTENTILE_DEVICE float lse(int index, int slot) const {
    if constexpr (!kByKeys) return own_[index].lse;
    return tile::column_value(shared_.lses[stage_] + half() * kOwnColumns, slot);
  }

  ATTENTILE_DEVICE float delta(int index, int slot) const {
    if constexpr (!kByKeys) return own_[index].delta;
    return tile::column_value(shared_.deltas[stage_] + half() * kOwnColumns, slot);
  }

  ATTENTILE_DEVICE void add_step() {
    auto& scoring = shared_.column_scoring[stage_];
    auto& mixing = shared_.column_mixing[stage_];
    Scores weights{};
    Scores d_scores{};
    if constexpr (!Config::kGeneral) {
      d_scores.for_each([&](float& value, int index, int slot) { value = -delta(index, slot); });
    }
    add_a_bt(alone(weights), shared_.row_scoring, first_row(), scoring, half() * kOwnColumns);
    if constexpr (!Config::kGeneral) hide_by_position(weights);
    add_a_bt(alone(d_scores), shared_.row_mixing, first_row(), mixing, half() * kOwnColumns);
    if constexpr (Config::kGeneral) {
      differentiate_general(weights, d_scores);
    } else {
      differentiate_plain(weights, d_scores);
    }

    tile::Operand<Element, kOwnColumns> rounded_weights;
    tile::Operand<Element, kOwnColumns> rounded_d_scores;
    if constexpr (kByKeys) rounded_weights.round_from(weights);
    rounded_d_scores.round_from(d_scores);
    if constexpr (Config::kFused || kHalves == 2) {
      store_operand(rounded_d_scores, shared_.d_scores, first_row(), half() * kOwnColumns / 16);
    }
    if constexpr (kHalves == 2) {
      store_operand(rounded_weights, shared_.weights, first_row(), half() * kOwnColumns / 16);
      ptx::sync_block();
      add_passed(d_values_, shared_.weights, mixing);
      add_passed(d_scoring_, shared_.d_scores, scoring);
    } else {
      if constexpr (kByKeys) add_a_b(alone(d_values_), alone(rounded_weights), mixing);
      add_a_b(alone(d_scoring_), alone(rounded_d_scores), scoring);
      if constexpr (Config::kFused) ptx::sync_block();
    }
    if constexpr (Config::kFused) add_to_d_q();
  }

  template <int kChannels, class Square, class Tile>
  ATTENTILE_DEVICE void add_passed(tile::Accumulator<kChannels>& sums, Square& passed,
                                   Tile& columns) {
    tile::Operand<Element, kColumns> factors;
    load_operand(factors, passed, first_row());
    add_a_b(alone(sums), alone(factors), columns.template columns<kChannels>(half() * kChannels));
  }

  // A warp takes 16 queries, and a slice of their channels.
  ATTENTILE_DEVICE void add_to_d_q() const {
    constexpr int kQueryTiles = kColumns / kWarpRows;
    constexpr int kSlice = Config::kHeadDim / (Config::kWarps / kQueryTiles);
    constexpr int kPiece = lesser(kSlice, BackwardRows::kPlaneColumns);
    const int query_tile = warp() % kQueryTiles;
    tile::Operand<Element, Config::kRows> d_scores;
    ATTENTILE_UNROLL
    for (int step = 0; step < d_scores.kSteps; ++step) {
      load_left_transposed(d_scores.words[step], shared_.d_scores, 16 * step, query_tile);
    }
    const BackwardRows& rows = params_.queries;
    ATTENTILE_NO_UNROLL
    for (int piece = 0; piece < kSlice; piece += kPiece) {
      const int channel = warp() / kQueryTiles * kSlice + piece;
      const int first_step = kPiece == tile::kPanelColumns ? 0 : channel % tile::kPanelColumns / 16;
      tile::Accumulator<kPiece> terms{};
      add_a_b(alone(terms), alone(d_scores),
              shared_.row_scoring.template columns<tile::kPanelColumns>(channel), 0, first_step);
      ATTENTILE_UNROLL
      for (int index = 0; index < kThreadRows; ++index) {
        const int32_t query = step_.block.first + query_tile * kWarpRows + row_in_warp(index);
        if (query < 0) continue;
        const int64_t row = offset_of(rows.strides, work_.sequence.k_slab, query, step_.head);
        float* const sums =
            rows.sums_of(row, channel / tile::kPanelColumns) + 4 * tile::lane_in_quad();
        ATTENTILE_UNROLL
        for (int slot = 0; slot < terms.kSlots; slot += 4) {
          ptx::add_four(sums + BackwardRows::place_of_sixteen(row, first_step + slot / 4),
                        terms.at(index, slot), terms.at(index, slot + 1), terms.at(index, slot + 2),
                        terms.at(index, slot + 3));
        }
      }
    }
  }

  ATTENTILE_DEVICE void hide_by_position(Scores& scores) const {
    if (!step_.block.warp_has(Block::kPartial)) return;
    tile::ElementMask<kOwnColumns> mask;
    set_band(mask, params_.schedule.tiling.band, work_.sequence, {row(0), row(1)}, first_column());
    if (Config::kMayBeCustom && step_.block.warp_has(Block::kCustom)) {
      const int32_t batch = work_.sequence.batch;
      if constexpr (kByKeys) {
        keep_custom_queries<kOwnColumns, kColumns>(mask, params_.custom_mask, {batch, step_.head},
                                                   row_at(0).token(), first_column(),
                                                   half() * kOwnColumns);
      } else {
        keep_custom_keys(mask, params_.custom_mask, batch, {row(0), row(1)}, first_column());
      }
    }
    mask.apply(scores, -kInfinity);
  }

  // Turns S into P, and dP - Δ into dS, less the scale.
  ATTENTILE_DEVICE void differentiate_plain(Scores& weights, Scores& d_scores) const {
    weights.for_each([&](float& score, int index, int slot) {
      const float excess = tile::rounded_product(score, params_.score.scale) - lse(index, slot);
      // The free -|x| keeps a row of zeros before key 0, which no LSE bounds, from overflowing.
      score = ptx::exp2(ptx::abs(excess) * -kLog2E);
      d_scores.at(index, slot) *= score;
    });
  }

  // The same from dP, with every option. The weights end as dropout leaves them, less its scale.
  ATTENTILE_DEVICE void differentiate_general(Scores& weights, Scores& d_scores) const {
    ScorePlace<kByKeys> place{
        work_.sequence, {row(0), row(1)}, {first_column(), step_.block.flags}};
    if constexpr (kByKeys) place.rows[0].head = place.rows[1].head = step_.head;
    const Score& score = params_.score;
    tile::ElementMask<kOwnColumns> kept;
    const bool drops = params_.dropout.seed != nullptr;
    if (drops) {
      draw_dropout(kept, params_.dropout, place);
      kept.apply(d_scores, 0);
    }
    scale_scores(weights, score);
    d_scores.for_each([&](float& value, int index, int slot) {
      value = ptx::fma(value, params_.dropout.kept_scale, -delta(index, slot));
    });
    if (score.softcap > 0) differentiate_softcap(d_scores, weights, score);
    add_score_terms<Element>(weights, score, params_.schedule.tiling.band, place);
    hide_by_position(weights);
    weights.for_each([&](float& logit, int index, int slot) {
      logit = weight_of(logit, lse(index, slot));
      d_scores.at(index, slot) *= logit;
    });
    if (kByKeys && drops) kept.apply(weights, 0);
  }

  template <int kChannels>
  ATTENTILE_DEVICE void store(tile::Accumulator<kChannels>& gradient, const RowOutput& output,
                              float scale) const {
    // A dead key's row took no part in any other, but is itself meaningless.
    if (Config::kGeneral && kByKeys && params_.score.key_mask.data != nullptr) {
      const uint8_t* live = params_.score.key_mask_of(transposed(work_.sequence));
      const bool kept[] = {live[row(0).token] != 0, live[row(1).token] != 0};
      gradient.for_each([&](float& value, int index, int) { value = kept[index] ? value : 0; });
    }
    const int columns = greater(output.columns - half() * kChannels, 0);
    ATTENTILE_UNROLL
    for (int index = 0; index < kThreadRows; ++index) {
      const WorkRow own = row_at(row_in_warp(index));
      tile::store_row(own.in<Element>(output.tensor) + (columns > 0 ? half() * kChannels : 0),
                      own.is_used() ? columns : 0, gradient, index, scale);
    }
  }

  const BackwardParams& params_;
  Shared& shared_;
  const Work& work_;
  ColumnStep step_{};
  int stage_ = 0;
  RowStatistics own_[kThreadRows]{};  // where the rows are queries
  tile::Accumulator<kScoringChannels> d_scoring_{};
  tile::Accumulator<kValueChannels> d_values_{};
};

template <class Config>
ATTENTILE_KERNEL(Config::kThreads)
void attention_backward(const ATTENTILE_GRID_CONSTANT BackwardParams params) {
  auto& shared = ptx::shared_storage<typename Config::Shared>();
  for_each_work<Config::kByKeys>(params.schedule, params.mask_tiles, Config::kColumns, shared.work,
                                 [&] { BackwardWork<Config>(params, shared).run(); });
}

template <class Config>
Status launch_backward(ptx::Launch launch, const BackwardParams& params) {
  launch.threads = Config::kThreads;
  launch.shared_bytes = sizeof(typename Config::Shared);
  return ptx::launch<attention_backward<Config>>(launch, params);
}

}  // namespace attentile::gpu::portable
