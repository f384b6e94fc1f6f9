// cp.async. A thread's copies land in order, when an arrival or a wait needs them.
#include "ptx/async_copy.h"

#include <array>
#include <bit>
#include <cstring>
#include <memory>

#include "ptx/partial_copy.h"
#include "runtime/cluster.h"
#include "runtime/fault.h"

namespace attentile::emulator {
namespace {

void land(SharedMemory& shared, const ChunkCopy& copy) {
  shared.settle_fence();  // an earlier fence must not cover this write
  std::memset(shared.data() + copy.offset, 0, kChunkBytes);
  if (copy.bytes > 0) std::memcpy(shared.data() + copy.offset, copy.source, copy.bytes);
}

int64_t copies_started(const Thread& thread) {
  return thread.copies_landed + std::ssize(thread.copies);
}

void land_until(Thread& thread, int64_t end) {
  const int64_t count = end - thread.copies_landed;
  if (count <= 0) return;
  for (int64_t i = 0; i < count; ++i) land(thread.block->shared, thread.copies[i]);
  thread.copies.erase(thread.copies.begin(), thread.copies.begin() + count);
  thread.copies_landed = end;
  thread.block->chunk_copies_in_flight -= count;
}

}  // namespace

// Ends in its lanes' arrivals on a barrier or, with none, in the end of their waits. Lanes share
// one, since the choice among work in flight takes time for each piece.
class Landing final : public AsyncWork {
 public:
  Landing(Warp& warp, MbarrierState* barrier) : warp_(warp), barrier_(barrier) {}

  static void join(Thread& self, MbarrierState* barrier) {
    Landing*& latest = self.warp->latest_landing;
    if (latest == nullptr || latest->barrier_ != barrier ||
        (latest->lanes_ & self.lane_bit()) != 0) {
      auto landing = std::make_unique<Landing>(*self.warp, barrier);
      latest = landing.get();
      self.cluster->defer(std::move(landing));
    }
    latest->lanes_ |= self.lane_bit();
    latest->ends_[self.lane()] = copies_started(self);
  }

  bool holds_up_a_thread() const override {
    return barrier_ == nullptr || !barrier_->waiters.empty();
  }

  void complete() override {
    if (warp_.latest_landing == this) warp_.latest_landing = nullptr;
    for (int lane = 0; lane < kWarpLanes; ++lane) {
      if ((lanes_ >> lane & 1U) == 0) continue;
      land_until(warp_.threads[lane], ends_[lane]);
      if (barrier_ != nullptr) barrier_->arrive();
    }
    if (barrier_ == nullptr) warp_.threads->cluster->wake(warp_, lanes_);
  }

 private:
  Warp& warp_;
  MbarrierState* barrier_;
  uint32_t lanes_ = 0;
  std::array<int64_t, kWarpLanes> ends_{};
};

}  // namespace attentile::emulator

namespace attentile::ptx {

using namespace emulator;

void copy_async(void* shared, uintptr_t global, bool exists) {
  copy_async_first(shared, global, exists ? kChunkBytes : 0);
}

void copy_async_first(void* shared, uintptr_t global, uint32_t bytes) {
  if (bytes > kChunkBytes) fault("copy_async reads %u bytes; it takes up to 16", bytes);
  Thread& self = this_thread();
  Block& block = *self.block;
  if (self.cluster->launch().overlaps_previous && !block.waited_for_previous_kernel) {
    fault("copy_async comes before wait_for_previous_kernel");
  }
  const auto* source = std::bit_cast<const std::byte*>(global);
  if (global % kChunkBytes != 0 || (bytes > 0 && global == 0)) {
    fault("copy_async reads from %p; it must be a multiple of 16, and not null",
          static_cast<const void*>(source));
  }
  const ChunkCopy copy{source, bytes,
                       block.shared.offset_of(shared, kChunkBytes, kChunkBytes, "copy_async")};
  block.shared.poison_chunk(copy.offset);
  if (self.copies.empty() && self.cluster->chance().completes_early()) {
    land(block.shared, copy);
  } else {
    self.copies.push_back(copy);
    ++block.chunk_copies_in_flight;
  }
}

void arrive_after_copies(Mbarrier& barrier) {
  Thread& self = this_thread();
  if (self.cluster->chance().completes_early()) {
    land_until(self, copies_started(self));
    mbarrier_arrive(barrier);
  } else {
    Landing::join(self, &find_mbarrier(*self.block, barrier));
  }
}

void wait_for_copies() {
  Thread& self = this_thread();
  if (self.copies.empty()) return;
  Landing::join(self, nullptr);
  self.cluster->suspend(self, {.instruction = "wait_for_copies"});
}

}  // namespace attentile::ptx
