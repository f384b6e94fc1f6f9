// Asynchronous copies of 16 bytes from global to shared memory, each thread its own. They write as
// ordinary stores do, so a wgmma reads them only after a fence_async_proxy.
#pragma once

#include <cstdint>

#include "ptx/host_types.h"
#include "ptx/mbarrier.h"
#include "ptx/thread.h"

namespace attentile::ptx {

// Both addresses are multiples of 16. Unless `exists`, it reads nothing and writes zeros.
ATTENTILE_DEVICE void copy_async(void* shared, uintptr_t global, bool exists) {
  asm volatile(
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
      "l"(global), "r"(exists ? 16 : 0)
      : "memory");
}

// An Eviction, as the card at hand encodes it.
struct CachePolicy {
  uint64_t bits;
};

ATTENTILE_DEVICE CachePolicy cache_policy(Eviction eviction) {
  CachePolicy policy{};
  if (eviction == Eviction::kFirst) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy.bits));
  } else if (eviction == Eviction::kLast) {
    asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy.bits));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy.bits));
  }
  return policy;
}

// ptxas 13.0 can turn this into an illegal instruction, so test_machine_code.py checks each kernel
// that uses it.
ATTENTILE_DEVICE void copy_async(void* shared, uintptr_t global, bool exists, CachePolicy policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(
                   shared_address(shared)),
               "l"(global), "r"(exists ? 16 : 0), "l"(policy.bits)
               : "memory");
}

// One of the barrier's expected arrivals, made when all of this thread's copies so far have landed.
ATTENTILE_DEVICE void arrive_after_copies(Mbarrier& barrier) {
  arrive_with_other_parts(barrier);
  asm volatile(
      "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier))
      : "memory");
}

// Waits for this thread's copies.
ATTENTILE_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A hint about the 128 bytes around a valid address. It may come before wait_for_previous_kernel.
ATTENTILE_DEVICE void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

}  // namespace attentile::ptx
