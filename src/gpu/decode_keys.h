// What the decode kernels' loader warps share: each lane finds one key, and the warp copies 32.
// Keys that are all live, in pages of whole runs, go by TMA. Any others are gathered by cp.async.
#pragma once

#include <cstdint>

#include "core/key_source.h"
#include "gpu/decode_params.h"
#include "gpu/work_ring.h"
#include "ptx/async_copy.h"
#include "ptx/mbarrier.h"
#include "ptx/thread.h"
#include "ptx/tma.h"
#include "tile/registers.h"

namespace attentile::gpu {

// What each hand-over adds to a barrier: each lane's copies, and the warp's other writes.
inline constexpr int kLoaderArrivals = tile::kWarpThreads + 1;

// What a loader tells the consumers of 32 keys.
struct alignas(8) LoadedKeys {
  uint32_t live;      // a bit for each that was read; the others are dead
  uint32_t is_plain;  // every row sees them all, and their scores are only scaled
};

class LaneKey {
 public:
  LaneKey() = default;

  // Starts the reads of the tables, and does not wait for them.
  ATTENTILE_DEVICE LaneKey(const DecodeParams& params, const DecodeWork& work, int32_t first_key) {
    const int32_t key = first_key + ptx::lane_index();
    if (!work.keys.contains(key)) return;
    place_ = params.pages.locate(work.sequence.k_slab, key);
    wanted_ =
        params.score.key_mask.data != nullptr ? params.score.key_mask_of(work.sequence)[key] : 1;
  }

  ATTENTILE_DEVICE LoadedKeys admit(const DecodeParams& params, const DecodeWork& work,
                                    int32_t first_key) {
    if (wanted_ != 0 && !params.pages.holds(place_)) {
      wanted_ = 0;
      report(params, ATTENTILE_BAD_PAGE_TABLE);
    }
    const uint32_t live = ptx::ballot(wanted_ != 0);
    const Range keys{first_key, first_key + tile::kWarpThreads};
    return {live, live == ~0U && work.common_keys.covers(keys) && !params.has_score_terms &&
                      params.score.softcap == 0 && !params.tree.touches(work.sequence, keys)};
  }

  // Follows admit().
  ATTENTILE_DEVICE const void* row(const RowSource& source, int32_t k_head) const {
    return wanted_ != 0 ? source.row(place_.slab, place_.token, k_head) : nullptr;
  }

  // Hands `bytes` over to the barrier that take_room() waits for and gives. One lane calls
  // load(first row, place, barrier) on each run. The first needs nothing after the wait.
  template <class TakeRoom, class Load>
  ATTENTILE_DEVICE void load_runs(const DecodeParams& params, uint32_t bytes, TakeRoom take_room,
                                  Load load) const {
    const KeyPlace first = place_of(0);
    ptx::Mbarrier& full = take_room();
    if (ptx::elect_one()) load(0, first, full);
    ATTENTILE_NO_UNROLL
    for (int row = params.run_keys; row < tile::kWarpThreads; row += params.run_keys) {
      const KeyPlace place = place_of(row);
      if (ptx::elect_one()) load(row, place, full);
    }
    if (ptx::elect_one()) ptx::mbarrier_arrive_expecting(full, bytes);
    ptx::mbarrier_arrive(full);
  }

 private:
  ATTENTILE_DEVICE KeyPlace place_of(int lane) const {
    return {ptx::shuffle(place_.slab, lane), ptx::shuffle(place_.token, lane)};
  }

  KeyPlace place_{0, 0};
  uint32_t wanted_ = 0;
};

ATTENTILE_DEVICE bool goes_by_tma(const DecodeParams& params, LoadedKeys keys) {
  return ptx::any_lane(params.run_keys > 0 && keys.live == ~0U);
}

ATTENTILE_DEVICE void prefetch_maps(const DecodeParams& params) {
  if (params.run_keys == 0) return;
  ptx::prefetch_tensor_map(params.k_map);
  ptx::prefetch_tensor_map(params.second_map);
}

template <class Tile>
ATTENTILE_DEVICE void load_run(const DecodeParams& params, Tile& tile, int row,
                               const ptx::TensorMap& map, int column, KeyPlace place,
                               int32_t k_head, ptx::Mbarrier& full) {
  ATTENTILE_UNROLL
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    ptx::tma_load(tile.chunks[panel][row], map,
                  {column + panel * tile::kPanelColumns, k_head, place.token, place.slab}, full,
                  params.eviction);
  }
}

// Ends a warp's gathering.
ATTENTILE_DEVICE void hand_over_copies(ptx::Mbarrier& full) {
  ptx::arrive_after_copies(full);
  ptx::mbarrier_arrive_as_warp(full);
}

}  // namespace attentile::gpu
