// The producer warpgroup's warps: one schedules and, where TMA brings the keys, one loads Q and K
// and one loads V.
#pragma once

#include <cstdint>

#include "core/key_source.h"
#include "core/schedule.h"
#include "gpu/forward_params.h"
#include "gpu/key_walk.h"
#include "gpu/work_queue.h"
#include "hopper/forward_shared.h"
#include "ptx/mbarrier.h"
#include "ptx/thread.h"
#include "ptx/tma.h"
#include "tile/pipeline.h"

namespace attentile::gpu::hopper {

// False at the schedule's end, which it passes on to the consumers.
template <class Config>
ATTENTILE_DEVICE bool load_queries(const ForwardParams& params, ForwardShared<Config>& shared,
                                   const Work& work, tile::Cursor<Config::kQStages> at) {
  shared.q_pipeline.wait_empty(at);
  if (!ptx::any_lane(work.exists())) {
    shared.q_pipeline.fill_without_loads(at);
    return false;
  }
  if (ptx::elect_one()) {
    const RowTiling& rows = params.schedule.tiling.rows;
    shared.q[at.stage()].load(params.q, work.head, work.tokens.begin, work.sequence.q_slab,
                              shared.q_pipeline.full(at), ptx::Eviction::kFirst,
                              rows.heads.value() * rows.tokens.value());
  }
  return true;
}

// Calls visit(block) for each, and asks for the next work near the end.
template <class Config, class Visit>
ATTENTILE_DEVICE void visit_key_blocks(const ForwardParams& params, ForwardShared<Config>& shared,
                                       const Work& work, const WorkInbox& inbox, Visit visit) {
  bool asked = false;
  ATTENTILE_NO_UNROLL
  for (KeyWalk<Config> walk(params, work); walk.left() > 0;) {
    const Block block = walk.next();
    if (!asked && walk.left() < kLeadBlocks) {
      inbox.release(shared.work_pipeline);
      asked = true;
    }
    visit(block);
  }
}

template <class Config>
class ForwardProducer {
 public:
  using Shared = ForwardShared<Config>;

  ATTENTILE_DEVICE ForwardProducer(const ForwardParams& params, Shared& shared)
      : params_(params), shared_(shared) {}

  ATTENTILE_DEVICE void schedule() {
    WorkQueue<false> queue(params_.schedule);
    post_works(queue, Config::kKeys, shared_.work_pipeline, [&](uint32_t slot, Work work) {
      if (follows_custom_mask<Config>(params_.mask_tiles)) {
        work = params_.mask_tiles.assign(work, params_.schedule.tiling, Config::kKeys);
      }
      const int32_t slab = work.sequence.q_slab;
      shared_.works[slot] = posted(work);
      // A single stage is refilled at the last moment, so its load had better hit L2.
      if (Config::kQStages == 1 && work.exists()) {
        Shared::QTile::prefetch(params_.q, work.head, work.tokens.begin, slab);
      }
    });
  }

  ATTENTILE_DEVICE void load_queries_and_keys() {
    tile::Cursor<Config::kQStages> q_at;
    for (;; inbox_.advance(), q_at.advance()) {
      const Work& work = wait_for_work();
      if (!load_queries(params_, shared_, work, q_at)) return;
      load_keys(work);
    }
  }

  ATTENTILE_DEVICE void load_values() {
    for (;; inbox_.advance()) {
      const Work& work = wait_for_work();
      if (!ptx::any_lane(work.exists())) return;
      inbox_.release(shared_.work_pipeline);
      ATTENTILE_NO_UNROLL
      for (KeyWalk<Config> walk(params_, work); walk.left() > 0; kv_at_.advance()) {
        const Block block = walk.next();
        const bool has_dead_keys = Config::kGeneral && block.has(Block::kHasDeadKeys);
        shared_.v_pipeline.wait_empty(kv_at_);
        if (ptx::elect_one()) {
          shared_.v[kv_at_.stage()].load(
              params_.v, work.k_head, block.first, work.sequence.k_slab,
              has_dead_keys ? shared_.v_landed : shared_.v_pipeline.full(kv_at_),
              ptx::Eviction::kNormal);
        }
        if (has_dead_keys) zero_dead_values(work, block.first);
      }
    }
  }

 private:
  ATTENTILE_DEVICE typename Shared::Posted posted(const Work& work) const {
    const Sequence& sequence = work.sequence;
    const PostedWork placed{
        work, offset_of(params_.out.strides, sequence.q_slab, work.tokens.begin, work.head)};
    if constexpr (Config::kGathers) {
      const Range used{greater(work.tokens.begin, 0), work.tokens.end};
      GatheredWork gathered{placed, params_.schedule.tiling.band.keys_of_any(sequence, used), 1, 1};
      if (Config::kGeneral && work.exists() && !gathered.seen_keys.empty()) {
        gathered.k_scale = cache_scale(params_.cache.k_scale, sequence.batch, work.k_head);
        gathered.v_scale = cache_scale(params_.cache.v_scale, sequence.batch, work.k_head);
      }
      return gathered;
    } else {
      return placed;
    }
  }

  ATTENTILE_DEVICE const Work& wait_for_work() {
    return shared_.works[inbox_.wait(shared_.work_pipeline)];
  }

  ATTENTILE_DEVICE void load_keys(const Work& work) {
    visit_key_blocks(params_, shared_, work, inbox_, [&](Block block) {
      shared_.k_pipeline.wait_empty(kv_at_);
      if (ptx::elect_one()) {
        shared_.blocks[kv_at_.stage()] = block;
        shared_.k[kv_at_.stage()].load(params_.k, work.k_head, block.first, work.sequence.k_slab,
                                       shared_.k_pipeline.full(kv_at_), ptx::Eviction::kNormal);
      }
      kv_at_.advance();
    });
  }

  ATTENTILE_DEVICE void zero_dead_values(const Work& work, int32_t first_key) {
    ptx::mbarrier_wait(shared_.v_landed, landed_at_.parity());
    landed_at_.advance();
    zero_dead_keys(shared_.v[kv_at_.stage()], params_.score.key_mask_of(work.sequence), first_key);
    ptx::fence_async_proxy();
    shared_.v_pipeline.fill_without_loads(kv_at_);
  }

  const ForwardParams& params_;
  Shared& shared_;
  WorkInbox inbox_;
  tile::Cursor<Config::kKvStages> kv_at_;
  tile::Cursor<1> landed_at_;
};

}  // namespace attentile::gpu::hopper
