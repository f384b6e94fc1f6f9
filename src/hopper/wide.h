// Attention for heads of up to 576 by 512, as in MLA: one block for each multiprocessor.
//
// Roles. In warpgroup 0, a warp schedules (share_walk.h) and two load Q, K and V (wide_loader.h).
// Warpgroup 1 turns each block of 64 keys into weights (wide_scorer.h). Warpgroups 2 and 3 multiply
// those by V, for half of the columns each (wide_output.h). Two of their warps load the first Q.
//
// Memory. A ring of two and a half tiles takes a work's Q, then its keys, and between them its
// values if those are not the keys. Over half of Q moves on to registers. That is what leaves room
// for the last half tile, without which every load would be waited for.
//
// Barriers. Every consumer warp releases every half tile of K and V, so they come free in order.
// The scorer alone releases Q. A block's weights are announced late, once the next block's
// Q·Kᵀ has been issued, so that their product with V keeps the tensor cores busy under its softmax.
//
// Bound. Memory up to 32 rows for each key head; from 64, the tensor cores and the card's power.
#pragma once

#include "gpu/decode_params.h"
#include "gpu/share_walk.h"
#include "hopper/tile_config.h"
#include "hopper/wide_loader.h"
#include "hopper/wide_output.h"
#include "hopper/wide_scorer.h"
#include "hopper/wide_shared.h"
#include "ptx/driver.h"
#include "ptx/thread.h"

namespace attentile::gpu::hopper {

template <class Config>
ATTENTILE_KERNEL(Config::kThreads)
void attention_wide(const ATTENTILE_GRID_CONSTANT DecodeParams params) {
  auto& shared = ptx::shared_storage<WideShared<Config>>();
  const int warp = tile::warp_index();
  if (warp == 0 && ptx::elect_one()) shared.init_barriers();
  ptx::sync_block();

  if (warp < 4) {
    ptx::shrink_registers<40>();
    if (warp == 0) {
      ShareWalk(params, shared.ring).run();
    } else if (warp <= Config::kLoaders) {
      prefetch_maps(params);
      ptx::wait_for_previous_kernel();
      ptx::allow_next_kernel();
      WideLoader<Config>(params, shared, warp - 1).run();
    }
  } else if (warp < 8) {
    ptx::grow_registers<152>();
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
    if (warp == 4) shared.ring.read_sequences(params);
    WideScorer<Config>(params, shared).run();
  } else {
    ptx::grow_registers<160>();
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
    if (warp < 8 + Config::kLoaders) {
      WideLoader<Config>(params, shared, warp - 8).load_first_queries();
    }
    WideOutput<Config>(params, shared, warp / 4 - 2).run();
  }
}

template <class Config>
Status launch_wide(ptx::Launch launch, const DecodeParams& params) {
  static_assert(sizeof(WideShared<Config>) <= kMostSharedBytes);
  // Neighbouring multiprocessors that read the same keys share one answer from L2.
  launch.cluster_blocks = params.splitting.team.value() % 2 == 0 ? 2 : 1;
  launch.threads = Config::kThreads;
  launch.shared_bytes = sizeof(WideShared<Config>);
  return ptx::launch<attention_wide<Config>>(launch, params);
}

}  // namespace attentile::gpu::hopper
