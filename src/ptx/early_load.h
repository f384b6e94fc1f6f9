// Loads from global memory that start where they are written. ptxas moves a plain load down to its
// first use, past any branch that waits for another load, but it leaves a relaxed one in place.
#pragma once

#include <cstdint>

#include "ptx/thread.h"

namespace attentile::ptx {

// `source` is aligned to the size of `words`.
ATTENTILE_DEVICE void load_early(const void* source, uint32_t (&words)[2]) {
  asm volatile("ld.relaxed.cta.global.v2.b32 {%0, %1}, [%2];"
               : "=r"(words[0]), "=r"(words[1])
               : "l"(source));
}

ATTENTILE_DEVICE void load_early(const void* source, uint32_t (&words)[4]) {
  asm volatile("ld.relaxed.cta.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(source));
}

// Likewise for bytes that are not read again, which then push nothing out of L1.
ATTENTILE_DEVICE void load_once(const void* source, uint32_t (&words)[2]) {
  asm volatile("ld.relaxed.cta.global.L1::no_allocate.v2.b32 {%0, %1}, [%2];"
               : "=r"(words[0]), "=r"(words[1])
               : "l"(source));
}

ATTENTILE_DEVICE void load_once(const void* source, uint32_t (&words)[4]) {
  asm volatile("ld.relaxed.cta.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(source));
}

}  // namespace attentile::ptx
