// Dense attention, forward: one persistent block for each multiprocessor.
//
// Roles. Warpgroup 0 produces (forward_producer.h): a warp takes works from the schedule, a warp
// loads Q and K, and a warp loads V, all by TMA. For a paged or FP8 cache, three warps
// gather K and V by cp.async instead (forward_gatherer.h). Each further warpgroup consumes 64 rows
// of every work (forward_consumer.h), and they take turns at the tensor cores.
//
// Memory. Q, K and V have a ring of stages each, within 227 KiB. A consumer thread holds keys / 2
// scores, keys / 4 words of weights and value_dim / 2 outputs; the output leaves from registers.
//
// Barriers. The scheduler posts a work to the loaders. The consumers learn of it when its Q lands,
// and of each key block when its K lands; a work without blocks ends every role. A consumer warp
// releases K after Q·Kᵀ, V after P·V, and Q after its last use.
//
// Bound. The tensor cores, and with them the card's power limit, from head size 128 up; at 64 the
// exponentials cost as much as the products. Short sequences and windows are bound by memory.
#pragma once

#include "core/status.h"
#include "gpu/forward_params.h"
#include "hopper/forward_consumer.h"
#include "hopper/forward_gatherer.h"
#include "hopper/forward_producer.h"
#include "hopper/forward_shared.h"
#include "ptx/driver.h"
#include "ptx/thread.h"
#include "ptx/tma.h"
#include "tile/registers.h"

namespace attentile::gpu::hopper {

template <class Config>
ATTENTILE_KERNEL(Config::kThreads)
void attention_forward(const ATTENTILE_GRID_CONSTANT ForwardParams params) {
  auto& shared = ptx::shared_storage<ForwardShared<Config>>();
  const int warp = tile::warp_index();
  if (warp == 0 && ptx::elect_one()) {
    ptx::prefetch_tensor_map(params.q);
    if constexpr (!Config::kGathers) {
      ptx::prefetch_tensor_map(params.k);
      ptx::prefetch_tensor_map(params.v);
    }
    shared.init_barriers();
    if constexpr (Config::kGeneral) {
      shared.score = params.score;
      shared.dropout = params.dropout;
    }
  }
  if (const int row = Config::kThreads - 1 - ptx::thread_index(); row < Config::kRows) {
    const RowIndex at = params.schedule.tiling.rows.row(row);
    shared.rows[row] = {at, offset_of(params.out.strides, 0, at.token, at.head)};
  }
  ptx::sync_block();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  if (warp < 4) {
    ptx::shrink_registers<Config::kProducerRegisters>();
    ForwardProducer<Config> producer(params, shared);
    if (warp == 0) {
      producer.schedule();
    } else if constexpr (Config::kGathers) {
      ForwardGatherer<Config>(params, shared, warp - 1).run();
    } else if (warp == 1) {
      producer.load_queries_and_keys();
    } else if (warp == 2) {
      producer.load_values();
    }
  } else {
    ptx::grow_registers<Config::kConsumerRegisters>();
    ForwardConsumer<Config>(params, shared, warp / 4 - 1).run();
  }
}

template <class Config>
Status launch_forward(ptx::Launch launch, const ForwardParams& params) {
  static_assert(sizeof(ForwardShared<Config>) <= kMostSharedBytes);
  launch.threads = Config::kThreads;
  launch.shared_bytes = sizeof(ForwardShared<Config>);
  return ptx::launch<attention_forward<Config>>(launch, params);
}

}  // namespace attentile::gpu::hopper
