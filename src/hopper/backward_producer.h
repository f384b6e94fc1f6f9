// The producer warpgroup's three warps: one schedules, one loads the rows, and one the columns.
#pragma once

#include <cstdint>

#include "core/schedule.h"
#include "gpu/backward_params.h"
#include "gpu/block.h"
#include "gpu/custom_blocks.h"
#include "gpu/work_queue.h"
#include "hopper/backward_shared.h"
#include "hopper/row_statistics.h"
#include "ptx/async_copy.h"
#include "ptx/mbarrier.h"
#include "ptx/thread.h"
#include "ptx/tma.h"
#include "tile/pipeline.h"

namespace attentile::gpu::hopper {

template <class Config>
class BackwardProducer {
 public:
  using Shared = BackwardShared<Config>;

  ATTENTILE_DEVICE BackwardProducer(const BackwardParams& params, Shared& shared)
      : params_(params), shared_(shared) {}

  ATTENTILE_DEVICE void schedule() {
    WorkQueue<Config::kByKeys> queue(params_.schedule);
    post_works(queue, kColumns, shared_.work_pipeline, [&](uint32_t slot, const Work& work) {
      shared_.works[slot] =
          is_custom() ? params_.mask_tiles.assign(work, params_.schedule.tiling, kColumns) : work;
    });
  }

  ATTENTILE_DEVICE void load_rows() {
    tile::Cursor<Config::kRowStages> at;
    [[maybe_unused]] tile::Cursor<1> mixing_at;
    for (;; inbox_.advance(), at.advance()) {
      const Work& work = shared_.works[inbox_.wait(shared_.work_pipeline)];
      const bool exists = ptx::any_lane(work.exists());
      inbox_.release(shared_.work_pipeline);
      const int head = Config::kByKeys ? params_.parts.quotient(work.head) : work.head;
      const int token = work.tokens.begin;
      const int slab = work.sequence.q_slab;
      // A single stage is refilled at the last moment, so its load had better hit L2.
      if (Config::kRowStages == 1 && exists && ptx::elect_one()) {
        shared_.row_scoring[0].prefetch(params_.rows.scoring, head, token, slab);
        if constexpr (Config::kMakesScoring) {
          shared_.row_mixing()->prefetch(params_.rows.mixing, head, token, slab);
        }
      }
      if (Config::kFindsStatistics && exists) prefetch_lses(work);
      shared_.row_pipeline.wait_empty(at);
      if (!exists) return shared_.row_pipeline.fill_without_loads(at, Shared::kRowLoads);
      if constexpr (Config::kFreesMixing) {
        shared_.mixing_pipeline.wait_empty(mixing_at);
        mixing_at.advance();
      }
      if (ptx::elect_one()) {
        const RowTiling& tiling = params_.schedule.tiling.rows;
        const int rows = tiling.heads.value() * tiling.tokens.value();
        ptx::Mbarrier& full = shared_.row_pipeline.full(at);
        const auto load = [&](auto& target, const ptx::TensorMap& map) {
          target.load(map, head, token, slab, full, ptx::Eviction::kFirst, rows);
        };
        load(shared_.row_scoring[at.stage()], params_.rows.scoring);
        if constexpr (Config::kMakesScoring) {
          load(shared_.row_mixing()[Config::kFreesMixing ? 0 : at.stage()], params_.rows.mixing);
        }
        if constexpr (Config::kFindsStatistics)
          load(shared_.row_outputs[at.stage()], params_.out_map);
      }
    }
  }

