#include "runtime/mbarrier.h"

#include <cstring>

#include "runtime/cluster.h"
#include "runtime/fault.h"

namespace attentile::emulator {
namespace {

// Plus its index in Block::mbarriers, this is the word of an initialised barrier.
constexpr uint64_t kTag = 0xBA221E2000000000;
constexpr int32_t kCountLimit = (1 << 20) - 1;

uint32_t offset_of(const ptx::Mbarrier& barrier) {
  return this_thread().block->shared.offset_of(&barrier, sizeof(barrier), 8, "an mbarrier");
}

void end_phase_if_complete(MbarrierState& barrier) {
  if (barrier.pending_arrivals != 0 || barrier.pending_bytes != 0) return;
  ++barrier.phase;
  barrier.pending_arrivals = barrier.arrivals;
  for (Thread* waiter : barrier.waiters) waiter->cluster->wake(*waiter);
  barrier.waiters.clear();
}

// Those whom an arrival releases get the chance to overtake the thread that made it.
void arrive_and_give_way(MbarrierState& barrier) {
  const uint32_t phase = barrier.phase;
  barrier.arrive();
  if (barrier.phase != phase) this_thread().cluster->yield(this_thread());
}

}  // namespace

void MbarrierState::arrive() {
  if (pending_arrivals == 0) {
    fault(
        "one arrival too many on the mbarrier at shared byte %u: phase %u has its %d, and lacks "
        "only %d bytes",
        offset, phase, arrivals, pending_bytes);
  }
  --pending_arrivals;
  end_phase_if_complete(*this);
}

void MbarrierState::receive(int32_t bytes) {
  pending_bytes -= bytes;
  end_phase_if_complete(*this);
}

MbarrierState& find_mbarrier(Block& block, const ptx::Mbarrier& barrier) {
  const uint32_t offset = offset_of(barrier);
  uint64_t word = 0;
  std::memcpy(&word, block.shared.data() + offset, sizeof(word));
  if (word - kTag >= block.mbarriers.size()) {
    fault("the mbarrier at shared byte %u of block %d is not initialised, or was overwritten",
          offset, block.index);
  }
  return block.mbarriers[word - kTag];
}

MbarrierState& mbarrier_in(Block& block, const ptx::Mbarrier& barrier, const char* user) {
  MbarrierState& state = find_mbarrier(block, barrier);
  if (!state.init_fenced) {
    fault("%s uses the mbarrier at shared byte %u with no fence_mbarrier_init after its init", user,
          state.offset);
  }
  return state;
}

}  // namespace attentile::emulator

namespace attentile::ptx {

using namespace emulator;

void mbarrier_init(Mbarrier& barrier, uint32_t arrivals) {
  if (arrivals < 1 || arrivals > kCountLimit) {
    fault("mbarrier_init is given %u arrivals; it takes 1 to %d", arrivals, kCountLimit);
  }
  auto& states = this_thread().block->mbarriers;
  MbarrierState& state = states.emplace_back();
  state.offset = offset_of(barrier);
  state.arrivals = state.pending_arrivals = static_cast<int32_t>(arrivals);
  barrier.state = kTag + states.size() - 1;
}

void fence_mbarrier_init() {
  for (MbarrierState& state : this_thread().block->mbarriers) state.init_fenced = true;
}

void mbarrier_arrive(Mbarrier& barrier) {
  arrive_and_give_way(find_mbarrier(*this_thread().block, barrier));
}

void mbarrier_arrive_expecting(Mbarrier& barrier, uint32_t bytes) {
  MbarrierState& state = find_mbarrier(*this_thread().block, barrier);
  if (int64_t{state.pending_bytes} + bytes > kCountLimit) {
    fault("an mbarrier is told to expect %u bytes; it counts to %d", bytes, kCountLimit);
  }
  state.pending_bytes += static_cast<int32_t>(bytes);
  arrive_and_give_way(state);
}

void mbarrier_arrive_remote(Mbarrier& barrier, int rank) {
  Block& block = this_thread().cluster->block_of_rank(rank, "a remote arrival");
  arrive_and_give_way(mbarrier_in(block, barrier, "a remote arrival"));
}

bool mbarrier_test(Mbarrier& barrier, uint32_t parity) {
  return any_lane(find_mbarrier(*this_thread().block, barrier).phase % 2 != parity);
}

void mbarrier_wait(Mbarrier& barrier, uint32_t parity) {
  if (parity > 1) fault("mbarrier_wait is given parity %u; it takes 0 or 1", parity);
  Thread& self = this_thread();
  MbarrierState& state = find_mbarrier(*self.block, barrier);
  // As on the chip, a thread that sleeps through two phases has missed both.
  while (state.phase % 2 == parity) {
    state.waiters.push_back(&self);
    self.cluster->suspend(self, {.instruction = "mbarrier_wait", .mbarrier = &state});
  }
}

void fence_async_proxy() {
  const Thread& self = this_thread();
  fence_mbarrier_init();
  self.block->shared.request_fence();
  if (self.warp->ready == 0) self.block->shared.settle_fence();
}

}  // namespace attentile::ptx
