// A thread to a chunk of a row. Both kernels are bound by memory.
#include <cstdint>

#include "core/key_source.h"
#include "portable/chunk.h"
#include "portable/convert.h"
#include "portable/grid.h"
#include "ptx/driver.h"
#include "ptx/thread.h"
#include "tile/fp8.h"

namespace attentile::gpu::portable {
namespace {

struct Place {
  int32_t slab;
  int32_t token;
  int32_t head;
  int32_t column;

  template <class Tensor>
  ATTENTILE_DEVICE int64_t in(const Tensor& tensor) const {
    return offset_of(tensor.strides, slab, token, head) + column;
  }
};

constexpr int64_t chunk_count(const Conversion& shape) {
  return shape.slabs * shape.tokens * shape.heads * shape.columns / kWideChunk;
}

template <class Visit>
ATTENTILE_DEVICE void for_each_chunk(const Conversion& shape, Visit visit) {
  for (int64_t chunk = grid_thread(); chunk < chunk_count(shape); chunk += grid_threads()) {
    int64_t rest = chunk * kWideChunk;
    const auto take = [&](int64_t extent) {
      const auto index = static_cast<int32_t>(rest % extent);
      rest /= extent;
      return index;
    };
    const int32_t column = take(shape.columns);
    const int32_t head = take(shape.heads);
    const int32_t token = take(shape.tokens);
    visit(Place{static_cast<int32_t>(rest), token, head, column});
  }
}

template <class Wide>
ATTENTILE_KERNEL(kMultiprocessorThreads)
void widen_rows(const ATTENTILE_GRID_CONSTANT Widening params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for_each_chunk(params, [&](Place place) {
    const auto bytes = load_chunk<uint32_t, 2>(params.source.data, place.in(params.source) / 4);
    Chunk<uint32_t, 4> wide;
    tile::widen<Wide, tile::Pairing::kAdjacent>(bytes.at[0], wide.at[0], wide.at[1]);
    tile::widen<Wide, tile::Pairing::kAdjacent>(bytes.at[1], wide.at[2], wide.at[3]);
    store_chunk(params.target.data, place.in(params.target) / 2, wide);
  });
  if (params.products == nullptr) return;
  for (int64_t i = grid_thread(); i < int64_t{params.batch} * params.k_heads; i += grid_threads()) {
    const auto batch = static_cast<int32_t>(i / params.k_heads);
    const auto head = static_cast<int32_t>(i % params.k_heads);
    params.products[i] =
        cache_scale(params.q_scale, batch, head) * cache_scale(params.k_scale, batch, head);
  }
}

// Any offsets give some sequence. A token that none uses holds zeros, whatever its scale.
ATTENTILE_DEVICE int32_t sequence_of(const Narrowing& params, Place place) {
  if (params.cu_seqlens == nullptr) return place.slab;
  const bool is_shared =
      (params.source_scale.strides.batch | params.target_scale.strides.batch) == 0;
  Range candidates{0, is_shared ? 1 : params.batch};
  while (candidates.size() > 1) {
    const int32_t middle = (candidates.begin + candidates.end) / 2;
    if (params.cu_seqlens[middle] <= place.token) {
      candidates.begin = middle;
    } else {
      candidates.end = middle;
    }
  }
  return candidates.begin;
}

template <class Wide>
ATTENTILE_KERNEL(kMultiprocessorThreads)
void narrow_rows(const ATTENTILE_GRID_CONSTANT Narrowing params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const auto group = static_cast<int32_t>(params.heads / params.k_heads);
  for_each_chunk(params, [&](Place place) {
    const int32_t sequence = sequence_of(params, place);
    const auto scale = [&](const attentile_input& scales) {
      return params.batch == 0 ? 0 : cache_scale(scales, sequence, place.head / group);
    };
    const float factor = scale(params.source_scale);
    const float divisor = scale(params.target_scale);
    auto values =
        widened(load_chunk<Wide, kWideChunk>(params.source.data, place.in(params.source)));
    ATTENTILE_UNROLL
    for (float& value : values.at)
      value = divisor == 0 || value == 0 ? 0 : value * factor / divisor;
    store_chunk(params.target.data, place.in(params.target), rounded<Fp8>(values));
  });
}

ptx::Launch fitted(ptx::Launch launch, const Conversion& shape) {
  constexpr int64_t kMostBlocksEach = 64;
  launch.blocks = clamped<int64_t>(ceil_div<int64_t>(chunk_count(shape), kThreads), 1,
                                   kMostBlocksEach * launch.blocks);
  launch.threads = kThreads;
  return launch;
}

}  // namespace

Status launch_widening(ptx::Launch launch, const Widening& params) {
  launch = fitted(launch, params);
  return params.wide_dtype == ATTENTILE_DTYPE_BF16 ? ptx::launch<widen_rows<Bf16>>(launch, params)
                                                   : ptx::launch<widen_rows<Fp16>>(launch, params);
}

Status launch_narrowing(ptx::Launch launch, const Narrowing& params) {
  launch = fitted(launch, params);
  return params.wide_dtype == ATTENTILE_DTYPE_BF16 ? ptx::launch<narrow_rows<Bf16>>(launch, params)
                                                   : ptx::launch<narrow_rows<Fp16>>(launch, params);
}

}  // namespace attentile::gpu::portable
