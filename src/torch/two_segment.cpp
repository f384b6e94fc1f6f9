// The operators of two-segment attention. The Python package adds their fake kernels.
#include "attentile/two_segment.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "checks.h"
#include "inputs.h"
#include "runtime.h"
#include "stack.h"

namespace attentile::binding {
namespace {

using Problem = attentile_two_segment_attention_problem;

constexpr int64_t kAlignment = 16;  // of rows on a GPU

constexpr const char* kParameters =
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, SymInt n_compressed, SymInt window_len, "
    "bool causal, bool top_left, bool sinks_bias_window, float? scale";

// In the order of kParameters.
struct Arguments {
  explicit Arguments(StackReader& reader)
      : q(reader.take<Tensor>()),
        k(reader.take<Tensor>()),
        v(reader.take<Tensor>()),
        sinks(reader.take<std::optional<Tensor>>()),
        n_compressed(reader.take<int64_t>()),
        window_len(reader.take<int64_t>()),
        causal(reader.take<bool>()),
        top_left(reader.take<bool>()),
        sinks_bias_window(reader.take<bool>()),
        scale(reader.take<std::optional<double>>()) {}

  Tensor q, k, v;
  std::optional<Tensor> sinks;
  int64_t n_compressed, window_len;
  bool causal, top_left, sinks_bias_window;
  std::optional<double> scale;
};

void check_sinks(const Tensor& sinks, const Tensor& q) {
  check_device("sinks", sinks, q.device());
  check_dtype("sinks", sinks, kInputTypes);
  const Sizes rows = q.sizes().first(3);
  if (sinks.dim() == 1 ? sinks.size(0) != rows[1]
                       : sinks.dim() != 3 || !broadcasts_to(sinks.sizes(), rows)) {
    reject_shape("sinks", sinks,
                 "it must be [heads], or [batch, heads, tokens] with 1 for any axis, ",
                 "and those are ", sizes_text(rows));
  }
}

void check_tensors(const Arguments& arguments) {
  const Tensor& q = arguments.q;
  const Tensor& k = arguments.k;
  check_device("k", k, q.device());
  check_device("v", arguments.v, q.device());
  check_dtype("q", q, kInputTypes);
  check_dtype("k", k, std::array{q.scalar_type()});
  check_dtype("v", arguments.v, std::array{q.scalar_type()});
  if (q.dim() != 4) reject_shape("q", q, "it must be [batch, heads, tokens, head_dim]");
  if (k.dim() != 3) reject_shape("k", k, "it must be [batch, keys, head_dim]");
  check_shape("k", k, "[batch, keys, head_dim]", std::array{q.size(0), k.size(1), q.size(3)});
  check_shape("v", arguments.v, "[batch, head_dim, keys]",
              std::array{q.size(0), q.size(3), k.size(1)});
  if (arguments.sinks) check_sinks(*arguments.sinks, q);
}

Problem describe_problem(const Arguments& arguments) {
  check_tensors(arguments);
  const Tensor& q = arguments.q;
  Problem problem;
  attentile_two_segment_attention_problem_init(&problem, sizeof(problem));
  problem.device = q.device();
  problem.dtype = api_dtype(q.scalar_type());
  problem.batch = q.size(0);
  problem.heads = q.size(1);
  problem.tokens = q.size(2);
  problem.head_dim = q.size(3);
  problem.keys = arguments.k.size(1);
  problem.n_compressed = arguments.n_compressed;
  problem.window_len = arguments.window_len;
  problem.causal = static_cast<int32_t>(arguments.causal);
  problem.align = arguments.top_left ? ATTENTILE_ALIGN_TOP_LEFT : ATTENTILE_ALIGN_BOTTOM_RIGHT;
  problem.sink_mode =
      arguments.sinks_bias_window ? ATTENTILE_SINK_WINDOW_BIAS : ATTENTILE_SINK_DENOMINATOR;
  problem.has_scale = static_cast<int32_t>(arguments.scale.has_value());
  problem.scale = static_cast<float>(arguments.scale.value_or(0));
  if (problem.device == ATTENTILE_DEVICE_CPU) {
    problem.cpu_threads = static_cast<int32_t>(torch::stable::get_num_threads());
  }
  check(attentile_select_backend(ATTENTILE_BACKEND_AUTO, problem.device, &problem.backend));
  return problem;
}

// From an operand's order of axes to the C API's.
attentile_strides tokens_first(const attentile_strides& strides) {
  return {strides.batch, strides.head, strides.token};
}

// A call's arguments, checked and planned. These plans take less time to make than to look up.
class TwoSegmentCall {
 public:
  explicit TwoSegmentCall(StackReader& reader)
      : arguments_(reader), problem_(describe_problem(arguments_)) {
    attentile_plan* made = nullptr;
    check(attentile_two_segment_attention_plan(&problem_, &made));
    plan_.reset(made);
  }

