// The backward pass of sparse attention on the CPU: the plan, and the kernel that each instruction
// set has a copy of.
#pragma once

#include <cstdint>

#include "core/sparse_backward.h"
#include "cpu/sparse.h"

namespace attentile::cpu {

SparseBackwardPlan::Planner plan_sparse_backward;

// A thread's memory. All but the rows and the keys have a strip's heads side by side.
struct alignas(64) SparseBackwardScratch {
  static constexpr int32_t kChannels = SparseScratch::kChannels;

  float queries[kChannels * kSparseHeads];
  float d_outs[kLatentChannels * kSparseHeads];
  float d_queries[kChannels * kSparseHeads];
  float query_rows[kSparseHeads * kChannels];
  float d_out_rows[kSparseHeads * kLatentChannels];
  float weights[kSparseKeys * kSparseHeads];
  float d_scores[kSparseKeys * kSparseHeads];
  float keys[kSparseKeys * kChannels];
};

// What one token leaves for the gradients that tokens share.
struct TokenTerms {
  int32_t count;   // of its entries that name a slot
  int32_t* slots;  // of those
  float* terms;    // [entry][head_dim], with room for whole blocks of kSparseKeys
  float* d_sinks;  // [head]
};

// Writes the token's d_q, and fills in `terms`.
using SparseBackwardKernel = void(const SparseBackwardCall& call, TokenPlace token,
                                  TokenTerms& terms, SparseBackwardScratch& scratch);

namespace baseline {
SparseBackwardKernel differentiate_sparse;
}

namespace avx2 {
SparseBackwardKernel differentiate_sparse;
}

namespace avx512 {
SparseBackwardKernel differentiate_sparse;
}

}  // namespace attentile::cpu
