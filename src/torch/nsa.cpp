// The operators of NSA's selection. The Python package adds their fake kernels and autograd.
#include "attentile/nsa.h"

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "attention_stack.h"
#include "call.h"
#include "checks.h"
#include "row_result.h"
#include "runtime.h"

namespace attentile::binding {
namespace {

using Optional = std::optional<Tensor>;

constexpr int64_t kBranches = 3;
constexpr int64_t kMostBlocks = 512;

constexpr const char* kSelectParameters =
    "Tensor lse, SymInt block_size, SymInt count, SymInt first_blocks, SymInt local_blocks, "
    "bool return_scores";

// In the order of Selection.
constexpr const char* kSelectionParameters =
    "Tensor blocks, Tensor? counts, Tensor? gates, Tensor? compression_out, Tensor? window_out, "
    "SymInt block_size";

int32_t to_int32(const char* name, int64_t value) {
  if (!std::in_range<int32_t>(value)) reject(name, " is ", value, "; it must fit in 32 bits");
  return static_cast<int32_t>(value);
}

attentile_nsa_lists default_lists() {
  attentile_nsa_lists lists;
  attentile_nsa_lists_init(&lists, sizeof(lists));
  return lists;
}

// q's tokens, then `heads` and `width`.
ResultSizes per_token(const AttentionArguments& arguments, int64_t heads, int64_t width) {
  ResultSizes sizes = out_sizes(arguments);
  sizes.axes.at(sizes.rank - 2) = heads;
  sizes.axes.at(sizes.rank - 1) = width;
  return sizes;
}

attentile_output output_of(const Tensor& tensor) {
  return {tensor.mutable_data_ptr(), Operand(tensor).strides()};
}

Tensor allocate_if(bool wanted, Sizes sizes, int32_t device) {
  return wanted ? allocate(sizes, ScalarType::Float, device) : allocate_absent(device);
}

void select(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  AttentionReader reader(stack);
  const auto lse = reader.take<Tensor>();
  attentile_nsa_lists lists = default_lists();
  lists.block_size = to_int32("block_size", reader.take<int64_t>());
  lists.count = to_int32("count", reader.take<int64_t>());
  lists.first_blocks = to_int32("first_blocks", reader.take<int64_t>());
  lists.local_blocks = to_int32("local_blocks", reader.take<int64_t>());
  const bool returns_scores = reader.take<bool>();
  const AttentionArguments arguments = reader.take_attention_arguments();
  const Call call(arguments, describe_problem(arguments), {attentile_nsa_select_plan, lists});
  check_like_lse("lse", lse, arguments);

  const int32_t device = call.problem().device;
  RunScope scope(call);
  scope.tensors().lse = as_output({lse.const_data_ptr(), lse_strides(lse)});
  const ResultSizes sizes = per_token(arguments, call.problem().k_heads, lists.count);
  Tensor blocks = allocate(sizes, ScalarType::Int, device);
  Tensor scores = allocate_if(returns_scores, sizes, device);
  attentile_nsa_select_outputs outputs;
  attentile_nsa_select_outputs_init(&outputs, sizeof(outputs));
  outputs.blocks = output_of(blocks);
  if (returns_scores) outputs.scores = output_of(scores);

  const size_t bytes = attentile_nsa_workspace_bytes(call.plan());
  const attentile_stream stream = current_stream(device);
  check(attentile_nsa_select_run(call.plan(), &scope.tensors(), &outputs,
                                 scope.allocate_workspace(bytes), bytes, &stream));
  stack[0] = boxed(std::move(blocks));
  stack[1] = boxed(std::move(scores));
}

// What both passes of selection attention take ahead of attention's arguments.
struct Selection {
  explicit Selection(StackReader& reader)
      : blocks(reader.take<Tensor>()),
        counts(reader.take<Optional>()),
        gates(reader.take<Optional>()),
        compression_out(reader.take<Optional>()),
        window_out(reader.take<Optional>()),
        block_size(to_int32("block_size", reader.take<int64_t>())) {}

