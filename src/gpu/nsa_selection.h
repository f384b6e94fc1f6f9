// NSA's selection attention, and its d_q: one persistent block for each multiprocessor. A work is
// a few neighbouring tokens with their GQA group, and it loads a block that several list only once.
//
// Roles. Warp 0 schedules and loads (nsa_walk.h). Each other warp holds 16 rows, which at the
// paper's sizes are one token, and passes over the blocks that its tokens do not list
// (nsa_consumers.h). That is why the products are mma.sync: a wgmma would bind 64 rows together.
//
// Memory. A ring of spans of 64 keys fills shared memory. Registers set the number of tokens.
//
// Barriers. Every warp releases every stage. A work ends with the stage that announces the next.
//
// Bound. L2's bandwidth, unless neighbouring tokens list mostly the same blocks.
#pragma once

#include "gpu/device.h"
#include "gpu/nsa_consumers.h"
#include "gpu/nsa_params.h"
#include "gpu/nsa_walk.h"
#include "ptx/driver.h"
#include "ptx/thread.h"

namespace attentile::gpu {

template <class Consumer>
inline constexpr int kSelectionThreads = (1 + Consumer::kWarps) * tile::kWarpThreads;

template <class Shape, class Consumer>
ATTENTILE_KERNEL(kSelectionThreads<Consumer>)
void nsa_selection(const ATTENTILE_GRID_CONSTANT SelectionParams params) {
  auto& shared = ptx::shared_storage<SelectionShared<Shape>>();
  const int warp = tile::warp_index();
  if (warp == 0 && ptx::elect_one()) {
    shared.pipeline.init(Consumer::kWarps, step_arrivals<Shape>(params));
    ptx::fence_mbarrier_init();
  }
  ptx::sync_block();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (warp == 0) {
    SelectionWalk<Shape>(params, shared).run();
  } else {
    Consumer(params, shared, warp - 1).run();
  }
}

template <bool kHopper, bool kMakesDq>
Status launch_selection_on(ptx::Launch launch, NsaVariant variant, const SelectionParams& params) {
  return variant.dispatch<kHopper>([&]<class Shape>(Shape) {
    using Consumer =
        std::conditional_t<kMakesDq, SelectionQueryGradient<Shape>, SelectionOutput<Shape>>;
    static_assert(sizeof(SelectionShared<Shape>) <=
                  (kHopper ? kMostSharedBytes : kLeastSharedBytes));
    launch.threads = kSelectionThreads<Consumer>;
    launch.shared_bytes = sizeof(SelectionShared<Shape>);
    return ptx::launch<nsa_selection<Shape, Consumer>>(launch, params);
  });
}

}  // namespace attentile::gpu
