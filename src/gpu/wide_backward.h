// The backward pass for head sizes over 256. Each launcher takes `launch.blocks` as the
// multiprocessors that it may use.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "core/status.h"
#include "gpu/backward_support.h"
#include "ptx/host_types.h"

namespace attentile::gpu {

struct WideStatisticsParams {
  BackwardRows rows;  // fewer than 2^31
  int32_t slab_tokens;
  int32_t heads;
  int32_t columns;  // at most 512
  attentile_input out;
  attentile_input lse;
  attentile_input d_out;
  attentile_input d_lse;  // may be null
};

// Writes every row's statistics.
Status launch_wide_statistics(ptx::Launch launch, attentile_dtype dtype,
                              const WideStatisticsParams& params);

// Writes the statistics, and then every row of d_q, d_k and d_v.
Status launch_wide_gradients(ptx::Launch launch, const BackwardCall& call);

}  // namespace attentile::gpu
