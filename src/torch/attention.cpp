#include "attention.h"

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <vector>

#include "errors.h"
#include "runtime.h"

namespace attentile::binding {
namespace {

// The Hopper kernels move rows in units of 16 bytes, which is 8 elements.
constexpr int64_t kHopperRowAlignment = 16;
constexpr int64_t kHopperWidthStep = 8;
constexpr int64_t kMaxWidth = 256;

constexpr uint32_t kLengthInputs = ATTENTILE_INPUT_CU_SEQLENS_Q | ATTENTILE_INPUT_CU_SEQLENS_K |
                                   ATTENTILE_INPUT_SEQLENS_Q | ATTENTILE_INPUT_SEQLENS_K;

// A width that is refused anyway stays as it is, so that the message shows the user's own.
int64_t padded_width(int64_t width) {
  if (width > kMaxWidth) return width;
  return (width + kHopperWidthStep - 1) / kHopperWidthStep * kHopperWidthStep;
}

// Passes inputs through the gate, and keeps any copies alive until the run is on its stream.
class Inputs {
 public:
  Inputs() { operands_.reserve(3); }

  attentile_input add(const Operand& operand, const RowFormat& format) {
    const Operand& kept = operands_.emplace_back(operand.in_format(format));
    return {kept.data(), kept.strides()};
  }

  // For a vector, or one vector for each sequence.
  attentile_input add_vectors(const std::optional<Tensor>& tensor, ScalarType dtype) {
    if (!tensor) return {};
    const Operand operand(*tensor);
    const attentile_input input = add(operand, {dtype, operand.size(Operand::kRow)});
    return {input.data, {input.strides.head, 0, 0}};
  }

  const int32_t* add_lengths(std::optional<Tensor> lengths) {
    if (lengths && lengths->scalar_type() == ScalarType::Long) lengths = saturate_lengths(*lengths);
    return static_cast<const int32_t*>(add_vectors(lengths, ScalarType::Int).data);
  }

  bool may_overlap(const Operand& out) const {
    return std::ranges::any_of(operands_, [&](const Operand& in) { return in.may_overlap(out); });
  }

 private:
  std::vector<Operand> operands_;
};

void add_optional_inputs(const AttentionArguments& arguments,
                         const attentile_attention_problem& problem, Inputs& inputs,
                         attentile_attention_tensors& tensors) {
  tensors.cu_seqlens_q = inputs.add_lengths(arguments.cu_seqlens_q);
  tensors.cu_seqlens_k = inputs.add_lengths(arguments.cu_seqlens_k);
  tensors.seqlens_q = inputs.add_lengths(arguments.seqlens_q);
  tensors.seqlens_k = inputs.add_lengths(arguments.seqlens_k);
  tensors.sinks =
      static_cast<const float*>(inputs.add_vectors(arguments.sinks, ScalarType::Float).data);
  tensors.alibi_slopes = inputs.add_vectors(arguments.alibi_slopes, ScalarType::Float);
  tensors.key_mask = inputs.add_vectors(arguments.key_mask, ScalarType::Bool);
  tensors.key_bias = inputs.add_vectors(arguments.key_bias, ScalarType::Float);
  if (arguments.mask) {
    const ScalarType dtype = problem.mask_dtype == ATTENTILE_DTYPE_FP32
                                 ? ScalarType::Float
                                 : arguments.mask->scalar_type();
    tensors.mask =
        inputs.add(broadcast_mask(*arguments.mask, problem.k_tokens), {dtype, problem.k_tokens});
  }
  // The CPU back end reports bad lengths at once.
  if ((problem.optional_inputs & kLengthInputs) != 0 && problem.backend != ATTENTILE_BACKEND_CPU) {
    tensors.error_flag = error_flag(problem.device);
  }
}

}  // namespace

AttentionCall::AttentionCall(const AttentionArguments& arguments)
    : arguments_(arguments), problem_(describe_problem(arguments)) {
  check(attentile_select_backend(ATTENTILE_BACKEND_AUTO, problem_.device, &problem_.backend));
  if (problem_.backend == ATTENTILE_BACKEND_CPU) {
    problem_.cpu_threads = static_cast<int32_t>(torch::stable::get_num_threads());
  } else {
    if (problem_.has_scale == 0 && problem_.head_dim > 0) {
      problem_.has_scale = 1;
      problem_.scale = static_cast<float>(1 / std::sqrt(static_cast<double>(problem_.head_dim)));
    }
    problem_.head_dim = padded_width(problem_.head_dim);
    problem_.value_dim = padded_width(problem_.value_dim);
    row_alignment_ = kHopperRowAlignment;
  }
  attentile_plan* plan = nullptr;
  check(attentile_attention_plan(&problem_, &plan));
  plan_.reset(plan);
}

std::string AttentionCall::explain() const {
  std::string text(attentile_plan_describe(plan_.get(), nullptr, 0), '\0');
  attentile_plan_describe(plan_.get(), text.data(), text.size() + 1);
  return text;
}

Tensor AttentionCall::allocate_out() const {
  return allocate(out_sizes(arguments_), arguments_.q.scalar_type(), problem_.device);
}

Tensor AttentionCall::allocate_lse(attentile_output& lse) const {
  const std::array sizes{problem_.batch, problem_.q_heads, problem_.q_tokens};
  constexpr std::array<int64_t, 1> kEmpty{0};
  if (!arguments_.return_lse) return allocate(kEmpty, ScalarType::Float, problem_.device);
  Tensor tensor = allocate(Sizes(sizes).last(arguments_.cu_seqlens_q ? 2 : 3), ScalarType::Float,
                           problem_.device);
  lse = {tensor.mutable_data_ptr(), {problem_.q_heads * problem_.q_tokens, 1, problem_.q_tokens}};
  return tensor;
}

Tensor AttentionCall::run(const Tensor& out) const {
  const int32_t device = problem_.device;
  std::optional<torch::stable::accelerator::DeviceGuard> guard;
  if (device != ATTENTILE_DEVICE_CPU) guard.emplace(device);

  const ScalarType dtype = arguments_.q.scalar_type();
  const RowFormat key_format{dtype, problem_.head_dim, row_alignment_};
  const RowFormat value_format{dtype, problem_.value_dim, row_alignment_};
  attentile_attention_tensors tensors;
  attentile_attention_tensors_init(&tensors, sizeof(tensors));
  Inputs inputs;
  tensors.q = inputs.add(Operand(arguments_.q), key_format);
  tensors.k = inputs.add(Operand(arguments_.k), key_format);
  tensors.v = inputs.add(Operand(arguments_.v), value_format);
  add_optional_inputs(arguments_, problem_, inputs, tensors);

  out.mutable_data_ptr();  // gives a copy-on-write tensor memory of its own
  const Operand destination(out);
  const bool in_place = destination.has_format(value_format) && !inputs.may_overlap(destination);
  const Operand written =
      in_place ? destination : Operand::allocate_rows(destination.sizes(), value_format, device);
  tensors.out = {written.data(), written.strides()};
  Tensor lse = allocate_lse(tensors.lse);

  std::optional<Tensor> workspace;
  const size_t bytes = attentile_attention_workspace_bytes(plan_.get());
  if (bytes > 0) {
    workspace = allocate(std::array{static_cast<int64_t>(bytes)}, ScalarType::Byte, device);
  }
  const attentile_stream stream = current_stream(device);
  check(attentile_attention_run(
      plan_.get(), &tensors, workspace ? workspace->mutable_data_ptr() : nullptr, bytes, &stream));
  if (!in_place) destination.copy_from(written);
  return lse;
}

}  // namespace attentile::binding
