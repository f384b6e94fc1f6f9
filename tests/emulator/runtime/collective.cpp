#include "runtime/collective.h"

#include <cstring>

#include "ptx/reduce.h"
#include "ptx/thread.h"
#include "runtime/fault.h"

namespace attentile::emulator {
namespace {

void open_if_full(Cluster& cluster, NamedBarrier& barrier) {
  if (barrier.arrived_threads < barrier.expected_threads) return;
  for (Warp* warp : barrier.waiters) cluster.wake(*warp, kAllLanes);
  barrier.waiters.clear();
  barrier.arrived_threads = 0;
}

// Counts a gathered warp in.
NamedBarrier& arrive(Block& block, int id, int threads) {
  if (id < 1 || id > 15) fault("a named barrier's id is %d; it must be 1 to 15", id);
  if (threads < 1 || threads % kWarpLanes != 0 || threads > std::ssize(block.threads)) {
    fault("named barrier %d counts %d threads; it takes whole warps of the block", id, threads);
  }
  NamedBarrier& barrier = block.named_barriers[id];
  if (barrier.arrived_threads > 0 && barrier.expected_threads != threads) {
    fault("named barrier %d is given %d threads here, but %d by a warp that came earlier", id,
          threads, barrier.expected_threads);
  }
  barrier.expected_threads = threads;
  barrier.arrived_threads += kWarpLanes;
  return barrier;
}

void require_warpgroup(const Thread& self) {
  if (self.index / kWarpgroupThreads >= std::ssize(self.block->tensor_cores)) {
    fault("setmaxnreg needs a whole warpgroup");
  }
}

}  // namespace

bool gather(Thread& self, const char* instruction, void* operands) {
  Warp& warp = *self.warp;
  if (warp.live != kAllLanes) {
    fault("%s needs all 32 lanes, but lanes 0x%08x have exited", instruction, ~warp.live);
  }
  if (warp.gathered != 0 && warp.collective != instruction &&
      std::strcmp(warp.collective, instruction) != 0) {
    fault("is at %s while other lanes of its warp are at %s", instruction, warp.collective);
  }
  warp.collective = instruction;
  warp.operands[self.lane()] = operands;
  warp.gathered |= self.lane_bit();
  if (warp.gathered == kAllLanes) {
    warp.gathered = 0;
    return true;
  }
  self.cluster->suspend(self, {.instruction = instruction});
  return false;
}

void open_block_barrier_if_full(Cluster& cluster, Block& block) {
  NamedBarrier& barrier = block.named_barriers[0];
  barrier.expected_threads = block.live_warps * kWarpLanes;
  open_if_full(cluster, barrier);
}

uint64_t shuffle(uint64_t bits, int source_lane) {
  struct {
    uint64_t given;
    int source;
    uint64_t taken;
  } mine{bits, source_lane & (kWarpLanes - 1), 0};
  collective("shuffle", mine, [](auto of) {
    for (int lane = 0; lane < kWarpLanes; ++lane) of(lane).taken = of(of(lane).source).given;
  });
  return mine.taken;
}

void shrink_registers(int registers) {
  Thread& self = this_thread();
  if (!gather(self, "shrink_registers")) return;
  require_warpgroup(self);
  Warp& warp = *self.warp;
  Block& block = *self.block;
  if (registers > warp.registers)
    fault("shrink_registers from %d to %d", warp.registers, registers);
  block.spare_registers += warp.registers - registers;
  warp.registers = registers;
  for (Thread* waiter : block.register_waiters) self.cluster->wake(*waiter);
  block.register_waiters.clear();
  self.cluster->wake(warp, ~self.lane_bit());
}

void grow_registers(int registers) {
  Thread& self = this_thread();
  if (!gather(self, "grow_registers")) return;
  require_warpgroup(self);
  Warp& warp = *self.warp;
  Block& block = *self.block;
  // At the ceiling of 256, what a thread really starts with is the compiler's choice.
  if (registers < warp.registers && warp.registers < 256) {
    fault("grow_registers from %d to %d", warp.registers, registers);
  }
  while (block.spare_registers < registers - warp.registers) {
    block.register_waiters.push_back(&self);
    self.cluster->suspend(self, {.instruction = "grow_registers"});
  }
  block.spare_registers -= registers - warp.registers;
  warp.registers = registers;
  self.cluster->wake(warp, ~self.lane_bit());
}

}  // namespace attentile::emulator

namespace attentile::ptx {

using namespace emulator;

uint32_t ballot(bool vote) {
  uint32_t word = vote ? 1 : 0;
  collective("ballot", word, [](auto of) {
    uint32_t votes = 0;
    for (int lane = 0; lane < kWarpLanes; ++lane) votes |= of(lane) << lane;
    for (int lane = 0; lane < kWarpLanes; ++lane) of(lane) = votes;
  });
  return word;
}

int32_t warp_sum(int32_t value) {
  collective("warp_sum", value, [](auto of) {
    uint32_t sum = 0;
    for (int lane = 0; lane < kWarpLanes; ++lane) sum += of(lane);
    for (int lane = 0; lane < kWarpLanes; ++lane) of(lane) = static_cast<int32_t>(sum);
  });
  return value;
}

bool elect_one() {
  bool elected = false;
  collective("elect_one", elected, [](auto of) { of(0) = true; });
  return elected;
}

void sync_warp() {
  Thread& self = this_thread();
  if (gather(self, "sync_warp")) self.cluster->wake(*self.warp, ~self.lane_bit());
}

void sync_block() {
  Thread& self = this_thread();
  if (!gather(self, "sync_block")) return;
  NamedBarrier& barrier = self.block->named_barriers[0];
  barrier.arrived_threads += kWarpLanes;
  barrier.waiters.push_back(self.warp);
  open_block_barrier_if_full(*self.cluster, *self.block);
  self.cluster->suspend(self, {.instruction = "sync_block"});
}

void sync_cluster() { this_thread().cluster->sync(this_thread()); }

void named_barrier_sync(int id, int threads) {
  Thread& self = this_thread();
  if (!gather(self, "named_barrier_sync")) return;
  NamedBarrier& barrier = arrive(*self.block, id, threads);
  barrier.waiters.push_back(self.warp);
  open_if_full(*self.cluster, barrier);
  self.cluster->suspend(self, {.instruction = "named_barrier_sync"});
}

void named_barrier_arrive(int id, int threads) {
  Thread& self = this_thread();
  if (!gather(self, "named_barrier_arrive")) return;
  open_if_full(*self.cluster, arrive(*self.block, id, threads));
  // The whole warp yields, so that those it released may overtake it.
  self.warp->yielded = kAllLanes;
  self.cluster->yield(self);
}

}  // namespace attentile::ptx
