// The 8-bit kernel's producer warps: one schedules, one loads Q and K, and one loads V.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/fp8.h"
#include "core/schedule.h"
#include "gpu/block.h"
#include "gpu/custom_blocks.h"
#include "gpu/fp8_images.h"
#include "gpu/fp8_params.h"
#include "gpu/work_queue.h"
#include "hopper/fp8_relay.h"
#include "hopper/fp8_shared.h"
#include "ptx/global.h"
#include "ptx/mbarrier.h"
#include "ptx/thread.h"
#include "ptx/tma.h"
#include "tile/pipeline.h"

namespace attentile::gpu::hopper {

template <class Config>
class Fp8Producer {
 public:
  ATTENTILE_DEVICE Fp8Producer(const Fp8Params& params, Fp8Shared<Config>& shared)
      : params_(params), shared_(shared) {}

  ATTENTILE_DEVICE void schedule() {
    RelayQueue queue(params_.schedule, params_.relays.count);
    post_works(queue, kKeys, shared_.work_pipeline, [&](uint32_t slot, Work work) {
      if constexpr (Config::kCustom) {
        work = params_.mask_tiles.assign(work, params_.schedule.tiling, kKeys);
      }
      Fp8Work& posted = shared_.works[slot];
      describe_images<Config>(params_, work, Config::kCustom, posted);
      if (work.exists()) cut_to_leg(queue.leg(), queue.relay(), posted);
    });
  }

  ATTENTILE_DEVICE void load_queries_and_keys() {
    for (tile::Cursor<Config::kQStages> q_at;; inbox_.advance(), q_at.advance()) {
      const Fp8Work& work = wait_for_work();
      shared_.q_pipeline.wait_empty(q_at);
      if (ptx::any_lane(work.tokens.empty())) return shared_.q_pipeline.fill_without_loads(q_at);
      if (ptx::elect_one()) {
        load(&shared_.q[q_at.stage()],
             params_.images.queries + work.query_slot * kImages.query_bytes(),
             kImages.query_bytes(), shared_.q_pipeline.full(q_at), ptx::Eviction::kFirst);
      }
      load_keys(work);
    }
  }

  ATTENTILE_DEVICE void load_values() {
    for (;; inbox_.advance()) {
      const Fp8Work& work = wait_for_work();
      if (ptx::any_lane(work.tokens.empty())) return;
      inbox_.release(shared_.work_pipeline);
      for_each_block(work, [&](int32_t index, int32_t, uint32_t) {
        const std::byte* image =
            params_.images.values + (work.key_slot + index) * kImages.value_stride();
        shared_.v_pipeline.wait_empty(kv_at_);
        if (!ptx::elect_one()) return;
        ptx::Mbarrier& full = shared_.v_pipeline.full(kv_at_);
        load(&shared_.v[kv_at_.stage()], image, kImages.value_bytes(), full);
        if constexpr (Config::kRepairs) {
          load(&shared_.wide_v[kv_at_.stage()], image + kImages.value_bytes(),
               sizeof(shared_.wide_v[0]), full);
        }
      });
    }
  }

 private:
  static constexpr ImageShape kImages = Config::kImages;
  static constexpr int kKeys = Config::kKeys;

  ATTENTILE_DEVICE static void load(void* target, const std::byte* image, uint32_t bytes,
                                    ptx::Mbarrier& full,
                                    ptx::Eviction eviction = ptx::Eviction::kNormal) {
    ptx::mbarrier_arrive_expecting(full, bytes);
    ptx::bulk_load(target, image, bytes, full, eviction);
  }

  // By key, so that a row's bits do not depend on its tile. The first live block has a sum of its
  // own, since a language model's first keys are so heavy that later ones would be cut off.
  // Under a custom mask, the blocks that are taken count instead.
  ATTENTILE_DEVICE bool starts_sum(const Fp8Work& work, int32_t index, int32_t taken) const {
    if (Config::kCustom) return taken == 1 || params_.blocks_in_sum.remainder(taken) == 0;
    return index == work.first_live_block + 1 || params_.blocks_in_sum.remainder(index) == 0;
  }

  // Both legs take the block at the cut: the first only for how it moves the softmax's references.
  ATTENTILE_DEVICE void cut_to_leg(Leg leg, int32_t relay, Fp8Work& work) const {
    if (leg == Leg::kSecond &&
        ptx::count_signals(&params_.relays.signals[relay]) != Config::kConsumerWarps) {
      leg = Leg::kWhole;
    }
    work.leg = leg;
    work.relay = relay;
    if (leg == Leg::kWhole) return;
    const Range blocks = work.blocks;
    const int32_t past_middle = (blocks.begin + blocks.end + params_.blocks_in_sum.value()) / 2 - 1;
    const int32_t cut = past_middle - params_.blocks_in_sum.remainder(past_middle);
    if (leg == Leg::kSecond) {
      work.first_block = work.blocks.begin = cut;
    } else {
      work.blocks.end = blocks.begin < cut && cut < blocks.end ? cut + 1 : blocks.begin;
    }
  }

  ATTENTILE_DEVICE const Fp8Work& wait_for_work() {
    return shared_.works[inbox_.wait(shared_.work_pipeline)];
  }

  // Calls visit(index, how many came before, flags) on each, at a stage of its own.
  template <class Visit>
  ATTENTILE_DEVICE void for_each_block(const Fp8Work& work, Visit visit) {
    const Range blocks = work.blocks;
    int32_t index = work.first_block;
    SeenBlocks<kKeys> seen(index * kKeys);
    ATTENTILE_NO_UNROLL
    for (int32_t taken = 0; taken < blocks.size(); ++taken, kv_at_.advance()) {
      if constexpr (Config::kCustom) {
        const Block block = seen.next(params_.mask_tiles, work);
        visit(block.first / kKeys, taken, block.flags);
      } else {
        visit(index, taken, 0);
        if (++index == blocks.end) index = blocks.begin;
      }
    }
  }

  ATTENTILE_DEVICE void load_keys(const Fp8Work& work) {
    const int32_t count = work.blocks.size();
    if (count == 0) inbox_.release(shared_.work_pipeline);
    for_each_block(work, [&](int32_t index, int32_t taken, uint32_t flags) {
      if (taken == greater(count - kLeadBlocks, 0)) inbox_.release(shared_.work_pipeline);
      Block block{index * kKeys, flags};
      if (taken == count - 1) block.flags |= Block::kLast;
      if (taken == 0 || index == work.blocks.begin || starts_sum(work, index, taken)) {
        block.flags |= Block::kStartsSum;
      }
      if (!work.common_keys.covers({block.first, block.first + kKeys})) {
        block.flags |= Block::kPartial;
      }
      shared_.k_pipeline.wait_empty(kv_at_);
      if (!ptx::elect_one()) return;
      shared_.blocks[kv_at_.stage()] = block;
      load(&shared_.k[kv_at_.stage()],
           params_.images.keys + (work.key_slot + index) * kImages.key_stride(), params_.key_bytes,
           shared_.k_pipeline.full(kv_at_));
    });
  }

  const Fp8Params& params_;
  Fp8Shared<Config>& shared_;
  WorkInbox inbox_;
  tile::Cursor<Config::kKvStages> kv_at_;
};

}  // namespace attentile::gpu::hopper
