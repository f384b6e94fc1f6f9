// The C++17 layer over indexer_loss.h.
#ifndef ATTENTILE_INDEXER_LOSS_HPP_
#define ATTENTILE_INDEXER_LOSS_HPP_

#include <cstddef>

#include "attentile/attentile.hpp"
#include "attentile/indexer_loss.h"

namespace attentile {

// Each returns its struct with every default set.
inline attentile_indexer_loss_problem indexer_loss_problem() noexcept {
  attentile_indexer_loss_problem problem;
  attentile_indexer_loss_problem_init(&problem, sizeof(problem));
  return problem;
}

inline attentile_indexer_loss_tensors indexer_loss_tensors() noexcept {
  attentile_indexer_loss_tensors tensors;
  attentile_indexer_loss_tensors_init(&tensors, sizeof(tensors));
  return tensors;
}

inline attentile_indexer_loss_gradients indexer_loss_gradients() noexcept {
  attentile_indexer_loss_gradients gradients;
  attentile_indexer_loss_gradients_init(&gradients, sizeof(gradients));
  return gradients;
}

// The indexer's KL loss for each token, and its gradients.
class IndexerLossPlan : public detail::OwnedPlan {
 public:
  explicit IndexerLossPlan(const attentile_indexer_loss_problem& problem)
      : OwnedPlan(attentile_indexer_loss_plan, problem) {}

  size_t workspace_bytes() const noexcept { return attentile_indexer_loss_workspace_bytes(get()); }

  size_t backward_workspace_bytes() const noexcept {
    return attentile_indexer_loss_backward_workspace_bytes(get());
  }

  void run(const attentile_indexer_loss_tensors& tensors, void* workspace, size_t workspace_size,
           const attentile_stream& stream = {}) const {
    check(attentile_indexer_loss_run(get(), &tensors, workspace, workspace_size, &stream));
  }

  void run_backward(const attentile_indexer_loss_tensors& tensors,
                    const attentile_indexer_loss_gradients& gradients, void* workspace,
                    size_t workspace_size, const attentile_stream& stream = {}) const {
    check(attentile_indexer_loss_backward_run(get(), &tensors, &gradients, workspace,
                                              workspace_size, &stream));
  }
};

}  // namespace attentile

#endif  // ATTENTILE_INDEXER_LOSS_HPP_
