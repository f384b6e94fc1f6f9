#include "call.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "errors.h"
#include "runtime.h"

namespace attentile::binding {
namespace {

// The Hopper kernels move rows in units of 16 bytes, which is 8 elements.
constexpr int64_t kHopperRowAlignment = 16;
constexpr int64_t kHopperWidthStep = 8;
constexpr int64_t kMaxWidth = 256;

// q, k and v, and for the backward pass the output and its gradient.
constexpr size_t kUsualInputs = 5;

constexpr uint32_t kLengthInputs = ATTENTILE_INPUT_CU_SEQLENS_Q | ATTENTILE_INPUT_CU_SEQLENS_K |
                                   ATTENTILE_INPUT_SEQLENS_Q | ATTENTILE_INPUT_SEQLENS_K;

// A width that is refused anyway stays as it is, so that the message shows the user's own.
int64_t padded_width(int64_t width) {
  if (width > kMaxWidth) return width;
  return (width + kHopperWidthStep - 1) / kHopperWidthStep * kHopperWidthStep;
}

}  // namespace

Call::Call(const AttentionArguments& arguments, const attentile_attention_problem& problem,
           Planner& planner)
    : arguments_(arguments), problem_(problem), dtype_(arguments.q.scalar_type()) {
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
  check(planner(&problem_, &plan));
  plan_.reset(plan);
}

std::string Call::explain() const {
  std::string text(attentile_plan_describe(plan_.get(), nullptr, 0), '\0');
  attentile_plan_describe(plan_.get(), text.data(), text.size() + 1);
  return text;
}

RunScope::RunScope(const Call& call) : device_(call.problem().device) {
  if (device_ != ATTENTILE_DEVICE_CPU) guard_.emplace(device_);
  inputs_.reserve(kUsualInputs);
  const AttentionArguments& arguments = call.arguments();
  attentile_attention_tensors_init(&tensors_, sizeof(tensors_));
  tensors_.q = add_input(Operand(arguments.q), call.key_format());
  tensors_.k = add_input(Operand(arguments.k), call.key_format());
  tensors_.v = add_input(Operand(arguments.v), call.value_format());
  add_optional_inputs(arguments, call.problem());
}

attentile_input RunScope::add_input(const Operand& operand, const RowFormat& format) {
  const Operand& kept = inputs_.emplace_back(operand.in_format(format));
  return {kept.data(), kept.strides()};
}

bool RunScope::may_overlap_inputs(const Operand& out) const {
  return std::ranges::any_of(inputs_, [&](const Operand& in) { return in.may_overlap(out); });
}

void* RunScope::allocate_workspace(size_t bytes) {
  if (bytes == 0) return nullptr;
  const std::array size{static_cast<int64_t>(bytes)};
  return workspace_.emplace(allocate(size, ScalarType::Byte, device_)).mutable_data_ptr();
}

// For a vector, or one vector for each sequence.
attentile_input RunScope::add_vectors(const std::optional<Tensor>& tensor, ScalarType dtype) {
  if (!tensor) return {};
  const Operand operand(*tensor);
  const attentile_input input = add_input(operand, {dtype, operand.size(Operand::kRow)});
  return {input.data, {input.strides.head, 0, 0}};
}

const int32_t* RunScope::add_lengths(std::optional<Tensor> lengths) {
  if (lengths && lengths->scalar_type() == ScalarType::Long) lengths = saturate_lengths(*lengths);
  return static_cast<const int32_t*>(add_vectors(lengths, ScalarType::Int).data);
}

void RunScope::add_optional_inputs(const AttentionArguments& arguments,
                                   const attentile_attention_problem& problem) {
  tensors_.cu_seqlens_q = add_lengths(arguments.cu_seqlens_q);
  tensors_.cu_seqlens_k = add_lengths(arguments.cu_seqlens_k);
  tensors_.seqlens_q = add_lengths(arguments.seqlens_q);
  tensors_.seqlens_k = add_lengths(arguments.seqlens_k);
  tensors_.sinks = static_cast<const float*>(add_vectors(arguments.sinks, ScalarType::Float).data);
  tensors_.alibi_slopes = add_vectors(arguments.alibi_slopes, ScalarType::Float);
  tensors_.key_mask = add_vectors(arguments.key_mask, ScalarType::Bool);
  tensors_.key_bias = add_vectors(arguments.key_bias, ScalarType::Float);
  if (arguments.mask) {
    const ScalarType dtype = problem.mask_dtype == ATTENTILE_DTYPE_FP32
                                 ? ScalarType::Float
                                 : arguments.mask->scalar_type();
    tensors_.mask =
        add_input(broadcast_mask(*arguments.mask, problem.k_tokens), {dtype, problem.k_tokens});
  }
  if (problem.dropout > 0) {
    tensors_.dropout_seed =
        static_cast<const uint64_t*>(add_vectors(arguments.seed, ScalarType::Long).data);
  }
  // The CPU back end reports bad lengths at once.
  if ((problem.optional_inputs & kLengthInputs) != 0 && problem.backend != ATTENTILE_BACKEND_CPU) {
    tensors_.error_flag = error_flag(device_);
  }
}

attentile_strides lse_strides(const Tensor& lse) {
  const auto strides = lse.strides();
  const size_t rank = strides.size();
  return {strides[0], strides[rank - 1], strides[rank - 2]};
}

}  // namespace attentile::binding
