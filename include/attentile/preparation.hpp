// The C++17 layer over preparation.h.
#ifndef ATTENTILE_PREPARATION_HPP_
#define ATTENTILE_PREPARATION_HPP_

#include "attentile/attentile.hpp"
#include "attentile/preparation.h"

namespace attentile {

// Each returns its struct with every default set.
inline attentile_prepare_query_problem prepare_query_problem() noexcept {
  attentile_prepare_query_problem problem;
  attentile_prepare_query_problem_init(&problem, sizeof(problem));
  return problem;
}

inline attentile_prepare_query_tensors prepare_query_tensors() noexcept {
  attentile_prepare_query_tensors tensors;
  attentile_prepare_query_tensors_init(&tensors, sizeof(tensors));
  return tensors;
}

inline attentile_write_cache_problem write_cache_problem() noexcept {
  attentile_write_cache_problem problem;
  attentile_write_cache_problem_init(&problem, sizeof(problem));
  return problem;
}

inline attentile_write_cache_tensors write_cache_tensors() noexcept {
  attentile_write_cache_tensors tensors;
  attentile_write_cache_tensors_init(&tensors, sizeof(tensors));
  return tensors;
}

// Turns, packs and quantises the queries of MLA and of its indexer.
class PrepareQueryPlan : public detail::OwnedPlan {
 public:
  explicit PrepareQueryPlan(const attentile_prepare_query_problem& problem)
      : OwnedPlan(attentile_prepare_query_plan, problem) {}

  void run(const attentile_prepare_query_tensors& tensors,
           const attentile_stream& stream = {}) const {
    check(attentile_prepare_query_run(get(), &tensors, &stream));
  }
};

// Normalises, turns and quantises new keys, and puts them in their slots.
class WriteCachePlan : public detail::OwnedPlan {
 public:
  explicit WriteCachePlan(const attentile_write_cache_problem& problem)
      : OwnedPlan(attentile_write_cache_plan, problem) {}

  void run(const attentile_write_cache_tensors& tensors,
           const attentile_stream& stream = {}) const {
    check(attentile_write_cache_run(get(), &tensors, &stream));
  }
};

}  // namespace attentile

#endif  // ATTENTILE_PREPARATION_HPP_
