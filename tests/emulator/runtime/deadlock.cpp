#include "runtime/deadlock.h"

#include <algorithm>

#include "runtime/fault.h"

namespace attentile::emulator {
namespace {

std::string describe_wait(const Thread& thread) {
  const Warp& warp = *thread.warp;
  const Block& block = *thread.block;
  if ((warp.live & thread.lane_bit()) == 0) return "exited";
  if (const MbarrierState* barrier = thread.wait.mbarrier) {
    return format("mbarrier at shared byte %u, whose phase %u lacks %d of %d arrivals and %d bytes",
                  barrier->offset, barrier->phase, barrier->pending_arrivals, barrier->arrivals,
                  barrier->pending_bytes);
  }
  if ((warp.gathered & thread.lane_bit()) != 0) {
    return format("%s, for the rest of the warp", warp.collective);
  }
  for (size_t id = 0; id < block.named_barriers.size(); ++id) {
    const NamedBarrier& barrier = block.named_barriers[id];
    if (std::ranges::count(barrier.waiters, &warp) == 0) continue;
    return format("%s, barrier %zu, which has %d of %d threads", thread.wait.instruction, id,
                  barrier.arrived_threads, barrier.expected_threads);
  }
  if (std::ranges::count(block.register_waiters, &warp, &Thread::warp) > 0) {
    return format("grow_registers from %d, with too few in the block's pool", warp.registers);
  }
  return thread.wait.instruction;
}

}  // namespace

std::string describe_deadlock(const std::deque<Block>& blocks) {
  std::string report = "deadlock";
  for (const Block& block : blocks) {
    const std::vector<Thread>& threads = block.threads;
    for (size_t first = 0, end = 0; first < threads.size(); first = end) {
      const std::string wait = describe_wait(threads[first]);
      while (end < threads.size() && describe_wait(threads[end]) == wait) ++end;
      report +=
          format("\n  block %d, threads %zu-%zu: %s", block.index, first, end - 1, wait.c_str());
    }
  }
  return report;
}

}  // namespace attentile::emulator
