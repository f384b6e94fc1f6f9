// The operators that the binding registers. The Python package adds fake kernels and autograd.
#include <torch/csrc/stable/library.h>

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "attention_stack.h"
#include "backward.h"
#include "forward.h"
#include "runtime.h"
#include "stack.h"

namespace attentile::binding {
namespace {

// What two forward-only variants take ahead of those. Each parameter costs every call some time, so
// they have operators of their own.
enum class Variant : uint8_t { kPlain, kScaled, kFp8 };

constexpr const char* kScalingParameters =
    "Tensor? q_scale, Tensor? out_scale, float? q_scale_value, float? out_scale_value, "
    "ScalarType? out_dtype";
constexpr const char* kMethodParameters =
    "bool int8_qk, bool smooth_v, bool bit_exp, bool lazy_rescale, bool diagonal_first, "
    "float repair_tau";

// In the order of ScheduleArguments.
constexpr const char* kScheduleParameters =
    "Tensor(a!) out, Tensor seqlens_k, Tensor? cu_seqlens_q, Tensor? seqlens_q, SymInt q_heads, "
    "SymInt k_heads, SymInt head_dim, SymInt value_dim, SymInt q_tokens, SymInt? max_seqlen_q, "
    "bool causal, SymInt? window_left, SymInt? window_right, bool top_left, SymInt? chunk, "
    "bool fp8_cache";

// In the order of BackwardArguments.
constexpr const char* kBackwardParameters =
    "Tensor? d_out, Tensor? d_lse, Tensor out, Tensor lse, bool wants_sinks, bool wants_key_bias, "
    "bool wants_mask";

class ArgumentReader : public AttentionReader {
 public:
  using AttentionReader::AttentionReader;

  template <Variant kVariant>
  AttentionArguments take_arguments() {
    if constexpr (kVariant == Variant::kScaled) {
      Scaling scaling = take_scaling();
      AttentionArguments arguments = take_attention_arguments();
      arguments.scaling = std::move(scaling);
      return arguments;
    } else if constexpr (kVariant == Variant::kFp8) {
      const attentile_fp8_method method = take_method();
      AttentionArguments arguments = take_attention_arguments();
      arguments.fp8_method = method;
      return arguments;
    } else {
      return take_attention_arguments();
    }
  }

  Scaling take_scaling() {
    return {.q_scale = take<Optional>(),
            .out_scale = take<Optional>(),
            .q_scale_value = take<Real>(),
            .out_scale_value = take<Real>(),
            .out_dtype = take<std::optional<ScalarType>>()};
  }

  attentile_fp8_method take_method() {
    attentile_fp8_method method;
    attentile_fp8_method_init(&method, sizeof(method));
    method.qk_dtype = take<bool>() ? ATTENTILE_DTYPE_INT8 : ATTENTILE_DTYPE_FP8_E4M3;
    method.smooth_v = static_cast<int32_t>(take<bool>());
    method.bit_exp = static_cast<int32_t>(take<bool>());
    method.lazy_rescale = static_cast<int32_t>(take<bool>());
    method.diagonal_first = static_cast<int32_t>(take<bool>());
    method.repair_tau = static_cast<float>(take<double>());
    return method;
  }

  ScheduleArguments take_schedule_arguments() {
    return {.out = take<Tensor>(),
            .seqlens_k = take<Tensor>(),
            .cu_seqlens_q = take<Optional>(),
            .seqlens_q = take<Optional>(),
            .q_heads = take<int64_t>(),
            .k_heads = take<int64_t>(),
            .head_dim = take<int64_t>(),
            .value_dim = take<int64_t>(),
            .q_tokens = take<int64_t>(),
            .max_seqlen_q = take<Integer>(),
            .causal = take<bool>(),
            .window_left = take<Integer>(),
            .window_right = take<Integer>(),
            .top_left = take<bool>(),
            .chunk = take<Integer>(),
            .fp8_cache = take<bool>()};
  }

