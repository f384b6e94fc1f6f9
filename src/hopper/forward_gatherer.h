// The loaders of a kernel that gathers its keys: three warps, each with a share of the rows of
// every K and V tile. A lane finds one key, once for both. The first warp also loads Q.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/key_source.h"
#include "gpu/forward_params.h"
#include "gpu/work_queue.h"
#include "hopper/forward_producer.h"
#include "hopper/forward_shared.h"
#include "ptx/async_copy.h"
#include "ptx/mbarrier.h"
#include "ptx/thread.h"
#include "tile/gather.h"
#include "tile/pipeline.h"

namespace attentile::gpu::hopper {

template <class Config>
class ForwardGatherer {
 public:
  using Shared = ForwardShared<Config>;

  ATTENTILE_DEVICE ForwardGatherer(const ForwardParams& params, Shared& shared, int loader)
      : params_(params), shared_(shared), loader_(loader) {}

  ATTENTILE_DEVICE void run() {
    for (tile::Cursor<Config::kQStages> q_at;; inbox_.advance(), q_at.advance()) {
      const GatheredWork& work = shared_.works[inbox_.wait(shared_.work_pipeline)];
      const bool goes_on =
          loader_ == 0 ? load_queries(params_, shared_, work, q_at) : ptx::any_lane(work.exists());
      if (!goes_on) return ptx::wait_for_copies();
      if (Config::kGeneral && params_.cache.is_fp8) {
        load_fp8(work);
      } else {
        load(work);
      }
    }
  }

 private:
  using Cursor = tile::Cursor<Config::kKvStages>;
  static constexpr int kShare = Config::kLoaderKeys;
  static constexpr int kLastShare = Config::kKeys - (Config::kLoaderWarps - 1) * kShare;
  static_assert(kShare <= tile::kWarpThreads && kLastShare > 0 && Config::kKvStages > 1);

  // The lane's key. One that is not live is zeros, and is never read.
  struct Key {
    KeyPlace place;
    bool live;
  };

  ATTENTILE_DEVICE void load(const GatheredWork& work) {
    for_each_block(work, [&](Block block, Key key) {
      start_keys<1>(work, block, key);
      ptx::arrive_after_copies(shared_.k_pipeline.full(at_));
      start_values<1>(work, key);
      ptx::arrive_after_copies(shared_.v_pipeline.full(at_));
    });
  }

  // Each tile is widened while the next one's copies are in flight.
  ATTENTILE_DEVICE void load_fp8(const GatheredWork& work) {
    bool owes_values = false;
    Cursor owed_at;
    for_each_block(work, [&](Block block, Key key) {
      ptx::wait_for_copies();
      start_keys<2>(work, block, key);
      if (owes_values) widen(shared_.v, shared_.v_pipeline, owed_at);
      ptx::wait_for_copies();
      start_values<2>(work, key);
      widen(shared_.k, shared_.k_pipeline, at_);
      owes_values = true;
      owed_at = at_;
    });
    ptx::wait_for_copies();
    widen(shared_.v, shared_.v_pipeline, owed_at);
  }

  // Page ids are read before the wait for a free stage.
  template <class Visit>
  ATTENTILE_DEVICE void for_each_block(const GatheredWork& work, Visit visit) {
    visit_key_blocks(params_, shared_, work, inbox_, [&](Block block) {
      visit(block, find_key(work, block));
      at_.advance();
    });
  }

  ATTENTILE_DEVICE Key find_key(const GatheredWork& work, Block block) const {
    const int row = loader_ * kShare + ptx::lane_index();
    const int32_t key = block.first + row;
    bool live = ptx::lane_index() < kShare && row < Config::kKeys && work.seen_keys.contains(key);
    if (Config::kGeneral && live && block.has(Block::kHasDeadKeys)) {
      live = params_.score.key_mask_of(work.sequence)[key] != 0;
    }
    return {live ? params_.cache.pages.locate(work.sequence.k_slab, key) : KeyPlace{}, live};
  }

  template <int kSpread>
  ATTENTILE_DEVICE void start_keys(const Work& work, Block block, Key key) {
    const uint32_t lost = ptx::ballot(key.live && !params_.cache.pages.holds(key.place));
    const void* const row = row_of<kSpread>(params_.cache.k, work, key);
    shared_.k_pipeline.wait_empty(at_);
    if (ptx::elect_one()) {
      if (loader_ == 0) shared_.blocks[at_.stage()] = block;
      shared_.lost_keys[at_.stage()][loader_] = lost;
      if (lost != 0 && params_.cache.error_flag != nullptr) {
        ptx::atomic_or(params_.cache.error_flag, ATTENTILE_BAD_PAGE_TABLE);
      }
      // The copies' own arrivals do not publish these stores.
      ptx::mbarrier_arrive(shared_.k_pipeline.full(at_));
    }
    gather<kSpread>(shared_.k[at_.stage()], row, params_.cache.k_row_bytes);
  }

  template <int kSpread>
  ATTENTILE_DEVICE void start_values(const Work& work, Key key) {
    const void* const row = row_of<kSpread>(params_.cache.v, work, key);
    shared_.v_pipeline.wait_empty(at_);
    gather<kSpread>(shared_.v[at_.stage()], row, params_.cache.v_row_bytes);
  }

  template <int kSpread>
  ATTENTILE_DEVICE const void* row_of(const attentile_input& tensor, const Work& work,
                                      Key key) const {
    if (!key.live || !params_.cache.pages.holds(key.place)) return nullptr;
    return static_cast<const std::byte*>(tensor.data) +
           2 / kSpread * offset_of(tensor.strides, key.place.slab, key.place.token, work.k_head);
  }

  ATTENTILE_DEVICE bool has_short_share() const {
    return kLastShare != kShare && loader_ == Config::kLoaderWarps - 1;
  }

  template <int kSpread, class Tile>
  ATTENTILE_DEVICE void gather(Tile& target, const void* row, int bytes) const {
    if (has_short_share()) {
      tile::gather_rows<kLastShare, kSpread>(target, loader_ * kShare, row, bytes);
    } else {
      tile::gather_rows<kShare, kSpread>(target, loader_ * kShare, row, bytes);
    }
  }

  template <class Tile>
  ATTENTILE_DEVICE void widen(Tile* stages, tile::Pipeline<Config::kKvStages>& pipeline,
                              Cursor at) const {
    static_assert(!Config::kGeneral || kLastShare == kShare);
    tile::widen_rows<kShare>(stages[at.stage()], loader_ * kShare);
    ptx::fence_async_proxy();
    ptx::mbarrier_arrive(pipeline.full(at));
  }

  const ForwardParams& params_;
  Shared& shared_;
  int loader_;
  WorkInbox inbox_;
  Cursor at_;
};

}  // namespace attentile::gpu::hopper
