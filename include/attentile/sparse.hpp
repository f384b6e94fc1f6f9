// The C++17 layer over sparse.h.
#ifndef ATTENTILE_SPARSE_HPP_
#define ATTENTILE_SPARSE_HPP_

#include <cstddef>

#include "attentile/attentile.hpp"
#include "attentile/sparse.h"

namespace attentile {

// Each returns its struct with every default set.
inline attentile_sparse_attention_problem sparse_attention_problem() noexcept {
  attentile_sparse_attention_problem problem;
  attentile_sparse_attention_problem_init(&problem, sizeof(problem));
  return problem;
}

inline attentile_sparse_attention_tensors sparse_attention_tensors() noexcept {
  attentile_sparse_attention_tensors tensors;
  attentile_sparse_attention_tensors_init(&tensors, sizeof(tensors));
  return tensors;
}

inline attentile_sparse_attention_gradients sparse_attention_gradients() noexcept {
  attentile_sparse_attention_gradients gradients;
  attentile_sparse_attention_gradients_init(&gradients, sizeof(gradients));
  return gradients;
}

// Attention over the slots of a cache that each token's list names.
class SparseAttentionPlan : public detail::OwnedPlan {
 public:
  explicit SparseAttentionPlan(const attentile_sparse_attention_problem& problem)
      : OwnedPlan(attentile_sparse_attention_plan, problem) {}

  size_t workspace_bytes() const noexcept {
    return attentile_sparse_attention_workspace_bytes(get());
  }

  void run(const attentile_sparse_attention_tensors& tensors, void* workspace,
           size_t workspace_size, const attentile_stream& stream = {}) const {
    check(attentile_sparse_attention_run(get(), &tensors, workspace, workspace_size, &stream));
  }
};

class SparseAttentionBackwardPlan : public detail::OwnedPlan {
 public:
  explicit SparseAttentionBackwardPlan(const attentile_sparse_attention_problem& problem)
      : OwnedPlan(attentile_sparse_attention_backward_plan, problem) {}

  size_t workspace_bytes() const noexcept {
    return attentile_sparse_attention_backward_workspace_bytes(get());
  }

  void run(const attentile_sparse_attention_tensors& tensors,
           const attentile_sparse_attention_gradients& gradients, void* workspace,
           size_t workspace_size, const attentile_stream& stream = {}) const {
    check(attentile_sparse_attention_backward_run(get(), &tensors, &gradients, workspace,
                                                  workspace_size, &stream));
  }
};

}  // namespace attentile

#endif  // ATTENTILE_SPARSE_HPP_
