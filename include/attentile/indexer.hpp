// The C++17 layer over attentile/indexer.h.
#ifndef ATTENTILE_INDEXER_HPP_
#define ATTENTILE_INDEXER_HPP_

#include <cstddef>

#include "attentile/attentile.hpp"
#include "attentile/indexer.h"

namespace attentile {

// Each returns its struct with every default set.
inline attentile_indexer_problem indexer_problem() noexcept {
  attentile_indexer_problem problem;
  attentile_indexer_problem_init(&problem, sizeof(problem));
  return problem;
}

inline attentile_indexer_tensors indexer_tensors() noexcept {
  attentile_indexer_tensors tensors;
  attentile_indexer_tensors_init(&tensors, sizeof(tensors));
  return tensors;
}

inline attentile_topk_problem topk_problem() noexcept {
  attentile_topk_problem problem;
  attentile_topk_problem_init(&problem, sizeof(problem));
  return problem;
}

inline attentile_topk_tensors topk_tensors() noexcept {
  attentile_topk_tensors tensors;
  attentile_topk_tensors_init(&tensors, sizeof(tensors));
  return tensors;
}

// The indexer's logits, or the keys with the largest.
class IndexerPlan : public detail::OwnedPlan {
 public:
  explicit IndexerPlan(const attentile_indexer_problem& problem)
      : OwnedPlan(attentile_indexer_plan, problem) {}

  size_t workspace_bytes() const noexcept { return attentile_indexer_workspace_bytes(get()); }

  void run(const attentile_indexer_tensors& tensors, void* workspace, size_t workspace_size,
           const attentile_stream& stream = {}) const {
    check(attentile_indexer_run(get(), &tensors, workspace, workspace_size, &stream));
  }
};

// Where the largest scores of each row are.
class TopkPlan : public detail::OwnedPlan {
 public:
  explicit TopkPlan(const attentile_topk_problem& problem)
      : OwnedPlan(attentile_topk_plan, problem) {}

  void run(const attentile_topk_tensors& tensors, const attentile_stream& stream = {}) const {
    check(attentile_topk_run(get(), &tensors, &stream));
  }
};

}  // namespace attentile

#endif  // ATTENTILE_INDEXER_HPP_