  std::string explain() const {
    std::string text(attentile_plan_describe(plan_.get(), nullptr, 0), '\0');
    attentile_plan_describe(plan_.get(), text.data(), text.size() + 1);
    return text;
  }

  // Leaves the output and the LSE in `results`.
  void run(StableIValue* results) const {
    Inputs inputs(problem_.device);
    attentile_two_segment_attention_tensors tensors;
    attentile_two_segment_attention_tensors_init(&tensors, sizeof(tensors));
    tensors.q = inputs.add_input(Operand(arguments_.q), row_format());
    tensors.q.strides = tokens_first(tensors.q.strides);
    tensors.k = add_by_key(inputs, Operand(arguments_.k));
    tensors.v = add_values(inputs);
    if (arguments_.sinks) tensors.sinks = add_sinks(inputs, *arguments_.sinks);

    const Sizes sizes = arguments_.q.sizes();
    Tensor out = allocate(sizes, arguments_.q.scalar_type(), problem_.device);
    Tensor lse = allocate(sizes.first(3), ScalarType::Float, problem_.device);
    tensors.out = {out.mutable_data_ptr(), tokens_first(Operand(out).strides())};
    tensors.lse = {lse.mutable_data_ptr(), {problem_.heads * problem_.tokens, 1, problem_.tokens}};

    const size_t bytes = attentile_two_segment_attention_workspace_bytes(plan_.get());
    std::optional<Tensor> workspace;
    if (bytes > 0) {
      const std::array length{static_cast<int64_t>(bytes)};
      workspace = allocate(length, ScalarType::Byte, problem_.device);
    }
    const attentile_stream stream = current_stream(problem_.device);
    check(attentile_two_segment_attention_run(plan_.get(), &tensors,
                                              workspace ? workspace->mutable_data_ptr() : nullptr,
                                              bytes, &stream));
    results[0] = boxed(std::move(out));
    results[1] = boxed(std::move(lse));
  }

 private:
  RowFormat row_format() const {
    const bool on_cpu = problem_.backend == ATTENTILE_BACKEND_CPU;
    return {arguments_.q.scalar_type(), problem_.head_dim, on_cpu ? 1 : kAlignment};
  }

  // `rows` is [batch, keys, head_dim].
  attentile_input add_by_key(Inputs& inputs, const Operand& rows) const {
    const attentile_input input = inputs.add_input(rows, row_format());
    return {input.data, {input.strides.token, input.strides.head, 1}};
  }

  attentile_input add_values(Inputs& inputs) const {
    const Tensor& v = arguments_.v;
    if (const Operand transposed(v); transposed.has_contiguous_rows()) {
      return {inputs.keep(transposed).data, {v.stride(0), 1, v.stride(1)}};
    }
    return add_by_key(inputs, Operand(view_as(v, {1, v.size(0), v.size(2), v.size(1)},
                                              {0, v.stride(0), v.stride(2), v.stride(1)})));
  }

  // Each sink is a row of its own, so that any strides pass the gate.
  static attentile_input add_sinks(Inputs& inputs, const Tensor& sinks) {
    Operand::Axes sizes{1, 1, 1, 1};
    Operand::Axes strides{0, 0, 0, 1};
    const size_t first = sinks.dim() == 1 ? 1 : 0;
    for (size_t axis = 0; axis < sinks.sizes().size(); ++axis) {
      sizes.at(first + axis) = sinks.size(axis);
      strides.at(first + axis) = sinks.stride(axis);
    }
    const attentile_input input =
        inputs.add_input(Operand(view_as(sinks, sizes, strides)), {ScalarType::Float, 1});
    return {input.data, tokens_first(input.strides)};
  }

  Arguments arguments_;
  Problem problem_;
  std::unique_ptr<attentile_plan, decltype(&attentile_plan_destroy)> plan_{nullptr,
                                                                           attentile_plan_destroy};
};

void two_segment_attention(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  StackReader reader(stack);
  TwoSegmentCall(reader).run(stack);
}

void explain_two_segment_attention(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  StackReader reader(stack);
  stack[0] = abi::from(TwoSegmentCall(reader).explain());
}

void implement_on_device(abi::StableLibrary& library) {
  library.impl("two_segment_attention", two_segment_attention);
  library.impl("explain_two_segment_attention", explain_two_segment_attention);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(attentile, library) {
  const std::string parameters = kParameters;
  library.def(("two_segment_attention(" + parameters + ") -> (Tensor, Tensor)").c_str());
  library.def(("explain_two_segment_attention(" + parameters + ") -> str").c_str());
}

STABLE_TORCH_LIBRARY_IMPL(attentile, CPU, library) { implement_on_device(library); }

STABLE_TORCH_LIBRARY_IMPL(attentile, CUDA, library) { implement_on_device(library); }

}  // namespace attentile::binding
