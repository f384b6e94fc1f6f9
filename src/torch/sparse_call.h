// What the operators of sparse attention and of DeepSeek-V4's share.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "attentile/sparse.h"
#include "checks.h"
#include "inputs.h"
#include "runtime.h"
#include "stack.h"

namespace attentile::binding {

inline constexpr int64_t kSparseValueDim = 512;

enum class Pass : uint8_t { kForward, kBackward };

int32_t small_count(const char* name, int64_t value);

// Checks a cache's dtype and its last axis, for queries of that width.
attentile_key_format key_format_of(const char* name, const Tensor& cache, const Tensor& q);
// The first two axes are the pages and their tokens, or with `is_one_page` the first is the tokens.
attentile_input add_cache(Inputs& inputs, const char* name, const Tensor& cache, bool is_one_page);

// `lists` has a row for each token.
attentile_input add_lists(Inputs& inputs, const Tensor& lists);
void check_lists(const char* name, const Tensor& indices, const Tensor& q);
void check_sinks(const std::optional<Tensor>& sinks, const Tensor& q);

// The fields that both problems have, from arguments that both operators have.
template <class Arguments, class Problem>
void describe_queries(const Arguments& arguments, Problem& problem) {
  const Tensor& q = arguments.q;
  problem.device = q.device();
  check_dtype("q", q, kInputTypes);
  if (q.dim() != 3 && q.dim() != 4) {
    reject_shape("q", q, "it must be [batch, tokens, heads, width] or [tokens, heads, width]");
  }
  const Sizes sizes = q.sizes().last(3);
  problem.dtype = api_dtype(q.scalar_type());
  problem.batch = q.dim() == 3 ? 1 : q.size(0);
  problem.tokens = sizes[0];
  problem.heads = sizes[1];
  check_sinks(arguments.sinks, q);
  problem.has_scale = static_cast<int32_t>(arguments.scale.has_value());
  problem.scale = static_cast<float>(arguments.scale.value_or(0));
  problem.num_splits = small_count("num_splits", arguments.num_splits);
  problem.sm_margin = small_count("sm_margin", arguments.sm_margin);
  if (problem.device == ATTENTILE_DEVICE_CPU) {
    problem.cpu_threads = static_cast<int32_t>(torch::stable::get_num_threads());
  }
  check(attentile_select_backend(ATTENTILE_BACKEND_AUTO, problem.device, &problem.backend));
}

// A plan, and the tensors that follow from q's shape. These plans take less time to make than to
// look up.
class SparseCall {
 public:
  size_t workspace_bytes() const { return attentile_sparse_attention_workspace_bytes(plan_.get()); }
  const attentile_plan* plan() const { return plan_.get(); }
  std::string explain() const;
  RowFormat format(int64_t width) const;
  Tensor allocate_out() const;
  void check_like_out(const char* name, const Tensor& tensor) const;
  void check_destinations(const Tensor& out, const std::optional<Tensor>& workspace) const;

 protected:
  // `q` outlives the calls below.
  template <class Problem>
  void make_plan(attentile_status (*planner)(const Problem*, attentile_plan**),
                 const Problem& problem, const Tensor& q) {
    attentile_plan* made = nullptr;
    check(planner(&problem, &made));
    plan_.reset(made);
    q_ = &q;
    on_cpu_ = problem.backend == ATTENTILE_BACKEND_CPU;
  }

  Tensor allocate_statistic(bool wanted, bool tokens_first, attentile_output& described) const;

  // Adds q, the sinks and the output to `tensors`.
  template <class Tensors>
  void launch(attentile_status (*run)(const attentile_plan*, const Tensors*, void*, size_t,
                                      const attentile_stream*),
              Inputs& inputs, Tensors& tensors, const std::optional<Tensor>& sinks,
              const Tensor& out, const std::optional<Tensor>& workspace) const {
    tensors.q = inputs.add_input(Operand(*q_), format(q_->sizes().back()));
    tensors.sinks = static_cast<const float*>(inputs.add_vectors(sinks, ScalarType::Float).data);
    out.mutable_data_ptr();  // gives a copy-on-write tensor memory of its own
    const Operand destination(out);
    const bool in_place =
        destination.has_format(format(kSparseValueDim)) && !inputs.may_overlap_inputs(destination);
    const Operand written = in_place ? destination : Operand(allocate_out());
    tensors.out = {written.data(), written.strides()};

    const std::array needed{static_cast<int64_t>(workspace_bytes())};
    const Tensor scratch =
        workspace ? *workspace : allocate(needed, ScalarType::Byte, inputs.device());
    void* const scratch_data = scratch.mutable_data_ptr();
    if (inputs.may_overlap_inputs(Operand(scratch)) || destination.may_overlap(Operand(scratch))) {
      reject("workspace overlaps an input or out; it needs memory of its own");
    }
    const attentile_stream stream = current_stream(inputs.device());
    check(run(plan_.get(), &tensors, scratch_data, scratch.numel(), &stream));
    if (!in_place) destination.copy_from(written);
  }

 private:
  std::vector<int64_t> out_sizes() const;

  const Tensor* q_ = nullptr;
  bool on_cpu_ = false;
  std::unique_ptr<attentile_plan, decltype(&attentile_plan_destroy)> plan_{nullptr,
                                                                           attentile_plan_destroy};
};

// The operators `name`, `name`_out and explain_`name`. Call::run leaves its statistics on a stack.
template <class Call>
void implement_sparse_call(abi::StableLibrary& library, const std::string& name) {
  library.impl(name.c_str(), [](StableIValue* stack, uint64_t, uint64_t) {
    StackReader reader(stack);
    const Call call(reader);
    Tensor out = call.allocate_out();
    call.run(out, std::nullopt, stack + 1);
    stack[0] = boxed(std::move(out));
  });
  library.impl((name + "_out").c_str(), [](StableIValue* stack, uint64_t, uint64_t) {
    StackReader reader(stack);
    const auto out = reader.take<Tensor>();
    const auto workspace = reader.take<std::optional<Tensor>>();
    const Call call(reader);
    call.check_destinations(out, workspace);
    call.run(out, workspace, stack);
  });
  library.impl(("explain_" + name).c_str(), [](StableIValue* stack, uint64_t, uint64_t) {
    StackReader reader(stack);
    const Call call(reader);
    stack[0] = abi::from(call.explain());
    stack[1] = abi::from(static_cast<int64_t>(call.workspace_bytes()));
  });
}

}  // namespace attentile::binding
