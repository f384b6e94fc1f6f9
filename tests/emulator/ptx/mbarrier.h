// The emulated src/ptx/mbarrier.h.
#pragma once

#include <cstdint>

#include "ptx/thread.h"

namespace attentile::ptx {

struct Mbarrier {
  uint64_t state;
};

void mbarrier_init(Mbarrier& barrier, uint32_t arrivals);
void fence_mbarrier_init();
void mbarrier_arrive(Mbarrier& barrier);
inline void mbarrier_arrive_as_warp(Mbarrier& barrier, int arrivals = 1) {
  sync_warp();
  if (!elect_one()) return;
  for (int arrival = 0; arrival < arrivals; ++arrival) mbarrier_arrive(barrier);
}
void mbarrier_arrive_expecting(Mbarrier& barrier, uint32_t bytes);
void mbarrier_arrive_remote(Mbarrier& barrier, int rank);
bool mbarrier_test(Mbarrier& barrier, uint32_t parity);
void mbarrier_wait(Mbarrier& barrier, uint32_t parity);
inline void mbarrier_wait_idly(Mbarrier& barrier, uint32_t parity) {
  mbarrier_wait(barrier, parity);
}
void fence_async_proxy();

}  // namespace attentile::ptx
