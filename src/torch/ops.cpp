// The operators that the binding registers. The Python package adds fake kernels and autograd.
#include <torch/csrc/stable/library.h>

#include <cstdint>
#include <optional>
#include <string>

#include "backward.h"
#include "forward.h"
#include "runtime.h"

namespace attentile::binding {
namespace {

namespace abi = torch::stable::detail;

// In the order of AttentionArguments. Options default to None, which is the cheapest to pass.
constexpr const char* kAttentionParameters =
    "Tensor q, Tensor k, Tensor v, bool return_lse=False, bool causal=False, float? scale=None, "
    "SymInt? window_left=None, SymInt? window_right=None, bool top_left=False, "
    "SymInt? chunk=None, float? softcap=None, SymInt? q_offset=None, SymInt? k_offset=None, "
    "SymInt? max_seqlen_q=None, SymInt? max_seqlen_k=None, SymInt? sm_margin=None, "
    "float? dropout=None, bool deterministic=False, "
    "Tensor? sinks=None, Tensor? alibi_slopes=None, Tensor? key_mask=None, "
    "Tensor? key_bias=None, Tensor? mask=None, Tensor? cu_seqlens_q=None, "
    "Tensor? cu_seqlens_k=None, Tensor? seqlens_q=None, Tensor? seqlens_k=None, "
    "Tensor? seed=None";

// In the order of BackwardArguments.
constexpr const char* kBackwardParameters =
    "Tensor? d_out, Tensor? d_lse, Tensor out, Tensor lse, bool wants_sinks, bool wants_key_bias, "
    "bool wants_mask";

// Takes ownership of the values on a boxed kernel's stack, one after another.
class StackReader {
 public:
  explicit StackReader(const StableIValue* stack) : next_(stack) {}

  template <class Value>
  Value take() {
    return abi::to<Value>(*next_++);
  }

  AttentionArguments take_attention_arguments() {
    using Integer = std::optional<int64_t>;
    using Real = std::optional<double>;
    return {.q = take<Tensor>(),
            .k = take<Tensor>(),
            .v = take<Tensor>(),
            .return_lse = take<bool>(),
            .causal = take<bool>(),
            .scale = take<Real>(),
            .window_left = take<Integer>(),
            .window_right = take<Integer>(),
            .top_left = take<bool>(),
            .chunk = take<Integer>(),
            .softcap = take<Real>(),
            .q_offset = take<Integer>(),
            .k_offset = take<Integer>(),
            .max_seqlen_q = take<Integer>(),
            .max_seqlen_k = take<Integer>(),
            .sm_margin = take<Integer>(),
            .dropout = take<Real>(),
            .deterministic = take<bool>(),
            .sinks = take<Optional>(),
            .alibi_slopes = take<Optional>(),
            .key_mask = take<Optional>(),
            .key_bias = take<Optional>(),
            .mask = take<Optional>(),
            .cu_seqlens_q = take<Optional>(),
            .cu_seqlens_k = take<Optional>(),
            .seqlens_q = take<Optional>(),
            .seqlens_k = take<Optional>(),
            .seed = take<Optional>()};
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

 private:
  using Optional = std::optional<Tensor>;

  const StableIValue* next_;
};

void attention(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  const AttentionArguments arguments = StackReader(stack).take_attention_arguments();
  const Call call = plan_forward(arguments);
  const Tensor out = allocate_out(call);
  const Tensor lse = run_forward(call, out);
  stack[0] = abi::from(out);
  stack[1] = abi::from(lse);
}

void attention_out(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  StackReader reader(stack);
  const auto out = reader.take<Tensor>();
  const AttentionArguments arguments = reader.take_attention_arguments();
  const Call call = plan_forward(arguments);
  check_out(arguments, out);
  stack[0] = abi::from(run_forward(call, out));
}

void attention_backward(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  StackReader reader(stack);
  const BackwardArguments backward = reader.take_backward_arguments();
  const AttentionArguments arguments = reader.take_attention_arguments();
  const Gradients gradients = run_backward(arguments, backward);
  stack[0] = abi::from(gradients.q);
  stack[1] = abi::from(gradients.k);
  stack[2] = abi::from(gradients.v);
  stack[3] = abi::from(gradients.sinks);
  stack[4] = abi::from(gradients.key_bias);
  stack[5] = abi::from(gradients.mask);
}

void explain(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  StackReader reader(stack);
  const auto out = reader.take<std::optional<Tensor>>();
  const AttentionArguments arguments = reader.take_attention_arguments();
  const Call call = plan_forward(arguments);
  if (out) check_out(arguments, *out);
  stack[0] = abi::from(call.explain());
}

std::string built_backends() { return attentile_built_backends(); }

}  // namespace

STABLE_TORCH_LIBRARY(attentile, library) {
  const std::string parameters = kAttentionParameters;
  library.def(("attention(" + parameters + ") -> (Tensor, Tensor)").c_str());
  library.def(("attention_out(Tensor(a!) out, " + parameters + ") -> Tensor").c_str());
  library.def(("attention_backward(" + std::string(kBackwardParameters) + ", " + parameters +
               ") -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)")
                  .c_str());
  library.def(("explain(Tensor? out, " + parameters + ") -> str").c_str());
  library.def("check_errors() -> ()");
  library.def("built_backends() -> str");
}

namespace {

void implement_on_device(abi::StableLibrary& library) {
  library.impl("attention", attention);
  library.impl("attention_out", attention_out);
  library.impl("attention_backward", attention_backward);
  library.impl("explain", explain);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(attentile, CPU, library) { implement_on_device(library); }

STABLE_TORCH_LIBRARY_IMPL(attentile, CUDA, library) { implement_on_device(library); }

STABLE_TORCH_LIBRARY_IMPL(attentile, CompositeExplicitAutograd, library) {
  library.impl("check_errors", TORCH_BOX(&check_errors));
  library.impl("built_backends", TORCH_BOX(&built_backends));
}

}  // namespace attentile::binding
