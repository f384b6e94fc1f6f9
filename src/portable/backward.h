// The portable backward kernel. Its rows are queries, for dQ, or keys, for dK and dV, and a warp
// owns 16 or 32 of them. A step makes S and dP, or their transposes, and multiplies dS and P with
// the columns.
//
// A fused kernel also passes dSᵀ through shared memory, and its warps share out dS·K, which they
// add to FP32 sums of dQ.
//
// Barriers. One says that a step's columns have landed, and that the last step's dS has been passed
// on. Warps that share rows need more: a pair has a named one, and four use the block's.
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

// Each warp adds dS·K to the sums of 16 or 32 queries, in a slice of their channels.
template <class Config, class Keys>
ATTENTILE_DEVICE void add_query_terms(const BackwardRows& rows, const SumsPlace& place,
                                      typename Config::Square& d_scores, Keys& keys) {
  constexpr int kTiles = Config::kColumns * Config::kHeadDim >= 32 * 32 * Config::kWarps ? 2 : 1;
  constexpr int kQuerySets = Config::kColumns / kWarpRows / kTiles;
  constexpr int kSlice = Config::kHeadDim / (Config::kWarps / kQuerySets);
  static_assert(kSlice <= BackwardRows::kPlaneColumns);
  const int warp = ptx::thread_index() / kWarpThreads;
  const int first_tile = warp % kQuerySets * kTiles;
  const int channel = warp / kQuerySets * kSlice;
  tile::Operand<typename Config::Element, Config::kRows> factors[kTiles];
  tile::Accumulator<kSlice> terms[kTiles]{};
  ATTENTILE_UNROLL
  for (int i = 0; i < factors[0].kSteps * kTiles; ++i) {
    load_left_transposed(factors[i % kTiles].words[i / kTiles], d_scores, i / kTiles * 16,
                         first_tile + i % kTiles);
  }
  add_a_b_from(terms, factors, keys, 0, channel);

  const int first_query = first_tile * kWarpRows + row_in_warp(0);
  const int64_t first_row = place.first_row + first_query;
  float* const sums = rows.sums_of(first_row, channel / BackwardRows::kPlaneColumns) +
                      channel % BackwardRows::kPlaneColumns + 4 * tile::lane_in_quad();
  ATTENTILE_UNROLL
  for (int i = 0; i < kTiles * kThreadRows; ++i) {
    if (first_query + 8 * i < place.skipped) continue;
    ATTENTILE_UNROLL
    for (int slot = 0; slot < kSlice / 4; slot += 4) {
      const auto term = [&](int next) { return terms[i / 2].at(i % 2, slot + next); };
      ptx::add_four(sums + 8 * i * BackwardRows::kPlaneColumns + 4 * slot, term(0), term(1),
                    term(2), term(3));
    }
  }
}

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
    bool owes_d_q = false;
    for (; ahead.exists(); stage_ ^= Config::kStages - 1) {
      step_ = ahead;
      loader.wait(stage_);
      if (owes_d_q && starts_with_d_q()) add_to_d_q(stage_ ^ 1);
      ahead = walk.next();
      if (Config::kStages == 2 && ahead.exists()) loader.start(ahead, stage_ ^ 1);
      add_step();
      if (owes_d_q && !starts_with_d_q()) add_to_d_q(stage_ ^ 1);
      owes_d_q = Config::kDefers;
      if constexpr (Config::kStages == 1) {
        ptx::sync_block();
        if (ahead.exists()) loader.start(ahead, 0);
      }
    }
    if (owes_d_q) {
      ptx::sync_block();
      add_to_d_q(stage_ ^ 1);
    }
    ATTENTILE_UNROLL
    for (int t = 0; t < kTiles; ++t) {
      store(d_scoring_[t], t, params_.d_scoring, params_.score.scale);
      if constexpr (kByKeys) store(d_values_[t], t, params_.d_values, params_.dropout.kept_scale);
    }
  }

 private:
  using Element = typename Config::Element;
  static constexpr bool kByKeys = Config::kByKeys;
  static constexpr int kShares = Config::kShares;
  static constexpr int kTiles = Config::kTiles;
  static constexpr int kColumns = Config::kColumns;
  static constexpr int kOwnColumns = kColumns / kShares / Config::kPasses;
  using Square = typename Config::Square;
  using Scores = tile::Accumulator<kOwnColumns>;
  using Factors = tile::Operand<Element, kOwnColumns>;

  ATTENTILE_DEVICE static int warp() { return ptx::thread_index() / kWarpThreads; }
  // A scheduler's two warps go in different orders, so that one multiplies while the other cannot.
  ATTENTILE_DEVICE static bool starts_with_d_q() { return tile::warp_index() >= 4; }
  ATTENTILE_DEVICE static int share() { return warp() % kShares; }
  ATTENTILE_DEVICE static int first_row(int t) {
    return (warp() / kShares * kTiles + t) * kWarpRows;
  }
  ATTENTILE_DEVICE int own_columns() const { return (kShares > 1 ? share() : pass_) * kOwnColumns; }
  ATTENTILE_DEVICE int32_t first_column() const { return step_.block.first + own_columns(); }

  ATTENTILE_DEVICE WorkRow row_at(int index) const {
    return {work_, params_.schedule.tiling.rows, index};
  }
  ATTENTILE_DEVICE RowIndex row(int t, int index) const {
    return row_at(first_row(t) + row_in_warp(index)).readable();
  }

  ATTENTILE_DEVICE void start_rows() {
    const SideInputs& side = kByKeys ? params_.key_inputs : params_.query_inputs;
    const WorkRow own = row_at(first_row(0) + ptx::lane_index() % (kTiles * kWarpRows));
    const int32_t head = kByKeys ? params_.parts.quotient(work_.head) : own.readable().head;
    const auto copy = [&](auto& target, const RowInput& source) {
      tile::gather_rows<kTiles * kWarpRows>(
          target, first_row(0),
          own.is_used() ? source.row(work_.sequence.q_slab, own.token(), head) : nullptr,
          2 * source.columns);
    };
    if (share() == 0) copy(shared_.row_scoring, side.scoring);
    if (share() == kShares - 1) copy(shared_.row_mixing, side.mixing);
    if constexpr (!kByKeys) {
      static_assert(kTiles == 1);
      const BackwardRows& rows = params_.queries;
      ATTENTILE_UNROLL
      for (int index = 0; index < kThreadRows; ++index) {
        own_[index] = rows.statistics[offset_of(rows.strides, work_.sequence.q_slab,
                                                row(0, index).token, row(0, index).head)];
      }
    }
  }

  ATTENTILE_DEVICE float lse(int index, int slot) const {
    if constexpr (!kByKeys) return own_[index].lse;
    return tile::column_value(shared_.lses[stage_] + own_columns(), slot);
  }

  ATTENTILE_DEVICE float delta(int index, int slot) const {
    if constexpr (!kByKeys) return own_[index].delta;
    return tile::column_value(shared_.deltas[stage_] + own_columns(), slot);
  }

  ATTENTILE_DEVICE void add_step() {
    if (Config::kFused && ptx::thread_index() == 0) {
      const int32_t first = step_.block.first;
      shared_.sums_places[stage_] = {
          offset_of(params_.queries.strides, work_.sequence.k_slab, first, step_.head), -first};
    }
    ATTENTILE_NO_UNROLL
    for (pass_ = 0; pass_ < Config::kPasses; ++pass_) add_pass();
  }

  ATTENTILE_DEVICE void add_pass() {
    auto& scoring = shared_.column_scoring[stage_];
    auto& mixing = shared_.column_mixing[stage_];
    Scores weights[kTiles]{};
    Scores d_scores[kTiles]{};
    add_a_bt(weights, shared_.row_scoring, first_row(0), scoring, own_columns());
    if constexpr (!Config::kGeneral) {
      hide_by_position(weights);
      ATTENTILE_UNROLL
      for (Scores& own : d_scores) {
        own.for_each([&](float& value, int index, int slot) { value = -delta(index, slot); });
      }
    }
    add_a_bt(d_scores, shared_.row_mixing, first_row(0), mixing, own_columns());

    Factors rounded_weights[kTiles];
    Factors rounded_d_scores[kTiles];
    ATTENTILE_UNROLL
    for (int t = 0; t < kTiles; ++t) {
      if constexpr (Config::kGeneral) {
        differentiate_general(weights[t], d_scores[t]);
      } else {
        differentiate_plain(weights[t], d_scores[t]);
      }
      if constexpr (kByKeys) rounded_weights[t].round_from(weights[t]);
      rounded_d_scores[t].round_from(d_scores[t]);
    }

    if constexpr (kShares == 1) {
      if constexpr (Config::kFused) pass(rounded_d_scores, passed_d_scores(stage_), own_columns());
      if constexpr (kByKeys) add_a_b(d_values_, rounded_weights, mixing, own_columns());
      add_a_b(d_scoring_, rounded_d_scores, scoring, own_columns());
    } else if constexpr (kShares == 2) {
      add_in_pair(rounded_weights, rounded_d_scores);
    } else {
      pass(rounded_d_scores, passed_d_scores(stage_), own_columns());
      pass(rounded_weights, shared_.weights, own_columns());
      ptx::sync_block();
      if (starts_with_d_q()) add_to_d_q(stage_);
      add_passed(d_values_, shared_.weights, mixing);
      add_passed(d_scoring_, passed_d_scores(stage_), scoring);
      if (!starts_with_d_q()) add_to_d_q(stage_);
    }
  }

  // P needs no square of its own: it waits where the partner's dS will go.
  ATTENTILE_DEVICE void add_in_pair(Factors (&weights)[kTiles], Factors (&d_scores)[kTiles]) {
    auto& square = passed_d_scores(stage_);
    const int own = own_columns();
    const int other = kOwnColumns - own;
    const auto sync_pair = [] { ptx::named_barrier_sync(1 + warp() / 2, 2 * kWarpThreads); };
    const auto add = [](auto& sums, Factors(&factors)[kTiles], auto& columns, int first) {
      add_a_b_from(sums, factors, columns, first, share() * 4 * sums[0].kSlots);
    };
    pass(weights, square, other);
    add(d_values_, weights, shared_.column_mixing[stage_], own);
    sync_pair();
    take(weights, square, own);
    ptx::sync_warp();
    pass(d_scores, square, own);
    add(d_values_, weights, shared_.column_mixing[stage_], other);
    add(d_scoring_, d_scores, shared_.column_scoring[stage_], own);
    sync_pair();
    take(d_scores, square, other);
    add(d_scoring_, d_scores, shared_.column_scoring[stage_], other);
  }

  ATTENTILE_DEVICE static void pass(const Factors (&factors)[kTiles], Square& square, int column) {
    ATTENTILE_UNROLL
    for (int t = 0; t < kTiles; ++t) store_operand(factors[t], square, first_row(t), column / 16);
  }

  template <class Operand>
  ATTENTILE_DEVICE static void take(Operand (&factors)[kTiles], Square& square, int column) {
    ATTENTILE_UNROLL
    for (int t = 0; t < kTiles; ++t) load_operand(factors[t], square, first_row(t), column / 16);
  }

  ATTENTILE_DEVICE auto& passed_d_scores(int stage) const {
    return shared_.d_scores[Config::kDefers ? stage : 0];
  }

  template <int kChannels, class Tile>
  ATTENTILE_DEVICE void add_passed(tile::Accumulator<kChannels> (&sums)[kTiles], Square& passed,
                                   Tile& columns) {
    tile::Operand<Element, kColumns> factors[kTiles];
    take(factors, passed, 0);
    add_a_b_from(sums, factors, columns, 0, share() * kChannels);
  }

  ATTENTILE_DEVICE void add_to_d_q(int stage) const {
    if constexpr (Config::kFused) {
      add_query_terms<Config>(params_.queries, shared_.sums_places[stage], passed_d_scores(stage),
                              shared_.row_scoring);
    }
  }

  ATTENTILE_DEVICE void hide_by_position(Scores (&scores)[kTiles]) const {
    if (!step_.block.warp_has(Block::kPartial)) return;
    ATTENTILE_UNROLL
    for (int t = 0; t < kTiles; ++t) position_mask(t).apply(scores[t], -kInfinity);
  }

  ATTENTILE_DEVICE tile::ElementMask<kOwnColumns> position_mask(int t) const {
    const RowIndex rows[] = {row(t, 0), row(t, 1)};
    tile::ElementMask<kOwnColumns> mask;
    set_band(mask, params_.schedule.tiling.band, work_.sequence, rows, first_column());
    if (!Config::kMayBeCustom || !step_.block.warp_has(Block::kCustom)) return mask;
    const int32_t batch = work_.sequence.batch;
    if constexpr (kByKeys) {
      keep_custom_queries<kOwnColumns, kColumns>(mask, params_.custom_mask, {batch, step_.head},
                                                 row_at(first_row(t)).token(), first_column(),
                                                 own_columns());
    } else {
      keep_custom_keys(mask, params_.custom_mask, batch, rows, first_column());
    }
    return mask;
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
        work_.sequence, {row(0, 0), row(0, 1)}, {first_column(), step_.block.flags}};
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
    hide_by_position(alone(weights));
    weights.for_each([&](float& logit, int index, int slot) {
      logit = weight_of(logit, lse(index, slot));
      d_scores.at(index, slot) *= logit;
    });
    if (kByKeys && drops) kept.apply(weights, 0);
  }

  template <int kChannels>
  ATTENTILE_DEVICE void store(tile::Accumulator<kChannels>& gradient, int t,
                              const RowOutput& output, float scale) const {
    // A dead key's row took no part in any other, but is itself meaningless.
    if (Config::kGeneral && kByKeys && params_.score.key_mask.data != nullptr) {
      const uint8_t* live = params_.score.key_mask_of(transposed(work_.sequence));
      const bool kept[] = {live[row(t, 0).token] != 0, live[row(t, 1).token] != 0};
      gradient.for_each([&](float& value, int index, int) { value = kept[index] ? value : 0; });
    }
    const int columns = greater(output.columns - share() * kChannels, 0);
    ATTENTILE_UNROLL
    for (int index = 0; index < kThreadRows; ++index) {
      const WorkRow own = row_at(first_row(t) + row_in_warp(index));
      tile::store_row(own.in<Element>(output.tensor) + (columns > 0 ? share() * kChannels : 0),
                      own.is_used() ? columns : 0, gradient, index, scale);
    }
  }

  const BackwardParams& params_;
  Shared& shared_;
  const Work& work_;
  ColumnStep step_{};
  int stage_ = 0;
  int pass_ = 0;
  RowStatistics own_[kThreadRows]{};  // where the rows are queries
  tile::Accumulator<Config::kHeadDim / kShares> d_scoring_[kTiles]{};
  tile::Accumulator<Config::kValueDim / kShares> d_values_[kTiles]{};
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
