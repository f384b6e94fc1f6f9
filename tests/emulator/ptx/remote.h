// The emulated src/ptx/remote.h.
#pragma once

#include <cstdint>

#include "ptx/mbarrier.h"
#include "ptx/thread.h"

namespace attentile::ptx {

uint32_t load_remote(const uint32_t& word, int rank);
void copy_to_remote(const void* shared, uint32_t bytes, Mbarrier& barrier, int rank);
void store_to_remote(void* shared, const float (&values)[4], Mbarrier& barrier, int rank);
inline void share_with_cluster() { sync_cluster(); }

}  // namespace attentile::ptx
