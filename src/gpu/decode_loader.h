// One of the decode kernel's loader warps, which take turns at 32 keys.
#pragma once

#include <cstdint>

#include "gpu/decode_keys.h"
#include "gpu/decode_shared.h"
#include "ptx/async_copy.h"
#include "ptx/thread.h"
#include "tile/gather.h"
#include "tile/pipeline.h"

namespace attentile::gpu {

template <class Config>
ATTENTILE_DEVICE void load_decode_stages(const DecodeParams& params, DecodeShared<Config>& shared,
                                         int loader) {
  constexpr int kStride = 32 * Config::kLoaders;
  const ptx::CachePolicy policy = ptx::cache_policy(params.eviction);
  tile::Cursor<Config::kStages> at;
  uint32_t offset = 32 * loader;  // of this warp's next keys, in the stage at the cursor
  const auto settle = [&] {
    for (; offset >= Config::kKeys; offset -= Config::kKeys) at.advance();
  };
  const auto gather = [&](auto& tile, const void* row, int bytes) {
    if constexpr (Config::kHopper) {
      tile::gather_rows<32>(tile, offset, row, bytes);  // ptxas would misencode a policy here
    } else {
      tile::gather_rows<32>(tile, offset, row, bytes, policy);
    }
  };
  uint32_t carried = offset;  // the same, from the start of the next work
  settle();
  shared.ring.for_each([&](const DecodeWork& posted) {
    const DecodeWork work = posted;
    const int32_t end = work.blocks.end * Config::kKeys;
    int32_t first_key = work.blocks.begin * Config::kKeys + carried;
    LaneKey ahead(params, work, first_key);
    for (; first_key < end; first_key += kStride) {
      LaneKey key = ahead;
      ahead = LaneKey(params, work, first_key + kStride);
      const LoadedKeys loaded = key.admit(params, work, first_key);
      auto& tiles = shared.stages[at.stage()].tiles;
      const auto take_room = [&]() -> ptx::Mbarrier& {
        shared.pipeline.wait_empty(at);
        shared.keys[at.stage()][offset / 32] = loaded;
        return shared.pipeline.full(at);
      };
      bool gathers = true;
      if constexpr (Config::kHopper) {
        gathers = !goes_by_tma(params, loaded);
        const auto load = [&](int row, KeyPlace place, ptx::Mbarrier& full) {
          load_run(params, tiles[0], offset + row, params.k_map, 0, place, work.k_head, full);
          load_run(params, tiles[1], offset + row, params.second_map, 0, place, work.k_head, full);
        };
        if (!gathers) key.load_runs(params, sizeof(tiles) / Config::kWords, take_room, load);
      }
      if (gathers) {
        ptx::Mbarrier& full = take_room();
        if (loaded.live != 0) {
          gather(tiles[0], key.row(params.k, work.k_head), params.k.row_bytes);
          gather(tiles[1], key.row(params.v, work.k_head), params.v.row_bytes);
        }
        hand_over_copies(full);
      }
      offset += kStride;
      settle();
    }
    carried = first_key - end;
  });
}

}  // namespace attentile::gpu
