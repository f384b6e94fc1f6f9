// The C++17 layer over v4_attention.h.
#ifndef ATTENTILE_V4_ATTENTION_HPP_
#define ATTENTILE_V4_ATTENTION_HPP_

#include <cstddef>

#include "attentile/attentile.hpp"
#include "attentile/v4_attention.h"

namespace attentile {

// Each returns its struct with every default set.
inline attentile_v4_attention_problem v4_attention_problem() noexcept {
  attentile_v4_attention_problem problem;
  attentile_v4_attention_problem_init(&problem, sizeof(problem));
  return problem;
}

inline attentile_v4_attention_tensors v4_attention_tensors() noexcept {
  attentile_v4_attention_tensors tensors;
  attentile_v4_attention_tensors_init(&tensors, sizeof(tensors));
  return tensors;
}

inline attentile_v4_attention_gradients v4_attention_gradients() noexcept {
  attentile_v4_attention_gradients gradients;
  attentile_v4_attention_gradients_init(&gradients, sizeof(gradients));
  return gradients;
}

// Attention over a window of recent tokens and compressed entries.
class V4AttentionPlan : public detail::OwnedPlan {
 public:
  explicit V4AttentionPlan(const attentile_v4_attention_problem& problem)
      : OwnedPlan(attentile_v4_attention_plan, problem) {}

  size_t workspace_bytes() const noexcept { return attentile_v4_attention_workspace_bytes(get()); }

  void run(const attentile_v4_attention_tensors& tensors, void* workspace, size_t workspace_size,
           const attentile_stream& stream = {}) const {
    check(attentile_v4_attention_run(get(), &tensors, workspace, workspace_size, &stream));
  }
};

class V4AttentionBackwardPlan : public detail::OwnedPlan {
 public:
  explicit V4AttentionBackwardPlan(const attentile_v4_attention_problem& problem)
      : OwnedPlan(attentile_v4_attention_backward_plan, problem) {}

  size_t workspace_bytes() const noexcept {
    return attentile_v4_attention_backward_workspace_bytes(get());
  }

  void run(const attentile_v4_attention_tensors& tensors,
           const attentile_v4_attention_gradients& gradients, void* workspace,
           size_t workspace_size, const attentile_stream& stream = {}) const {
    check(attentile_v4_attention_backward_run(get(), &tensors, &gradients, workspace,
                                              workspace_size, &stream));
  }
};

}  // namespace attentile

#endif  // ATTENTILE_V4_ATTENTION_HPP_
