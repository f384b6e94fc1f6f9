// Instructions that all 32 lanes of a warp execute together.
#pragma once

#include "runtime/cluster.h"
#include "runtime/machine.h"

namespace attentile::emulator {

// Leaves this lane's operands with its warp. The last lane to come gets true at once, and acts for
// all. The others get false once the warp has been woken.
bool gather(Thread& self, const char* instruction, void* operands = nullptr);

// Calls `perform` once for the warp, with a function from a lane to its operands.
template <class Operands, class Perform>
void collective(const char* instruction, Operands& operands, Perform perform) {
  Thread& self = this_thread();
  if (!gather(self, instruction, &operands)) return;
  Warp& warp = *self.warp;
  perform([&warp](int lane) -> Operands& { return *static_cast<Operands*>(warp.operands[lane]); });
  self.cluster->wake(warp, ~self.lane_bit());
}

// sync_block does not wait for warps that have exited, so an exit can open it.
void open_block_barrier_if_full(Cluster& cluster, Block& block);

}  // namespace attentile::emulator
