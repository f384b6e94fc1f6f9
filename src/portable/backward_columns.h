// The portable backward kernel's configuration, and how it finds and loads a work's columns.
#pragma once

#include <cstdint>

#include "gpu/backward_params.h"
#include "gpu/custom_blocks.h"
#include "portable/persistent.h"
#include "ptx/gather.h"

namespace attentile::gpu::portable {

// Where a block of queries has its sums of dQ.
struct SumsPlace {
  int64_t first_row;  // in BackwardRows
  int32_t skipped;    // queries before query 0
};

// `Row::kShape` is a BackwardShape.
template <class Row>
struct BackwardConfig : TileConfig<Row> {
  using Base = TileConfig<Row>;
  static constexpr bool kByKeys = Row::kShape.makes != Makes::kQueries;
  static constexpr bool kFused = Row::kShape.makes == Makes::kAll;
  static constexpr int kStages = Row::kShape.column_stages;
  static constexpr int kTiles = kFused ? 2 : 1;  // of 16 rows, for each warp
  // Where a warp has no room for dK and dV, several share its rows. Each weighs a share of the
  // columns, and then sums a share of the channels.
  static constexpr int kShares = kByKeys ? ceil_div(kTiles * Base::kHeadDim, 128) : 1;
  // Otherwise it takes the columns in as many passes as its scores need room.
  static constexpr int kPasses = kShares == 1 ? kTiles : 1;
  static constexpr int kWarps = Base::kRows / kWarpRows / kTiles * kShares;
  // Adding to dQ a step late spares a barrier of the whole block, which four sharers need anyway.
  static constexpr bool kDefers = kFused && kShares <= 2;
  static constexpr int kThreads = kWarps * kWarpThreads;

  template <int kTileRows, int kTileColumns>
  using Tile = tile::SharedTile<typename Base::Element, kTileRows, kTileColumns>;
  using Square = Tile<Base::kRows, round_up(Base::kColumns, tile::kPanelColumns)>;

  struct Shared {
    Tile<Base::kRows, Base::kHeadDim> row_scoring;
    Tile<Base::kRows, Base::kValueDim> row_mixing;
    Tile<Base::kColumns, Base::kHeadDim> column_scoring[kStages];
    Tile<Base::kColumns, Base::kValueDim> column_mixing[kStages];
    [[no_unique_address]] Optional<kFused || (kShares > 1), Square[kDefers ? 2 : 1]> d_scores;
    [[no_unique_address]] Optional<(kShares > 2), Square> weights;
    // Of columns that are queries, in slot_order().
    alignas(16) float lses[kStages][Base::kColumns];
    alignas(16) float deltas[kStages][Base::kColumns];
    SumsPlace sums_places[kStages];
    Work work;
  };

  static constexpr Footprint footprint() { return {sizeof(Shared), 256 / kThreads}; }
};

struct ColumnStep {
  Block block;
  int32_t head;  // of the columns; negative once the work has ended

  ATTENTILE_DEVICE bool exists() const { return ptx::any_lane(head >= 0); }
};

// Every warp walks alike. The order is that of Hopper's kernel, and for the same reasons.
template <class Config>
class ColumnWalk {
 public:
  ATTENTILE_DEVICE ColumnWalk(const BackwardParams& params, const Work& work)
      : params_(params),
        work_(work),
        blocks_left_(work.blocks.count - 1),
        heads_left_(is_custom() ? 0 : heads() - 1),
        seen_(work.blocks.first_key) {}

  ATTENTILE_DEVICE ColumnStep next() {
    while (ptx::any_lane(blocks_left_ >= 0 && heads_left_ >= 0)) {
      ColumnStep step = take();
      const Range columns{step.block.first, step.block.first + kColumns};
      if constexpr (Config::kGeneral) step.block.flags |= inspect(columns, step.head);
      if (!work_.common_keys.covers(columns)) step.block.flags |= Block::kPartial;
      if (columns.end > 0 && !step.block.has(Block::kHidden)) return step;
    }
    return {{}, -1};
  }

 private:
  static constexpr int kColumns = Config::kColumns;

  ATTENTILE_DEVICE bool is_custom() const {
    return follows_custom_mask<Config>(params_.mask_tiles);
  }
  ATTENTILE_DEVICE int32_t heads() const { return Config::kByKeys ? params_.group : 1; }

