// What the forward and backward operators share: a plan for their back end, and a run's inputs.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "arguments.h"
#include "attentile/attentile.h"
#include "operand.h"

namespace attentile::binding {

// A planned call, padded as its back end needs. Making one copies nothing and launches nothing.
class Call {
 public:
  using Planner = attentile_status(const attentile_attention_problem*, attentile_plan**);

  Call(const AttentionArguments& arguments, const attentile_attention_problem& problem,
       Planner& planner);

  const AttentionArguments& arguments() const { return arguments_; }
  const attentile_attention_problem& problem() const { return problem_; }
  const attentile_plan* plan() const { return plan_.get(); }
  std::string explain() const;

  RowFormat key_format() const { return {dtype_, problem_.head_dim, row_alignment_}; }
  RowFormat value_format() const { return {dtype_, problem_.value_dim, row_alignment_}; }

 private:
  const AttentionArguments& arguments_;
  attentile_attention_problem problem_;
  ScalarType dtype_;
  int64_t row_alignment_ = 1;
  std::unique_ptr<attentile_plan, decltype(&attentile_plan_destroy)> plan_{nullptr,
                                                                           attentile_plan_destroy};
};

// Makes the call's device current, passes its inputs through the gate, and keeps any copies and the
// workspace alive until the run is on its stream.
class RunScope {
 public:
  explicit RunScope(const Call& call);

  // All but `out` and `lse` are filled in.
  attentile_attention_tensors& tensors() { return tensors_; }

  attentile_input add_input(const Operand& operand, const RowFormat& format);
  bool may_overlap_inputs(const Operand& out) const;
  void* allocate_workspace(size_t bytes);

 private:
  attentile_input add_vectors(const std::optional<Tensor>& tensor, ScalarType dtype);
  const int32_t* add_lengths(std::optional<Tensor> lengths);
  void add_optional_inputs(const AttentionArguments& arguments,
                           const attentile_attention_problem& problem);

  int32_t device_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  attentile_attention_tensors tensors_{};
  std::vector<Operand> inputs_;
  std::optional<Tensor> workspace_;
};

// Of a tensor shaped like the LSE, in the C API's order of axes.
attentile_strides lse_strides(const Tensor& lse);

}  // namespace attentile::binding
