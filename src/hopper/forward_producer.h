// The producer warpgroup's three warps: one schedules, one loads Q and K, and one loads V.
#pragma once

#include <cstdint>

#include "core/schedule.h"
#include "hopper/forward_params.h"
#include "hopper/forward_shared.h"
#include "hopper/key_walk.h"
#include "hopper/work_queue.h"
#include "ptx/mbarrier.h"
#include "ptx/thread.h"
#include "ptx/tma.h"
#include "tile/pipeline.h"

namespace attentile::hopper {

template <class Config>
class ForwardProducer {
 public:
  using Shared = ForwardShared<Config>;

  ATTENTILE_DEVICE ForwardProducer(const ForwardParams& params, Shared& shared)
      : params_(params), shared_(shared) {}

  ATTENTILE_DEVICE void schedule() {
    WorkQueue queue(params_.schedule);
    while (true) {
      const Work work = queue.current(Config::kKeys);
      shared_.work_pipeline.wait_empty(work_at_);
      if (ptx::elect_one()) {
        const int64_t out_offset =
            offset_of(params_.out.strides, work.sequence.q_slab, work.tokens.begin, work.head);
        shared_.works[slot_at_.stage()] = {work, out_offset};
        ptx::mbarrier_arrive(shared_.work_pipeline.full(work_at_));
        // A single stage is refilled at the last moment, so its load had better hit L2.
        if (Config::kQStages == 1 && work.exists()) {
          Shared::QTile::prefetch(params_.q, work.head, work.tokens.begin, work.sequence.q_slab);
        }
      }
      if (!work.exists()) return;
      next_work();
      if (queue.is_shared()) shared_.work_pipeline.wait_empty(work_at_);
      queue.claim_next();
    }
  }

  ATTENTILE_DEVICE void load_queries_and_keys() {
    tile::Cursor<Config::kQStages> q_at;
    for (;; next_work(), q_at.advance()) {
      const Work& work = wait_for_work();
      shared_.q_pipeline.wait_empty(q_at);
      const bool exists = ptx::any_lane(work.exists());
      if (ptx::elect_one()) {
        const RowTiling& rows = params_.schedule.tiling.rows;
        ptx::Mbarrier& full = shared_.q_pipeline.full(q_at);
        if (exists) {
          shared_.q[q_at.stage()].load(params_.q, work.head, work.tokens.begin,
                                       work.sequence.q_slab, full, ptx::Eviction::kFirst,
                                       rows.heads.value() * rows.tokens.value());
        } else {
          ptx::mbarrier_arrive(full);
        }
      }
      if (!exists) return;
      load_keys(work);
    }
  }

  ATTENTILE_DEVICE void load_values() {
    for (;; next_work()) {
      const Work& work = wait_for_work();
      if (!ptx::any_lane(work.exists())) return;
      shared_.work_pipeline.release(work_at_);
      ATTENTILE_NO_UNROLL
      for (KeyWalk<Config> walk(params_, work); walk.left() > 0; kv_at_.advance()) {
        const KeyBlock block = walk.next();
        const bool has_dead_keys = Config::kGeneral && block.has(KeyBlock::kHasDeadKeys);
        shared_.v_pipeline.wait_empty(kv_at_);
        if (ptx::elect_one()) {
          shared_.v[kv_at_.stage()].load(
              params_.v, work.k_head, block.first_key, work.sequence.k_slab,
              has_dead_keys ? shared_.v_landed : shared_.v_pipeline.full(kv_at_),
              ptx::Eviction::kNormal);
        }
        if (has_dead_keys) zero_dead_values(work, block.first_key);
      }
    }
  }

 private:
  // The next work is asked for this many blocks before the end: soon enough to hide the claim and
  // the load of Q, late enough that the block which will be free first gets it.
  static constexpr int kLeadBlocks = 4;

  ATTENTILE_DEVICE const Work& wait_for_work() {
    shared_.work_pipeline.wait_full(work_at_);
    return shared_.works[slot_at_.stage()];
  }

  ATTENTILE_DEVICE void next_work() {
    work_at_.advance();
    slot_at_.advance();
  }

  ATTENTILE_DEVICE void load_keys(const Work& work) {
    bool asked = false;
    ATTENTILE_NO_UNROLL
    for (KeyWalk<Config> walk(params_, work); walk.left() > 0; kv_at_.advance()) {
      const KeyBlock block = walk.next();
      if (!asked && walk.left() < kLeadBlocks) {
        shared_.work_pipeline.release(work_at_);
        asked = true;
      }
      shared_.k_pipeline.wait_empty(kv_at_);
      if (ptx::elect_one()) {
        shared_.blocks[kv_at_.stage()] = block;
        shared_.k[kv_at_.stage()].load(params_.k, work.k_head, block.first_key,
                                       work.sequence.k_slab, shared_.k_pipeline.full(kv_at_),
                                       ptx::Eviction::kNormal);
      }
    }
  }

  // A dead key's weight is 0, but its value may be NaN.
  ATTENTILE_DEVICE void zero_dead_values(const Work& work, int32_t first_key) {
    const uint8_t* live = params_.score.key_mask_of(work.sequence);
    ptx::mbarrier_wait(shared_.v_landed, landed_at_.parity());
    landed_at_.advance();
    ATTENTILE_NO_UNROLL
    for (int row = ptx::lane_index(); row < Config::kKeys; row += tile::kWarpThreads) {
      const int key = first_key + row;
      if (key >= 0 && live[key] == 0) shared_.v[kv_at_.stage()].zero_row(row);
    }
    ptx::fence_async_proxy();
    ptx::sync_warp();
    if (ptx::elect_one()) ptx::mbarrier_arrive(shared_.v_pipeline.full(kv_at_));
  }

  const ForwardParams& params_;
  Shared& shared_;
  tile::Cursor<1> work_at_;
  tile::Cursor<Shared::kWorkSlots> slot_at_;
  tile::Cursor<Config::kKvStages> kv_at_;
  tile::Cursor<1> landed_at_;
};

}  // namespace attentile::hopper