  // Rows of keys meet each block of queries once for every head of their group. Paired works keep
  // in step only if the heads are the inner loop; others share more of L2 if they are the outer
  // one.
  ATTENTILE_DEVICE void load_columns() {
    const int32_t heads = Config::kByKeys ? greater(params_.group, 1) : 1;
    const bool heads_inside = params_.schedule.tiling.paired;
    for (;; inbox_.advance()) {
      const Work& work = shared_.works[inbox_.wait(shared_.work_pipeline)];
      if (!ptx::any_lane(work.exists())) return;
      const int32_t count = ptx::shuffle(work.blocks.count, 0);
      if (is_custom()) {
        load_seen_blocks(work, count);
        continue;
      }
      const int32_t inner_count = heads_inside ? heads : count;
      ATTENTILE_NO_UNROLL
      for (int32_t outer = (heads_inside ? count : heads) - 1; outer >= 0; --outer) {
        ATTENTILE_NO_UNROLL
        for (int32_t inner = inner_count - 1; inner >= 0; --inner) {
          if (outer == 0 && inner == lesser(inner_count, kLeadBlocks) - 1) {
            inbox_.release(shared_.work_pipeline);
          }
          const int32_t left = heads_inside ? outer : inner;
          const int32_t block = work.backwards ? left : count - 1 - left;
          load_block(work, {work.blocks.first_key + block * kColumns, 0},
                     work.k_head * heads + (heads_inside ? inner : outer),
                     outer == 0 && inner == 0);
        }
      }
    }
  }

 private:
  static constexpr int kColumns = Config::kColumns;
  static constexpr int kColumnsPerLane = ceil_div(kColumns, tile::kWarpThreads);

  ATTENTILE_DEVICE bool is_custom() const {
    return follows_custom_mask<Config>(params_.mask_tiles);
  }

  ATTENTILE_DEVICE void prefetch_lses(const Work& work) const {
    // A head's LSEs are usually neighbours, so each lane's line holds many rows'.
    const RowTiling& tiling = params_.schedule.tiling.rows;
    const int lane = ptx::lane_index();
    const int32_t token =
        work.tokens.begin + lane * tiling.tokens.value() / (tile::kWarpThreads - 1);
    const RowIndex at{clamped(token, 0, work.tokens.end - 1),
                      work.head + tiling.heads.remainder(lane)};
    ptx::prefetch_to_l2(float_of_row(params_.lse, work.sequence.q_slab, at));
  }

  ATTENTILE_DEVICE void load_seen_blocks(const Work& work, int32_t count) {
    SeenBlocks<kColumns, Config::kByKeys> seen(work.blocks.first_key);
    if (count < kLeadBlocks) inbox_.release(shared_.work_pipeline);
    ATTENTILE_NO_UNROLL
    for (int32_t left = count; left > 0; --left) {
      if (left == kLeadBlocks) inbox_.release(shared_.work_pipeline);
      const Block block = seen.next_inside(params_.mask_tiles, work);
      load_block(work, block, work.k_head * params_.mask_tiles.group.value() + seen.member(),
                 left == 1);
    }
  }

  ATTENTILE_DEVICE uint32_t inspect(const Work& work, Range columns, int32_t head) const {
    if constexpr (!Config::kGeneral) {
      return 0;
    } else if constexpr (Config::kByKeys) {
      return ScoreRegion<Config::kRows>{
          transposed(work.sequence), {head, head + 1}, columns, work.tokens}
          .inspect(params_.score, params_.mask_summary);
    } else {
      const Range heads{work.head, work.head + params_.schedule.tiling.rows.heads.value()};
      return ScoreRegion<kColumns>{work.sequence, heads, work.tokens, columns}.inspect(
          params_.score, params_.mask_summary);
    }
  }

  // A hidden block is left out, unless it has to tell the consumers that the work has ended.
  ATTENTILE_DEVICE void load_block(const Work& work, Block block, int32_t head, bool last) {
    const int32_t first = block.first;
    const Range columns{first, first + kColumns};
    block.flags |= inspect(work, columns, head);
    if (block.has(Block::kHidden) && !last) return;
    if (last) block.flags |= Block::kLast;
    if (!work.common_keys.covers(columns)) block.flags |= Block::kPartial;

    if constexpr (Config::kByKeys) {
      load_queries(work, block, head);
    } else {
      load_keys(work, block, head);
    }
    at_.advance();
  }

  // One lane calls this.
  ATTENTILE_DEVICE void start_columns(const Work& work, int32_t first, int32_t head,
                                      ptx::Mbarrier& done) {
    const int slab = work.sequence.k_slab;
    shared_.column_scoring[at_.stage()].load(params_.columns.scoring, head, first, slab, done,
                                             ptx::Eviction::kNormal);
    shared_.column_mixing[at_.stage()].load(params_.columns.mixing, head, first, slab, done,
                                            ptx::Eviction::kNormal);
  }

