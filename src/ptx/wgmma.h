// Asynchronous warpgroup products: sums[64 × N] (+)= A[64 × 16] · B[16 × N], with N = 2 kSums.
//
// Warp w of the warpgroup holds rows 16 w to 16 w + 15. Sum i of lane l is row
// l / 4 + 8 (i / 2 % 2), column 8 (i / 4) + 2 (l % 4) + i % 2. Word i of a register A operand is
// laid out as sums 2 i and 2 i + 1 are. Shared operands are given by descriptors (tile/shared.h);
// B is contiguous along the contraction, or along N if kTransposedB.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/numeric.h"
#include "ptx/thread.h"
#include "ptx/wgmma_operands.h"

namespace attentile::ptx {

template <class Element, bool kTransposedB, int kSums>
ATTENTILE_DEVICE void wgmma(float (&sums)[kSums], uint64_t a, uint64_t b, bool accumulate) {
  ATTENTILE_WGMMA_ANY_SHAPE(ATTENTILE_A_SHARED, "l"(a))
}

// A is contiguous along M, and B along N.
template <class Element, int kSums>
ATTENTILE_DEVICE void wgmma_transposed(float (&sums)[kSums], uint64_t a, uint64_t b,
                                       bool accumulate) {
  constexpr bool kTransposedB = true;
  ATTENTILE_WGMMA_ANY_SHAPE(ATTENTILE_A_SHARED_LIKE_B, "l"(a))
}

template <class Element, bool kTransposedB, int kSums>
ATTENTILE_DEVICE void wgmma(float (&sums)[kSums], const uint32_t (&a)[4], uint64_t b,
                            bool accumulate){
    ATTENTILE_WGMMA_ANY_SHAPE(ATTENTILE_A_REGISTERS, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))}

// Comes between ordinary accesses to registers and the products that use them.
ATTENTILE_DEVICE void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

ATTENTILE_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most kPending committed groups are unfinished.
template <int kPending>
ATTENTILE_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Emits nothing, but stops the compiler moving a register's uses across a fence or a wait.
ATTENTILE_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
ATTENTILE_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

}  // namespace attentile::ptx
