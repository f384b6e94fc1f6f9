// Reaching the shared memory of a cluster's other blocks. A card without clusters never gets here.
#pragma once

#include <cstdint>

#include "ptx/mbarrier.h"
#include "ptx/thread.h"

namespace attentile::ptx {

// The word at the same place in the block of that rank, which must not have exited.
ATTENTILE_DEVICE uint32_t load_remote(const uint32_t& word, int rank) {
#ifdef ATTENTILE_BEFORE_HOPPER
  __trap();
  return word + rank;
#else
  uint32_t value = 0;
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %1, %2;"
      "  ld.shared::cluster.u32 %0, [remote]; }"
      : "=r"(value)
      : "r"(shared_address(&word)), "r"(rank)
      : "memory");
  return value;
#endif
}

// Starts a bulk copy of this block's bytes to the same place in the block of that rank, whose own
// barrier counts them. They are fenced, aligned to 16, and stay as they are until they have landed.
ATTENTILE_DEVICE void copy_to_remote(const void* shared, uint32_t bytes, Mbarrier& barrier,
                                     int rank) {
  asm volatile(
      "{ .reg .b32 target, barrier;\n"
      "mapa.shared::cluster.u32 target, %0, %3; mapa.shared::cluster.u32 barrier, %2, %3;\n"
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
      " [target], [%0], %1, [barrier]; }" ::"r"(shared_address(shared)),
      "r"(bytes), "r"(shared_address(&barrier)), "r"(rank)
      : "memory");
}

// Writes 16 aligned bytes at that place in the block of that rank, whose own barrier counts them.
ATTENTILE_DEVICE void store_to_remote(void* shared, const float (&values)[4], Mbarrier& barrier,
                                      int rank) {
#ifdef ATTENTILE_BEFORE_HOPPER
  __trap();
#else
  asm volatile(
      "{ .reg .b32 target, barrier;\n"
      "mapa.shared::cluster.u32 target, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;\n"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [target], {%3, %4, %5, %6}, [barrier]; }" ::"r"(shared_address(shared)),
      "r"(shared_address(&barrier)), "r"(rank), "f"(values[0]), "f"(values[1]), "f"(values[2]),
      "f"(values[3])
      : "memory");
#endif
}

// A sync_cluster that orders only each block's writes to its own shared memory, and so does not
// wait for a fence across the whole card.
ATTENTILE_DEVICE void share_with_cluster() {
#ifdef ATTENTILE_BEFORE_HOPPER
  __trap();
#else
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;\n"
      "barrier.cluster.arrive.relaxed;\n"
      "barrier.cluster.wait;" ::
          : "memory");
#endif
}

}  // namespace attentile::ptx
