// Attention for few rows and head sizes up to 256, on both back ends. Only
// Hopper's uses TMA and clusters.
//
// Roles. Warp 0 schedules (share_walk.h), and three or four warps load K and V (decode_loader.h).
// The consumer warps (decode_consumer.h) divide each stage's keys among them. Each runs its own
// softmax over 16 rows by mma.sync, so they meet only at a work's end, to join their sums. With
// more rows, several take the same keys.
//
// Memory. Three stages of 64 or 32 KiB. A work's last stage is reused for the join.
//
// Barriers. A stage is full when its loads have landed, and empty when all consumers have left it.
//
// Bound. Memory, up to 32 rows for each key head; beyond that, mma.sync.
#pragma once

#include "gpu/decode_consumer.h"
#include "gpu/decode_loader.h"
#include "gpu/decode_params.h"
#include "gpu/decode_shared.h"
#include "gpu/share_walk.h"
#include "ptx/driver.h"
#include "ptx/thread.h"

namespace attentile::gpu {

template <class Config>
ATTENTILE_KERNEL(Config::kThreads)
void attention_decode(const ATTENTILE_GRID_CONSTANT DecodeParams params) {
  auto& shared = ptx::shared_storage<DecodeShared<Config>>();
  const int warp = tile::warp_index();
  if (warp == 0 && ptx::elect_one()) {
    shared.ring.init(Config::kLoaders + Config::kWarps);
    shared.pipeline.init(Config::kWarps, Config::kWords * kLoaderArrivals);
    ptx::fence_mbarrier_init();
  }
  ptx::sync_block();

  if (warp == 0) {
    ShareWalk(params, shared.ring).run();
  } else if (warp <= Config::kLoaders) {
    if constexpr (Config::kHopper) prefetch_maps(params);
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
    load_decode_stages(params, shared, warp - 1);
  } else {
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
    if (warp == Config::kFirstConsumer) shared.ring.read_sequences(params);
    DecodeConsumer<Config>(params, shared, warp - Config::kFirstConsumer).run();
  }
}

template <class Config>
Status launch_decode(ptx::Launch launch, const DecodeParams& params) {
  launch.cluster_blocks = params.cluster_parts;
  launch.threads = Config::kThreads;
  launch.shared_bytes = sizeof(DecodeShared<Config>);
  return ptx::launch<attention_decode<Config>>(launch, params);
}

}  // namespace attentile::gpu
