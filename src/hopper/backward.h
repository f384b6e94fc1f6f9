// Dense attention, backward: one persistent block for each multiprocessor. One template makes dQ
// from rows of queries, or dK and dV from rows of keys; the latter may also add up dQ in memory.
// With rows of keys, a work's sequence and band are transposed: its "queries" are the keys.
//
// Roles. Warpgroup 0 produces (backward_producer.h): a warp takes works from the schedule, a warp
// loads each work's rows, and a warp streams its blocks of columns; in the fused kernel a fourth
// sends dQ's terms to memory (query_sums.h). Each further warpgroup consumes
// 64 rows (backward_consumer.h). They run out of step, so one's exponentials hide under another's
// products.
//
// Memory. Rows and columns have a ring of stages each. A consumer thread holds half a register for
// each column of S, of dP and of each gradient.
//
// Barriers. As in the forward kernel, a work arrives with its rows and a block with its columns. In
// the fused kernel dSᵀ alternates between two buffers, each with a barrier for its two halves. A
// buffer needs no release: passing the other's barrier shows that both warpgroups are done with it.
// In the other kernels of head size 64, named barriers give the turns at the exponentials.
//
// Bound. The tensor cores and the power limit; in the fused kernel, shared memory's bandwidth too.
#pragma once

#include "core/status.h"
#include "gpu/backward_params.h"
#include "hopper/backward_consumer.h"
#include "hopper/backward_producer.h"
#include "hopper/backward_shared.h"
#include "hopper/query_sums.h"
#include "ptx/driver.h"
#include "ptx/thread.h"
#include "ptx/tma.h"
#include "tile/registers.h"

namespace attentile::gpu::hopper {

template <class Config>
ATTENTILE_KERNEL(Config::kThreads)
void attention_backward(const ATTENTILE_GRID_CONSTANT BackwardParams params) {
  auto& shared = ptx::shared_storage<BackwardShared<Config>>();
  const int warp = tile::warp_index();
  if (warp == 0 && ptx::elect_one()) {
    ptx::prefetch_tensor_map(params.rows.scoring);
    ptx::prefetch_tensor_map(params.rows.mixing);
    ptx::prefetch_tensor_map(params.columns.scoring);
    ptx::prefetch_tensor_map(params.columns.mixing);
    shared.init_barriers();
    if constexpr (Config::kGeneral) {
      shared.score = params.score;
      shared.dropout = params.dropout;
    }
  }
  if constexpr (Config::kAddsTerms) shared.terms.init(Config::kThreads);
  ptx::sync_block();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  if (warp < 4) {
    ptx::shrink_registers<Config::kProducerRegisters>();
    BackwardProducer<Config> producer(params, shared);
    if (warp == 0) {
      producer.schedule();
    } else if (warp == 1) {
      producer.load_columns();
    } else if (warp == 2) {
      producer.load_rows();
    } else if constexpr (Config::kFused) {
      send_query_sums<Config>(params.queries, shared);
    }
  } else {
    ptx::grow_registers<Config::kConsumerRegisters>();
    if constexpr (!Config::kSplit) {
      BackwardConsumer<Config>(params, shared, warp - 4).run();
    } else if (warp < 8) {
      BackwardConsumer<SplitHalf<Config, true>>(params, shared, warp - 4).run();
    } else {
      BackwardConsumer<SplitHalf<Config, false>>(params, shared, warp - 8).run();
    }
  }
}

template <class Config>
Status launch_backward(ptx::Launch launch, const BackwardParams& params) {
  static_assert(sizeof(BackwardShared<Config>) <= kMostSharedBytes);
  launch.threads = Config::kThreads;
  launch.shared_bytes = sizeof(BackwardShared<Config>);
  return ptx::launch<attention_backward<Config>>(launch, params);
}

}  // namespace attentile::gpu::hopper
