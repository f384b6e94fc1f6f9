// A thread's share of finding a row's statistics from its O and dO in shared memory.
#pragma once

#include <cstdint>

#include "gpu/backward_params.h"
#include "gpu/weights.h"
#include "ptx/gather.h"
#include "tile/registers.h"
#include "tile/shared.h"

namespace attentile::gpu::hopper {

template <class Tensor>
ATTENTILE_DEVICE const float* float_of_row(const Tensor& tensor, int32_t slab, RowIndex at) {
  return static_cast<const float*>(tensor.data) +
         offset_of(tensor.strides, slab, at.token, at.head);
}

// 0 where the tensor is absent.
template <class Tensor>
ATTENTILE_DEVICE float request_of_row(const Tensor& tensor, int32_t slab, RowIndex at) {
  return ptx::load_or(0.0F, tensor.data != nullptr,
                      reinterpret_cast<uintptr_t>(float_of_row(tensor, slab, at)));
}

// The whole warp calls this, with a row for each quad.
template <class Element, int kRows>
ATTENTILE_DEVICE float row_product(tile::SharedTile<Element, kRows, tile::kPanelColumns>& a,
                                   tile::SharedTile<Element, kRows, tile::kPanelColumns>& b,
                                   int row) {
  const int first = 2 * tile::lane_in_quad();
  return tile::quad_sum(dot<Element>(*a.chunk(row, first), *b.chunk(row, first)) +
                        dot<Element>(*a.chunk(row, first + 1), *b.chunk(row, first + 1)));
}

}  // namespace attentile::gpu::hopper
