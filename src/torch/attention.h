// The attention operator: from PyTorch's tensors to a plan and a run.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "arguments.h"
#include "attentile/attentile.h"
#include "operand.h"

namespace attentile::binding {

// A checked and planned call. Making one copies nothing and launches nothing.
class AttentionCall {
 public:
  explicit AttentionCall(const AttentionArguments& arguments);

  std::string explain() const;
  Tensor allocate_out() const;

  // Returns the LSE, or an empty tensor if it was not asked for.
  Tensor run(const Tensor& out) const;

 private:
  Tensor allocate_lse(attentile_output& lse) const;

  const AttentionArguments& arguments_;
  attentile_attention_problem problem_;
  int64_t row_alignment_ = 1;
  std::unique_ptr<attentile_plan, decltype(&attentile_plan_destroy)> plan_{nullptr,
                                                                           attentile_plan_destroy};
};

}  // namespace attentile::binding