  Call plan(const AttentionArguments& arguments, Planner::NsaFunction& function) const {
    const attentile_attention_problem problem = describe_problem(arguments);
    attentile_nsa_lists lists = default_lists();
    lists.block_size = block_size;
    lists.count = check_lists(arguments, problem.k_heads);
    lists.gated = static_cast<int32_t>(gates.has_value());
    if (gates) {
      check_device("gates", *gates, problem.device);
      check_dtype("gates", *gates, kInputTypes);
      check_shape("gates", *gates, "q's, with 3 as the last axis",
                  per_token(arguments, problem.q_heads, kBranches));
    }
    if (compression_out) check_like_out("compression_out", *compression_out, arguments);
    if (window_out) check_like_out("window_out", *window_out, arguments);
    return {arguments, problem, {function, lists}};
  }

  attentile_nsa_selection_tensors add_to(RunScope& scope, const Call& call) const {
    attentile_nsa_selection_tensors tensors;
    attentile_nsa_selection_tensors_init(&tensors, sizeof(tensors));
    tensors.blocks = add_words(scope, blocks);
    if (counts) {
      // Its heads are the operand's row, so each of its axes is one place too early.
      const attentile_input input = add_words(scope, *counts);
      tensors.counts = {input.data, {input.strides.token, input.strides.head, 1}};
    }
    if (gates) tensors.gates = scope.add_input(Operand(*gates), {ScalarType::Float, kBranches});
    if (compression_out) {
      tensors.compression_out = scope.add_input(Operand(*compression_out), call.value_format());
    }
    if (window_out) tensors.window_out = scope.add_input(Operand(*window_out), call.value_format());
    return tensors;
  }

  Tensor blocks;
  Optional counts, gates, compression_out, window_out;
  int32_t block_size;

 private:
  // Returns the entries of each.
  int32_t check_lists(const AttentionArguments& arguments, int64_t k_heads) const {
    const int64_t count = blocks.dim() > 0 ? blocks.sizes().back() : 0;
    const ResultSizes sizes = per_token(arguments, k_heads, count);
    check_device("blocks", blocks, arguments.q.device());
    check_dtype("blocks", blocks, kLengthTypes);
    check_shape("blocks", blocks, "q's tokens, the key heads and a list", sizes);
    if (count < 1 || count > kMostBlocks) {
      reject_shape("blocks", blocks, "a list must have 1 to ", kMostBlocks, " entries");
    }
    if (counts) {
      check_device("counts", *counts, arguments.q.device());
      check_dtype("counts", *counts, kLengthTypes);
      check_shape("counts", *counts, "q's tokens and the key heads",
                  Sizes(sizes).first(sizes.rank - 1));
    }
    return static_cast<int32_t>(count);
  }

  static attentile_input add_words(RunScope& scope, const Tensor& words) {
    const bool is_wide = words.scalar_type() == ScalarType::Long;
    return scope.add_input(is_wide ? Operand(saturate_lengths(words)) : Operand(words),
                           {ScalarType::Int, words.sizes().back()});
  }
};

// Shaped like the output, if it is wanted.
class OptionalRows {
 public:
  OptionalRows(bool wanted, const Call& call) : device_(call.problem().device) {
    if (!wanted) return;
    const RowFormat format = call.value_format();
    rows_.emplace(allocate(out_sizes(call.arguments()), format.dtype, device_), format);
  }

  attentile_output output() const { return rows_ ? rows_->output() : attentile_output{}; }
  StableIValue finish() const { return boxed(rows_ ? rows_->finish() : allocate_absent(device_)); }

