// Converts a query-side tensor from FP8 to 16 bits, or the other way.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "core/sequence.h"
#include "core/status.h"
#include "ptx/host_types.h"

namespace attentile::gpu::portable {

// Addresses and strides are multiples of 16 bytes, and `columns` of 8.
struct Conversion {
  attentile_input source;
  attentile_output target;
  attentile_dtype wide_dtype;
  int64_t slabs;  // 1 if packed
  int64_t tokens;
  int64_t heads;
  int64_t columns;
  int32_t batch;
  int32_t k_heads;
};

// Exact. If `products` is not null, it gets q_scale · k_scale, as a dense [batch, k_heads].
struct Widening : Conversion {
  attentile_input q_scale;
  attentile_input k_scale;
  float* products;
};

// Stores source · source_scale / target_scale, saturated. The scales are [batch, k_heads].
struct Narrowing : Conversion {
  attentile_input source_scale;
  attentile_input target_scale;
  const int32_t* cu_seqlens;
};

// `launch.blocks` is the multiprocessors to fill.
Status launch_widening(ptx::Launch launch, const Widening& params);
Status launch_narrowing(ptx::Launch launch, const Narrowing& params);

}  // namespace attentile::gpu::portable