  BackwardArguments take_backward_arguments() {
    return {.d_out = take<Optional>(),
            .d_lse = take<Optional>(),
            .out = take<Tensor>(),
            .lse = take<Tensor>(),
            .wants_sinks = take<bool>(),
            .wants_key_bias = take<bool>(),
            .wants_mask = take<bool>()};
  }
};

StableIValue lse_result(const Call& call, std::optional<Tensor> lse) {
  return boxed(lse ? std::move(*lse) : allocate_absent(call.problem().device));
}

template <Variant kVariant>
void attention(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  const AttentionArguments arguments = ArgumentReader(stack).take_arguments<kVariant>();
  const Call call = plan_forward(arguments);
  Tensor out = allocate_out(call);
  stack[1] = lse_result(call, run_forward(call, out, std::nullopt));
  stack[0] = boxed(std::move(out));
}

StableIValue attend_into(const Tensor& out, const std::optional<Tensor>& workspace,
                         AttentionArguments arguments) {
  adopt_dtype_of_out(arguments, out);
  const Call call = plan_forward(arguments);
  check_destinations(call, out, workspace);
  return lse_result(call, run_forward(call, out, workspace));
}

void attention_out(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  ArgumentReader reader(stack);
  const auto out = reader.take<Tensor>();
  stack[0] = attend_into(out, std::nullopt, reader.take_attention_arguments());
}

void attention_in_workspace(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  ArgumentReader reader(stack);
  const auto out = reader.take<Tensor>();
  const auto workspace = reader.take<Tensor>();
  stack[0] = attend_into(out, workspace, reader.take_attention_arguments());
}

template <Variant kVariant>
void variant_into(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  ArgumentReader reader(stack);
  const auto out = reader.take<Tensor>();
  const auto workspace = reader.take<std::optional<Tensor>>();
  stack[0] = attend_into(out, workspace, reader.take_arguments<kVariant>());
}

void schedule(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  run_schedule(ArgumentReader(stack).take_schedule_arguments());
}

void attention_backward(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  ArgumentReader reader(stack);
  const BackwardArguments backward = reader.take_backward_arguments();
  const AttentionArguments arguments = reader.take_attention_arguments();
  Gradients gradients = run_backward(arguments, backward);
  stack[0] = boxed(std::move(gradients.q));
  stack[1] = boxed(std::move(gradients.k));
  stack[2] = boxed(std::move(gradients.v));
  stack[3] = boxed(std::move(gradients.sinks));
  stack[4] = boxed(std::move(gradients.key_bias));
  stack[5] = boxed(std::move(gradients.mask));
}

template <Variant kVariant>
void explain(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  ArgumentReader reader(stack);
  const auto out = reader.take<std::optional<Tensor>>();
  const auto workspace = reader.take<std::optional<Tensor>>();
  AttentionArguments arguments = reader.take_arguments<kVariant>();
  if (out) adopt_dtype_of_out(arguments, *out);
  const Call call = plan_forward(arguments);
  check_destinations(call, out, workspace);
  stack[0] = abi::from(call.explain());
  stack[1] = abi::from(static_cast<int64_t>(workspace_bytes(call)));
}

std::string built_backends() { return attentile_built_backends(); }
std::string built_architectures() { return attentile_built_architectures(); }

void define_variant(abi::StableLibrary& library, const std::string& name, const std::string& own) {
  const std::string all = own + ", " + kAttentionParameters;
  library.def((name + "(" + all + ") -> (Tensor, Tensor)").c_str());
  library.def(
      (name + "_into(Tensor(a!) out, Tensor(b!)? workspace, " + all + ") -> Tensor").c_str());
  library.def(
      ("explain_" + name + "(Tensor? out, Tensor? workspace, " + all + ") -> (str, int)").c_str());
}

template <Variant kVariant>
void implement_variant(abi::StableLibrary& library, const std::string& name) {
  library.impl(name.c_str(), attention<kVariant>);
  library.impl((name + "_into").c_str(), variant_into<kVariant>);
  library.impl(("explain_" + name).c_str(), explain<kVariant>);
}

}  // namespace

STABLE_TORCH_LIBRARY(attentile, library) {
  const std::string parameters = kAttentionParameters;
  library.def(("attention(" + parameters + ") -> (Tensor, Tensor)").c_str());
  library.def(("attention_out(Tensor(a!) out, " + parameters + ") -> Tensor").c_str());
  library.def(("attention_backward(" + std::string(kBackwardParameters) + ", " + parameters +
               ") -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)")
                  .c_str());
  library.def(
      ("attention_in_workspace(Tensor(a!) out, Tensor(b!) workspace, " + parameters + ") -> Tensor")
          .c_str());
  library.def(("schedule(" + std::string(kScheduleParameters) + ") -> ()").c_str());
  library.def(
      ("explain(Tensor? out, Tensor? workspace, " + parameters + ") -> (str, int)").c_str());
  define_variant(library, "scaled_attention", kScalingParameters);
  define_variant(library, "fp8_attention", kMethodParameters);
  library.def("check_errors() -> ()");
  library.def("built_backends() -> str");
  library.def("built_architectures() -> str");
}

namespace {

void implement_on_device(abi::StableLibrary& library) {
  library.impl("attention", attention<Variant::kPlain>);
  library.impl("attention_out", attention_out);
  library.impl("attention_backward", attention_backward);
  library.impl("attention_in_workspace", attention_in_workspace);
  library.impl("schedule", schedule);
  library.impl("explain", explain<Variant::kPlain>);
  implement_variant<Variant::kScaled>(library, "scaled_attention");
  implement_variant<Variant::kFp8>(library, "fp8_attention");
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(attentile, CPU, library) { implement_on_device(library); }

STABLE_TORCH_LIBRARY_IMPL(attentile, CUDA, library) { implement_on_device(library); }

STABLE_TORCH_LIBRARY_IMPL(attentile, CompositeExplicitAutograd, library) {
  library.impl("check_errors", TORCH_BOX(&check_errors));
  library.impl("built_backends", TORCH_BOX(&built_backends));
  library.impl("built_architectures", TORCH_BOX(&built_architectures));
}

}  // namespace attentile::binding
