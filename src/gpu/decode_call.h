// From a problem and its tensors to the parameters that all decode kernels share.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "core/splitting.h"
#include "gpu/decode_params.h"

namespace attentile::gpu {

inline constexpr int64_t kMostNarrowWidth = 256;

inline bool is_wide(const AttentionProblem& problem) {
  return has_latent_queries(problem) ||
         greater(problem.head_dim, problem.value_dim) > kMostNarrowWidth;
}

// Says how rows form units, and nothing yet of how their keys are shared out.
Splitting make_units(const AttentionProblem& problem, int tile_rows, int32_t most_queries);

Splitting with_lengths(Splitting splitting, const AttentionProblem& problem,
                       const AttentionTensors& tensors);

// Without tensor maps, a schedule or a workspace. `width` is the kernel's.
DecodeParams make_decode_params(const AttentionProblem& problem, const AttentionTensors& tensors,
                                const Splitting& splitting, int width);

}  // namespace attentile::gpu
