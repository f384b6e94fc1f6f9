// The emulated src/ptx/async_copy.h.
#pragma once

#include <cstdint>

#include "ptx/host_types.h"
#include "ptx/mbarrier.h"
#include "ptx/thread.h"

namespace attentile::ptx {

void copy_async(void* shared, uintptr_t global, bool exists);

struct CachePolicy {};
inline CachePolicy cache_policy(Eviction /*eviction*/) { return {}; }
inline void copy_async(void* shared, uintptr_t global, bool exists, CachePolicy /*policy*/) {
  copy_async(shared, global, exists);
}

void arrive_after_copies(Mbarrier& barrier);
void wait_for_copies();
inline void prefetch_to_l2(const void* /*global*/) {}

}  // namespace attentile::ptx
