// A plain dQ kernel finds its rows' statistics itself, since it has their dO at hand. That spares
// a pass over dO and O, which for short rows is a sixth of the whole time.
#pragma once

#include <cstdint>

#include "gpu/backward_params.h"
#include "gpu/weights.h"
#include "ptx/async_copy.h"
#include "ptx/gather.h"
#include "tile/registers.h"
#include "tile/shared.h"

namespace attentile::gpu::hopper {

template <class Value, class Tensor>
ATTENTILE_DEVICE const Value* row_in(const Tensor& tensor, int32_t slab, RowIndex at) {
  return static_cast<const Value*>(tensor.data) +
         offset_of(tensor.strides, slab, at.token, at.head);
}

// One of the thread's rows, on its way.
template <class Element, int kValueDim>
class RowResults {
 public:
  ATTENTILE_DEVICE RowResults(const BackwardParams& params, int32_t slab, RowIndex at) {
    const auto out = reinterpret_cast<uintptr_t>(row_in<Element>(params.out, slab, at));
    ATTENTILE_UNROLL
    for (int i = 0; i < kChunks; ++i) {
      ptx::load_if(8 * chunk(i) < params.query_inputs.mixing.columns, out_[i].words,
                   out + sizeof(tile::Chunk) * chunk(i));
    }
    const auto load = [&](const auto& tensor) {
      return ptx::load_or(0.0F, tensor.data != nullptr,
                          reinterpret_cast<uintptr_t>(row_in<float>(tensor, slab, at)));
    };
    lse_ = load(params.lse);
    d_lse_ = load(params.d_lse);
  }

  template <class Tile>
  ATTENTILE_DEVICE RowStatistics statistics(Tile& d_out, int row) const {
    float sum = 0;
    ATTENTILE_UNROLL
    for (int i = 0; i < kChunks; ++i) sum += dot<Element>(out_[i], *d_out.chunk(row, chunk(i)));
    return row_statistics(lse_, tile::quad_sum(sum) - d_lse_);
  }

 private:
  static constexpr int kChunks = kValueDim / 32;

  // Two quads' chunks then share no bank.
  ATTENTILE_DEVICE static int chunk(int index) {
    return index / 2 * 8 + 2 * (ptx::thread_index() % 4) + index % 2;
  }

  tile::Chunk out_[kChunks];
  float lse_;
  float d_lse_;
};

}  // namespace attentile::gpu::hopper