  ATTENTILE_DEVICE ColumnStep take() {
    if (is_custom()) {
      --blocks_left_;
      const Block block = seen_.next_inside(params_.mask_tiles, work_);
      return {block, work_.k_head * heads() + seen_.member()};
    }
    const int32_t last = work_.blocks.count - 1;
    const int32_t index = work_.backwards ? blocks_left_ : last - blocks_left_;
    const ColumnStep step{{work_.blocks.first_key + index * kColumns, 0},
                          work_.k_head * heads() + heads_left_};
    if (params_.schedule.tiling.paired) {
      if (heads_left_-- == 0) heads_left_ = blocks_left_-- > 0 ? heads() - 1 : -1;
    } else if (blocks_left_-- == 0) {
      blocks_left_ = last;
      --heads_left_;
    }
    return step;
  }

  ATTENTILE_DEVICE uint32_t inspect(Range columns, int32_t head) const {
    if constexpr (Config::kByKeys) {
      return ScoreRegion<Config::kRows>{
          transposed(work_.sequence), {head, head + 1}, columns, work_.tokens}
          .inspect(params_.score, params_.mask_summary);
    } else {
      const Range heads{work_.head, work_.head + params_.schedule.tiling.rows.heads.value()};
      return ScoreRegion<kColumns>{work_.sequence, heads, work_.tokens, columns}.inspect(
          params_.score, params_.mask_summary);
    }
  }

  const BackwardParams& params_;
  const Work& work_;
  int32_t blocks_left_;
  int32_t heads_left_;
  SeenBlocks<kColumns, Config::kByKeys> seen_;
};

// The whole block calls each function.
template <class Config>
class ColumnLoader {
 public:
  using Shared = typename Config::Shared;

  ATTENTILE_DEVICE ColumnLoader(const BackwardParams& params, Shared& shared)
      : params_(params), shared_(shared) {}

  ATTENTILE_DEVICE void start(const ColumnStep& step, int stage) {
    const SideInputs& side = Config::kByKeys ? params_.query_inputs : params_.key_inputs;
    copy(shared_.column_scoring[stage], side.scoring, step);
    copy(shared_.column_mixing[stage], side.mixing, step);
    if constexpr (Config::kByKeys) {
      const int32_t query = step.block.first + ptx::thread_index();
      const BackwardRows& rows = params_.queries;
      const int64_t row = offset_of(rows.strides, shared_.work.sequence.k_slab, query, step.head);
      const uintptr_t address =
          reinterpret_cast<uintptr_t>(rows.statistics) + row * sizeof(RowStatistics);
      const bool exists = ptx::thread_index() < Config::kColumns && query >= 0;
      own_ = {ptx::load_or(kInfinity, exists, address),
              ptx::load_or(0.0F, exists, address + sizeof(float))};
    }
  }

  ATTENTILE_DEVICE void wait(int stage) const {
    if (Config::kByKeys && ptx::thread_index() < Config::kColumns) {
      shared_.lses[stage][tile::slot_order(ptx::thread_index())] = own_.lse;
      shared_.deltas[stage][tile::slot_order(ptx::thread_index())] = own_.delta;
    }
    ptx::wait_for_copies();
    ptx::sync_block();
  }

 private:
  // A dead key's weight is 0, but its K and V may be NaN.
  template <class Tile>
  ATTENTILE_DEVICE void copy(Tile& target, const RowInput& source, const ColumnStep& step) const {
    const Sequence& sequence = shared_.work.sequence;
    if (Config::kGeneral && !Config::kByKeys && step.block.warp_has(Block::kHasDeadKeys)) {
      constexpr int kShare = greater(Config::kColumns / Config::kWarps, 8);
      const int first_row = tile::warp_index() * kShare;
      if (first_row >= Config::kColumns) return;
      const int32_t key = step.block.first + first_row + ptx::lane_index() % kShare;
      const bool is_live = key >= 0 && params_.score.key_mask_of(sequence)[key] != 0;
      return tile::gather_rows<kShare>(
          target, first_row, is_live ? source.row(sequence.k_slab, key, step.head) : nullptr,
          2 * source.columns);
    }
    copy_tokens<Config::kThreads>(target, source, sequence.k_slab, step.block.first, step.head);
  }

  const BackwardParams& params_;
  Shared& shared_;
  RowStatistics own_{};  // on their way, for the thread's column
};

}  // namespace attentile::gpu::portable
