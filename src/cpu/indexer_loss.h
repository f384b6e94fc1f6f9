// The indexer's loss on the CPU: the plan, and the kernels that each instruction set has a copy of.
#pragma once

#include <cstdint>

#include "core/cache_formats.h"
#include "core/indexer_loss.h"

namespace attentile::cpu {

LossPlan::Planner plan_indexer_loss;

// A thread's memory.
struct alignas(64) LossScratch {
  static constexpr int32_t kHeads = 32;
  static constexpr int32_t kKeys = 48;
  static constexpr int32_t kChannels = kLatentChannels + kRopeChannels;

  // These have a strip's heads side by side.
  float queries[kChannels * kHeads];
  float query_gradients[kIndexChannels * kHeads];
  float dots[kKeys * kHeads];

  float keys[kKeys * kChannels];
  float query_rows[kHeads * kIndexChannels];
  float key_gradients[kKeys * kIndexChannels];
};

// The keys whose gradients one thread sums: every `owners`-th run of a block's length.
struct KeyShare {
  int32_t owner = 0;
  int32_t owners = 1;

  bool has(int32_t key) const { return key / LossScratch::kKeys % owners == owner; }
};

struct LossWork {
  const LossCall& call;
  attentile_dtype dtype;
  int32_t token;
  LossScratch& scratch;
};

struct LossKernels {
  // Writes the token's log masses and logits.
  void (*score)(const LossWork& work);
  // Writes the gradients of its queries and weights.
  void (*differentiate_queries)(const LossWork& work);
  // Adds its terms to FP32 [k_tokens, 128].
  void (*differentiate_keys)(const LossWork& work, KeyShare share, float* sums);
};

namespace baseline {
extern const LossKernels kLossKernels;
}

namespace avx2 {
extern const LossKernels kLossKernels;
}

namespace avx512 {
extern const LossKernels kLossKernels;
}

}  // namespace attentile::cpu