  ATTENTILE_DEVICE void load_keys(const Work& work, Block block, int32_t head) {
    const bool has_dead_keys = block.has(Block::kHasDeadKeys);
    shared_.column_pipeline.wait_empty(at_);
    if (ptx::elect_one()) {
      shared_.blocks[at_.stage()] = block;
      start_columns(work, block.first, head,
                    has_dead_keys ? shared_.landed : shared_.column_pipeline.full(at_));
    }
    if (!has_dead_keys) return;
    ptx::mbarrier_wait(shared_.landed, landed_at_.parity());
    landed_at_.advance();
    const uint8_t* live = params_.score.key_mask_of(work.sequence);
    zero_dead_keys(shared_.column_scoring[at_.stage()], live, block.first);
    zero_dead_keys(shared_.column_mixing[at_.stage()], live, block.first);
    ptx::fence_async_proxy();
    shared_.column_pipeline.fill_without_loads(at_, Shared::kColumnLoads);
  }

  // The statistics are on their way while the stage is still in use. They are stored only after the
  // loads have started, since products hold up every other access to shared memory.
  ATTENTILE_DEVICE void load_queries(const Work& work, Block block, int32_t head) {
    const int32_t first = block.first;
    const int lane = ptx::lane_index();
    const int64_t first_row = offset_of(params_.queries.strides, work.sequence.k_slab, first, head);
    RowStatistics own[kColumnsPerLane];
    ATTENTILE_UNROLL
    for (int i = 0; i < kColumnsPerLane; ++i) {
      const int column = lane + tile::kWarpThreads * i;
      const bool exists = column < kColumns && first + column >= 0 && params_.group > 0;
      own[i] =
          exists ? params_.queries.statistics[first_row + column] : RowStatistics{kInfinity, 0};
    }
    shared_.column_pipeline.wait_empty(at_);
    if (ptx::elect_one()) start_columns(work, first, head, shared_.column_pipeline.full(at_));

    bool huge = false;
    ATTENTILE_UNROLL
    for (const RowStatistics& query : own) huge = huge || is_huge(query.lse);
    if (ptx::any_lane(huge)) block.flags |= Block::kHuge;
    if constexpr (Config::kFused) block.flags |= (first_row & 7) << Block::kRowShift;
    if (lane == 0) {
      shared_.blocks[at_.stage()] = block;
      shared_.queries[at_.stage()].head = head;
      if constexpr (Config::kFused)
        shared_.sums_places[place_at_.stage()] = {first_row, greater(-first, 0)};
    }
    place_at_.advance();
    ATTENTILE_UNROLL
    for (int i = 0; i < kColumnsPerLane; ++i) {
      const int column = lane + tile::kWarpThreads * i;
      if (column < kColumns) describe_query(column, own[i], block.has(Block::kHuge));
    }
    if constexpr (Config::kAddsTerms) ptx::fence_async_proxy();
    shared_.column_pipeline.fill_without_loads(at_);
  }

  // A consumer subtracts huge LSEs itself.
  ATTENTILE_DEVICE void describe_query(int column, RowStatistics own, bool has_huge_lse) {
    auto& queries = shared_.queries[at_.stage()];
    const int place = tile::slot_order(column);
    if (Config::kGeneral || has_huge_lse) queries.lses[place] = own.lse;
    const float folded_lse = has_huge_lse ? 0 : own.lse;
    if constexpr (Config::kAddsTerms) {
      shared_.terms.write(2 * at_.stage(), column,
                          folded_lse * -ptx::reciprocal(params_.score.scale));
      shared_.terms.write(2 * at_.stage() + 1, column, -own.delta);
    } else {
      queries.minus_deltas[place] = -own.delta;
    }
    if constexpr (Config::kSplit) queries.offsets[place] = exponent_offset(folded_lse);
  }

  const BackwardParams& params_;
  Shared& shared_;
  WorkInbox inbox_;
  tile::Cursor<Config::kColumnStages> at_;
  tile::Cursor<1> landed_at_;
  tile::Cursor<Shared::kSumsPlaces> place_at_;
};

}  // namespace attentile::gpu::hopper
