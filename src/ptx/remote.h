// Reading the shared memory of a cluster's other blocks.
#pragma once

#include <cstdint>

#include "ptx/thread.h"

namespace attentile::ptx {

// The word at the same place in the block of that rank, which must not have exited.
ATTENTILE_DEVICE uint32_t load_remote(const uint32_t& word, int rank) {
  uint32_t value = 0;
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %1, %2;"
      "  ld.shared::cluster.u32 %0, [remote]; }"
      : "=r"(value)
      : "r"(shared_address(&word)), "r"(rank)
      : "memory");
  return value;
}

// A sync_cluster that orders only each block's writes to its own shared memory, and so does not
// wait for a fence across the whole card.
ATTENTILE_DEVICE void share_with_cluster() {
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;\n"
      "barrier.cluster.arrive.relaxed;\n"
      "barrier.cluster.wait;" ::
          : "memory");
}

}  // namespace attentile::ptx