 private:
  int32_t device_;
  std::optional<RowResult> rows_;
};

void selection(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  AttentionReader reader(stack);
  const bool keeps_own_output = reader.take<bool>();
  const bool returns_max = reader.take<bool>();
  const Selection own(reader);
  const AttentionArguments arguments = reader.take_attention_arguments();
  const Call call = own.plan(arguments, attentile_nsa_selection_plan);

  const int32_t device = call.problem().device;
  RunScope scope(call);
  attentile_nsa_selection_tensors tensors = own.add_to(scope, call);
  const OptionalRows out(true, call);
  const OptionalRows own_out(keeps_own_output && own.gates, call);
  Tensor lse = allocate_if(arguments.return_lse, lse_sizes(arguments), device);
  Tensor max_logits = allocate_if(returns_max, lse_sizes(arguments), device);
  scope.tensors().out = out.output();
  tensors.selection_out = own_out.output();
  if (arguments.return_lse) scope.tensors().lse = {lse.mutable_data_ptr(), lse_strides(lse)};
  if (returns_max) tensors.max_logits = {max_logits.mutable_data_ptr(), lse_strides(max_logits)};

  const size_t bytes = attentile_nsa_workspace_bytes(call.plan());
  const attentile_stream stream = current_stream(device);
  check(attentile_nsa_selection_run(call.plan(), &scope.tensors(), &tensors,
                                    scope.allocate_workspace(bytes), bytes, &stream));
  stack[0] = out.finish();
  stack[1] = boxed(std::move(lse));
  stack[2] = own_out.finish();
  stack[3] = boxed(std::move(max_logits));
}

void selection_backward(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  AttentionReader reader(stack);
  const auto d_out = reader.take<Tensor>();
  const auto d_lse = reader.take<Optional>();
  const auto own_out = reader.take<Tensor>();
  const auto lse = reader.take<Tensor>();
  const Selection own(reader);
  const AttentionArguments arguments = reader.take_attention_arguments();
  const Call call = own.plan(arguments, attentile_nsa_selection_backward_plan);
  check_like_out("d_out", d_out, arguments);
  check_like_out("out", own_out, arguments);
  check_like_lse("lse", lse, arguments);
  if (d_lse) check_like_lse("d_lse", *d_lse, arguments);

  const attentile_attention_problem& problem = call.problem();
  RunScope scope(call);
  attentile_nsa_selection_tensors tensors = own.add_to(scope, call);
  scope.tensors().out = as_output(scope.add_input(Operand(own_out), call.value_format()));
  scope.tensors().lse = as_output({lse.const_data_ptr(), lse_strides(lse)});
  if (own.gates) tensors.selection_out = scope.tensors().out;

  const RowResult d_q(allocate_gradient(arguments.q), call.key_format());
  const RowResult d_k(allocate_gradient(arguments.k), call.key_format());
  const RowResult d_v(allocate_gradient(arguments.v), call.value_format());
  attentile_attention_gradients gradients;
  attentile_attention_gradients_init(&gradients, sizeof(gradients));
  gradients.d_out = scope.add_input(Operand(d_out), call.value_format());
  if (d_lse) gradients.d_lse = {d_lse->const_data_ptr(), lse_strides(*d_lse)};
  gradients.d_q = d_q.output();
  gradients.d_k = d_k.output();
  gradients.d_v = d_v.output();

  Tensor d_gates = allocate_if(own.gates.has_value(),
                               per_token(arguments, problem.q_heads, kBranches), problem.device);
  const OptionalRows d_compression(own.compression_out.has_value(), call);
  const OptionalRows d_window(own.window_out.has_value(), call);
  attentile_nsa_selection_gradients own_gradients;
  attentile_nsa_selection_gradients_init(&own_gradients, sizeof(own_gradients));
  if (own.gates) own_gradients.d_gates = output_of(d_gates);
  own_gradients.d_compression_out = d_compression.output();
  own_gradients.d_window_out = d_window.output();

  const size_t bytes = attentile_nsa_workspace_bytes(call.plan());
  const attentile_stream stream = current_stream(problem.device);
  check(attentile_nsa_selection_backward_run(call.plan(), &scope.tensors(), &tensors, &gradients,
                                             &own_gradients, scope.allocate_workspace(bytes), bytes,
                                             &stream));
  stack[0] = boxed(d_q.finish());
  stack[1] = boxed(d_k.finish());
  stack[2] = boxed(d_v.finish());
  stack[3] = boxed(std::move(d_gates));
  stack[4] = d_compression.finish();
  stack[5] = d_window.finish();
}

void implement_on_device(abi::StableLibrary& library) {
  library.impl("nsa_select", select);
  library.impl("nsa_selection", selection);
  library.impl("nsa_selection_backward", selection_backward);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(attentile, library) {
  const std::string attention = std::string(", ") + kAttentionParameters;
  const std::string shared = kSelectionParameters + attention;
  library.def(("nsa_select(" + (kSelectParameters + attention) + ") -> (Tensor, Tensor)").c_str());
  library.def(("nsa_selection(bool keep_own_output, bool return_max_logits, " + shared +
               ") -> (Tensor, Tensor, Tensor, Tensor)")
                  .c_str());
  library.def(("nsa_selection_backward(Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, " +
               shared + ") -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)")
                  .c_str());
}

STABLE_TORCH_LIBRARY_IMPL(attentile, CPU, library) { implement_on_device(library); }

STABLE_TORCH_LIBRARY_IMPL(attentile, CUDA, library) { implement_on_device(library); }

}  // namespace attentile::binding
