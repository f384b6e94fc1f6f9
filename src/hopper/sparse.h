// Launches the sparse kernel that a row of the table names.
#pragma once

#include "gpu/sparse_params.h"
#include "hopper/sparse_few.h"
#include "hopper/sparse_many.h"
#include "hopper/tile_config.h"
#include "ptx/driver.h"

namespace attentile::gpu::hopper {

template <class Config>
Status launch_sparse(ptx::Launch launch, const SegmentParams& all) {
  const typename Config::Params& params = all;
  if constexpr (Config::kHeads == tile::kWarpgroupRows) {
    static_assert(sizeof(ManyHeadsShared<Config>) <= kMostSharedBytes);
    launch.cluster_blocks = Config::kPaired ? 2 : 1;
    launch.threads = 4 * tile::kWarpgroupThreads;
    launch.shared_bytes = sizeof(ManyHeadsShared<Config>);
    return ptx::launch<sparse_many_heads<Config>>(launch, params);
  } else {
    static_assert(sizeof(FewHeadsShared<Config>) <= kMostSharedBytes);
    launch.threads = 2 * tile::kWarpgroupThreads;
    launch.shared_bytes = sizeof(FewHeadsShared<Config>);
    return ptx::launch<sparse_few_heads<Config>>(launch, params);
  }
}

}  // namespace attentile::gpu::hopper
