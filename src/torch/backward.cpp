#include "backward.h"

#include <torch/csrc/stable/ops.h>

#include <array>
#include <cstdint>

#include "call.h"
#include "errors.h"
#include "row_result.h"
#include "runtime.h"

namespace attentile::binding {
namespace {

// Without d_out, every row reads the same row of zeros.
Operand d_out_or_zeros(const BackwardArguments& backward, const Call& call) {
  if (backward.d_out) return Operand(*backward.d_out);
  const RowFormat format = call.value_format();
  auto row = allocate(std::array{format.width}, format.dtype, call.problem().device).stable();
  torch::stable::zero_(row);
  return Operand(Tensor(row));
}

}  // namespace

Gradients run_backward(const AttentionArguments& arguments, const BackwardArguments& backward) {
  const Call call(arguments, describe_backward_problem(arguments, backward),
                  Planner(attentile_attention_backward_plan));
  const attentile_attention_problem& problem = call.problem();
  RunScope scope(call);

  attentile_attention_tensors& tensors = scope.tensors();
  tensors.out = as_output(scope.add_input(Operand(backward.out), call.value_format()));
  tensors.lse = as_output({backward.lse.const_data_ptr(), lse_strides(backward.lse)});

  attentile_attention_gradients gradients;
  attentile_attention_gradients_init(&gradients, sizeof(gradients));
  gradients.d_out = scope.add_input(d_out_or_zeros(backward, call), call.value_format());
  if (backward.d_lse) {
    gradients.d_lse = {backward.d_lse->const_data_ptr(), lse_strides(*backward.d_lse)};
  }

  const RowResult d_q(allocate_gradient(arguments.q), call.key_format());
  const RowResult d_k(allocate_gradient(arguments.k), call.key_format());
  const RowResult d_v(allocate_gradient(arguments.v), call.value_format());
  gradients.d_q = d_q.output();
  gradients.d_k = d_k.output();
  gradients.d_v = d_v.output();

  const auto allocate_if = [&](bool wanted, Sizes sizes) {
    return wanted ? allocate(sizes, ScalarType::Float, problem.device)
                  : allocate_absent(problem.device);
  };
  const std::array per_key{problem.batch, problem.k_tokens};
  const Tensor d_sinks = allocate_if(backward.wants_sinks, std::array{problem.q_heads});
  const Tensor d_key_bias =
      allocate_if(backward.wants_key_bias, Sizes(per_key).last(arguments.cu_seqlens_k ? 1 : 2));
  const Tensor d_mask = allocate_if(
      backward.wants_mask,
      std::array{problem.mask_batch, problem.mask_heads, problem.mask_tokens, problem.k_tokens});
  if (backward.wants_sinks) gradients.d_sinks = static_cast<float*>(d_sinks.mutable_data_ptr());
  if (backward.wants_key_bias) {
    gradients.d_key_bias = {d_key_bias.mutable_data_ptr(), {problem.k_tokens, 1, 0}};
  }
  if (backward.wants_mask) {
    gradients.d_mask = {d_mask.mutable_data_ptr(),
                        {d_mask.stride(0), d_mask.stride(2), d_mask.stride(1)}};
  }

  const size_t bytes = attentile_attention_backward_workspace_bytes(call.plan());
  const attentile_stream stream = current_stream(problem.device);
  check(attentile_attention_backward_run(call.plan(), &tensors, &gradients,
                                         scope.allocate_workspace(bytes), bytes, &stream));
  return {d_q.finish(), d_k.finish(), d_v.finish(), d_sinks, d_key_bias, d_mask};
}

}  // namespace attentile::binding
