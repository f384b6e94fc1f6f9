// What the backward operators of sparse attention and of DeepSeek-V4's share.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "sparse_call.h"

namespace attentile::binding {

// The arguments that come before the forward operator's, and the gradients.
class SparseBackward {
 public:
  static std::string schema(const std::string& name, const std::string& parameters) {
    return name + "_backward(Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, " + parameters +
           ") -> (Tensor, Tensor, Tensor, Tensor)";
  }

  explicit SparseBackward(StackReader& reader)
      : d_out_(reader.take<Tensor>()),
        d_lse_(reader.take<std::optional<Tensor>>()),
        out_(reader.take<Tensor>()),
        lse_(reader.take<Tensor>()) {}

  // The arguments are those of add_cache. An absent cache has an absent gradient.
  static Tensor allocate_gradient(const std::optional<Tensor>& cache, bool is_one_page,
                                  int32_t device, attentile_output& described) {
    if (!cache) return allocate_absent(device);
    Tensor gradient = allocate(cache->sizes(), cache->scalar_type(), device);
    described = {gradient.mutable_data_ptr(),
                 {gradient.stride(0), gradient.stride(is_one_page ? 0 : 1), 0}};
    return gradient;
  }

  // Adds all but the caches' parts to `tensors` and `gradients`. Leaves the gradients of q and of
  // the sinks as the first and the fourth of `results`.
  template <class Tensors, class Gradients>
  void launch(attentile_status (*run)(const attentile_plan*, const Tensors*, const Gradients*,
                                      void*, size_t, const attentile_stream*),
              const SparseCall& call, Inputs& inputs, Tensors& tensors, Gradients& gradients,
              const Tensor& q, const std::optional<Tensor>& sinks, StableIValue* results) const {
    const int32_t device = inputs.device();
    const auto add_rows = [&](const char* name, const Tensor& rows) {
      call.check_like_out(name, rows);
      return inputs.add_input(Operand(rows), call.format(kSparseValueDim));
    };
    // The C API takes the forward's outputs in the forward's struct, and only reads them.
    const auto as_output = [](const attentile_input& input) {
      return attentile_output{const_cast<void*>(input.data),
                              input.strides};  // NOLINT(*-const-cast)
    };
    tensors.q = inputs.add_input(Operand(q), call.format(q.sizes().back()));
    tensors.sinks = static_cast<const float*>(inputs.add_vectors(sinks, ScalarType::Float).data);
    tensors.out = as_output(add_rows("out", out_));
    tensors.lse = as_output(statistic("lse", lse_, q));
    gradients.d_out = add_rows("d_out", d_out_);
    if (d_lse_) gradients.d_lse = statistic("d_lse", *d_lse_, q);

    Tensor d_q = allocate(q.sizes(), q.scalar_type(), device);
    gradients.d_q = {d_q.mutable_data_ptr(), Operand(d_q).strides()};
    Tensor d_sinks =
        sinks ? allocate(sinks->sizes(), ScalarType::Float, device) : allocate_absent(device);
    if (tensors.sinks != nullptr)
      gradients.d_sinks = static_cast<float*>(d_sinks.mutable_data_ptr());

    const size_t bytes = call.workspace_bytes();
    const Tensor scratch =
        allocate(std::array{static_cast<int64_t>(bytes)}, ScalarType::Byte, device);
    const attentile_stream stream = current_stream(device);
    check(run(call.plan(), &tensors, &gradients, scratch.mutable_data_ptr(), bytes, &stream));
    results[0] = boxed(std::move(d_q));
    results[3] = boxed(std::move(d_sinks));
  }

 private:
  static attentile_input statistic(const char* name, const Tensor& tensor, const Tensor& q) {
    const Sizes sizes = q.sizes().last(3);
    const std::array expected{q.size(0), sizes[1], sizes[0]};
    check_device(name, tensor, q.device());
    check_dtype(name, tensor, kFloat32Type);
    check_shape(name, tensor, "the LSE's", Sizes(expected).last(q.dim() - 1));
    const Sizes strides = tensor.strides().last(2);
    return {tensor.const_data_ptr(), {q.dim() == 4 ? tensor.stride(0) : 0, strides[1], strides[0]}};
  }

  Tensor d_out_;
  std::optional<Tensor> d_lse_;
  Tensor out_;
  Tensor lse_;
};

// The operator `name`_backward. Call::differentiate leaves the four gradients on a stack.
template <class Call>
void implement_sparse_backward(abi::StableLibrary& library, const std::string& name) {
  library.impl((name + "_backward").c_str(), [](StableIValue* stack, uint64_t, uint64_t) {
    StackReader reader(stack);
    const SparseBackward backward(reader);
    Call(reader, Pass::kBackward).differentiate(backward, stack);
  });
}

}  // namespace attentile::binding
