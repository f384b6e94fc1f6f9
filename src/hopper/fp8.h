// Attention in 8 bits, over the images that the quantising kernels have made (fp8_images.h): one
// persistent block for each multiprocessor.
//
// Roles. As in forward.h: warpgroup 0 schedules and loads (fp8_producer.h), and each further one
// consumes 64 rows of every work (fp8_consumer.h). They take turns at the exponentials: left alone
// they fall into step, and the special-function units idle for half of it.
//
// Memory. Q, K and V have a ring of stages each, and each consumer thread its FP32 totals
// (fp8_sums.h). It holds keys / 2 scores, keys / 8 words of weights and width / 2 + 4 sums.
//
// Barriers. The consumers learn of a work when its Q lands, and of each block when its K lands. A
// consumer warp releases K once it has the logits, V after P·V, and Q after its last block.
//
// Bound. At head size 128 the exponentials take as long as the products, and at 64 twice as long.
// So a score costs only a conversion, a multiply-add, an exponential, half a maximum and half a
// rounding: the tensor cores sum the weights, and most blocks need no rescaling.
#pragma once

#include "core/status.h"
#include "gpu/fp8_params.h"
#include "hopper/fp8_consumer.h"
#include "hopper/fp8_producer.h"
#include "hopper/fp8_shared.h"
#include "ptx/driver.h"
#include "ptx/thread.h"
#include "tile/registers.h"

namespace attentile::gpu::hopper {

template <class Config>
ATTENTILE_KERNEL(Config::kThreads)
void attention_fp8(const ATTENTILE_GRID_CONSTANT Fp8Params params) {
  auto& shared = ptx::shared_storage<Fp8Shared<Config>>();
  const int warp = tile::warp_index();
  if (warp == 0 && ptx::elect_one()) shared.init_barriers();
  ptx::sync_block();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  if (warp < 4) {
    ptx::shrink_registers<Config::kProducerRegisters>();
    Fp8Producer<Config> producer(params, shared);
    if (warp == 0) {
      producer.schedule();
    } else if (warp == 1) {
      producer.load_queries_and_keys();
    } else if (warp == 2) {
      producer.load_values();
    }
  } else {
    ptx::grow_registers<Config::kConsumerRegisters>();
    Fp8Consumer<Config>(params, shared, warp - 4).run();
  }
}

template <class Config>
Status launch_fp8(ptx::Launch launch, const Fp8Params& params) {
  static_assert(sizeof(Fp8Shared<Config>) <= kMostSharedBytes);
  launch.threads = Config::kThreads;
  launch.shared_bytes = sizeof(Fp8Shared<Config>);
  return ptx::launch<attention_fp8<Config>>(launch, params);
}

}  // namespace attentile::gpu::hopper
