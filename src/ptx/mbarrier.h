// Barriers in shared memory. A phase ends when its arrivals and its expected bytes have all come.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "ptx/thread.h"

namespace attentile::ptx {

struct Mbarrier {
  uint64_t state;
};

// racecheck orders a lane's accesses only by its own arrivals, and not by those of the lane that
// stands for its warp. So in a build for it, an arrival has 32 parts, and each lane can make one.
#ifdef ATTENTILE_RACECHECK
inline constexpr uint32_t kArrivalParts = 32;
#else
inline constexpr uint32_t kArrivalParts = 1;
#endif

// Comes before an instruction that makes only one part of a thread's arrival.
ATTENTILE_DEVICE void arrive_with_other_parts([[maybe_unused]] Mbarrier& barrier) {
  if constexpr (kArrivalParts > 1) {
    cuda::ptx::mbarrier_arrive_no_complete(&barrier.state, kArrivalParts - 1);
  }
}

ATTENTILE_DEVICE void mbarrier_init(Mbarrier& barrier, uint32_t arrivals) {
  cuda::ptx::mbarrier_init(&barrier.state, arrivals * kArrivalParts);
}

// Follows the inits, before the block or cluster syncs.
ATTENTILE_DEVICE void fence_mbarrier_init() {
#ifndef ATTENTILE_BEFORE_HOPPER
  cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
#endif
}

ATTENTILE_DEVICE void mbarrier_arrive(Mbarrier& barrier) {
  arrive_with_other_parts(barrier);
  cuda::ptx::mbarrier_arrive(&barrier.state);
}

// The whole warp makes `arrivals` together, which publish what any of its lanes has done.
ATTENTILE_DEVICE void mbarrier_arrive_as_warp(Mbarrier& barrier, int arrivals = 1) {
  sync_warp();
  if (kArrivalParts == 1 && !elect_one()) return;
  for (int arrival = 0; arrival < arrivals; ++arrival) cuda::ptx::mbarrier_arrive(&barrier.state);
}

ATTENTILE_DEVICE void mbarrier_arrive_expecting(Mbarrier& barrier, uint32_t bytes) {
#ifdef ATTENTILE_BEFORE_HOPPER
  __trap();
#else
  arrive_with_other_parts(barrier);
  cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta,
                                       cuda::ptx::space_shared, &barrier.state, bytes);
#endif
}

// Arrives on the barrier at the same place in another block of the cluster.
ATTENTILE_DEVICE void mbarrier_arrive_remote(Mbarrier& barrier, int rank) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      "  mbarrier.arrive.shared::cluster.b64 _, [remote], %2; }" ::"r"(shared_address(&barrier)),
      "r"(rank), "n"(kArrivalParts)
      : "memory");
}

// Whether mbarrier_wait would return at once. The whole warp calls this, and agrees.
ATTENTILE_DEVICE bool mbarrier_test(Mbarrier& barrier, uint32_t parity) {
  return any_lane(cuda::ptx::mbarrier_test_wait_parity(&barrier.state, parity));
}

// Waits until the current phase's parity differs from `parity`. A new barrier's is 0.
ATTENTILE_DEVICE void mbarrier_wait(Mbarrier& barrier, uint32_t parity) {
#ifdef ATTENTILE_BEFORE_HOPPER
  // Without the sleep, waiting warps would take the working ones' issue slots.
  asm volatile(
      "{ .reg .pred done;\n"
      "retry: mbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n"
      "@!done nanosleep.u32 32;\n"
      "@!done bra retry; }" ::"r"(shared_address(&barrier)),
      "r"(parity)
      : "memory");
#else
  // The loop is inside the asm so that the compiler sees no divergence.
  asm volatile(
      "{ .reg .pred done;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra retry; }" ::"r"(shared_address(&barrier)),
      "r"(parity)
      : "memory");
#endif
}

// The same for a lone lane, which would otherwise poll without pause.
ATTENTILE_DEVICE void mbarrier_wait_idly(Mbarrier& barrier, uint32_t parity) {
#ifdef ATTENTILE_BEFORE_HOPPER
  while (!cuda::ptx::mbarrier_test_wait_parity(&barrier.state, parity)) __nanosleep(256);
#else
  while (!cuda::ptx::mbarrier_try_wait_parity(&barrier.state, parity)) __nanosleep(256);
#endif
}

// Orders this thread's ordinary shared-memory writes before later wgmma and TMA accesses.
ATTENTILE_DEVICE void fence_async_proxy() {
#ifndef ATTENTILE_BEFORE_HOPPER
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
#endif
}

}  // namespace attentile::ptx
