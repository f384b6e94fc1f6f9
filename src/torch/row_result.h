// A result that is shaped like q, k, v or the output.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "attentile/attentile.h"
#include "operand.h"

namespace attentile::binding {

// Heads lie outside tokens if they do in the input, which spares autograd a copy.
inline Tensor allocate_gradient(const Tensor& input) {
  const int64_t heads = input.dim() - 2;
  const int64_t tokens = heads - 1;
  if (input.stride(heads) <= input.stride(tokens)) {
    return allocate(input.sizes(), input.scalar_type(), input.device());
  }
  std::vector<int64_t> sizes(input.sizes().begin(), input.sizes().end());
  std::swap(sizes[tokens], sizes[heads]);
  const Tensor swapped = allocate(sizes, input.scalar_type(), input.device());
  return Tensor(torch::stable::transpose(swapped.stable(), tokens, heads));
}

// If the back end pads its rows, the run writes to a wider tensor.
class RowResult {
 public:
  RowResult(Tensor tensor, const RowFormat& format)
      : tensor_(std::move(tensor)),
        result_(tensor_),
        written_(result_.has_format(format)
                     ? result_
                     : Operand::allocate_rows(result_.sizes(), format, tensor_.device())) {}

  attentile_output output() const { return {written_.data(), written_.strides()}; }

  Tensor finish() const {
    if (written_.data() != result_.data()) result_.copy_from(written_);
    return tensor_;
  }

 private:
  Tensor tensor_;
  Operand result_;
  Operand written_;
};

// A backward run takes the forward's outputs in the forward's structs, and only reads them.
inline attentile_output as_output(const attentile_input& input) {
  return {const_cast<void*>(input.data), input.strides};  // NOLINT(*-const-cast)
}

}  // namespace attentile::binding
