// Accesses to global memory that tell L2 how readily to give their lines up. Each has its
// condition inside, for the reason in ptx/global.h.
#pragma once

#include <bit>
#include <cstdint>

#include "ptx/host_types.h"
#include "ptx/thread.h"

namespace attentile::ptx {

// As in ptx/async_copy.h.
ATTENTILE_DEVICE void copy_async(void* shared, uintptr_t global, bool exists, Eviction eviction) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.b32 absent, %2, 0;\n"
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, absent, %3; }" ::"r"(
          shared_address(shared)),
      "l"(global), "r"(static_cast<int>(exists)), "l"(static_cast<uint64_t>(eviction))
      : "memory");
}

// `global` is a multiple of 16. Unless `exists`, it reads nothing and gives zeros.
ATTENTILE_DEVICE void load_if(bool exists, uint32_t (&words)[4], uintptr_t global,
                              Eviction eviction) {
  words[0] = words[1] = words[2] = words[3] = 0;
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %4, 0;\n"
      "@p ld.relaxed.cta.global.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%5], %6; }"
      : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
      : "r"(static_cast<int>(exists)), "l"(global), "l"(static_cast<uint64_t>(eviction))
      : "memory");
}

template <class Word>
ATTENTILE_DEVICE Word load_or(Word otherwise, bool exists, uintptr_t global, Eviction eviction) {
  auto bits = std::bit_cast<uint32_t>(otherwise);
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.relaxed.cta.global.L2::cache_hint.b32 %0, [%2], %3; }"
      : "+r"(bits)
      : "r"(static_cast<int>(exists)), "l"(global), "l"(static_cast<uint64_t>(eviction))
      : "memory");
  return std::bit_cast<Word>(bits);
}

// `target` is aligned to 16 bytes.
ATTENTILE_DEVICE void store_if(bool condition, void* target, const uint32_t (&words)[4],
                               Eviction eviction) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0;\n"
      "@p st.global.L2::cache_hint.v4.b32 [%1], {%2, %3, %4, %5}, %6; }" ::"r"(
          static_cast<int>(condition)),
      "l"(target), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]),
      "l"(static_cast<uint64_t>(eviction)));
}

// A hint about valid bytes, whose address and count are multiples of 16. It may come before
// wait_for_previous_kernel. A warp's lanes take turns at it.
ATTENTILE_DEVICE void prefetch_if(bool exists, uintptr_t global, uint32_t bytes,
                                  Eviction eviction) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0;\n"
      "@p cp.async.bulk.prefetch.L2.global.L2::cache_hint [%1], %2, %3; }" ::"r"(
          static_cast<int>(exists)),
      "l"(global), "r"(bytes), "l"(static_cast<uint64_t>(eviction)));
}

ATTENTILE_DEVICE void prefetch_line_if(bool exists, uintptr_t global) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p prefetch.global.L2 [%1]; }" ::"r"(
                   static_cast<int>(exists)),
               "l"(global));
}

}  // namespace attentile::ptx
