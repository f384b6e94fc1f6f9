// The C++17 layer over nsa.h.
#ifndef ATTENTILE_NSA_HPP_
#define ATTENTILE_NSA_HPP_

#include <cstddef>

#include "attentile/attentile.hpp"
#include "attentile/nsa.h"

namespace attentile {

// Each returns its struct with every default set.
inline attentile_nsa_compress_problem nsa_compress_problem() noexcept {
  attentile_nsa_compress_problem problem;
  attentile_nsa_compress_problem_init(&problem, sizeof(problem));
  return problem;
}

inline attentile_nsa_compress_tensors nsa_compress_tensors() noexcept {
  attentile_nsa_compress_tensors tensors;
  attentile_nsa_compress_tensors_init(&tensors, sizeof(tensors));
  return tensors;
}

inline attentile_nsa_compress_gradients nsa_compress_gradients() noexcept {
  attentile_nsa_compress_gradients gradients;
  attentile_nsa_compress_gradients_init(&gradients, sizeof(gradients));
  return gradients;
}

inline attentile_nsa_lists nsa_lists() noexcept {
  attentile_nsa_lists lists;
  attentile_nsa_lists_init(&lists, sizeof(lists));
  return lists;
}

inline attentile_nsa_select_outputs nsa_select_outputs() noexcept {
  attentile_nsa_select_outputs outputs;
  attentile_nsa_select_outputs_init(&outputs, sizeof(outputs));
  return outputs;
}

inline attentile_nsa_selection_tensors nsa_selection_tensors() noexcept {
  attentile_nsa_selection_tensors tensors;
  attentile_nsa_selection_tensors_init(&tensors, sizeof(tensors));
  return tensors;
}

inline attentile_nsa_selection_gradients nsa_selection_gradients() noexcept {
  attentile_nsa_selection_gradients gradients;
  attentile_nsa_selection_gradients_init(&gradients, sizeof(gradients));
  return gradients;
}

class NsaCompressPlan : public detail::OwnedPlan {
 public:
  explicit NsaCompressPlan(const attentile_nsa_compress_problem& problem)
      : OwnedPlan(attentile_nsa_compress_plan, problem) {}

  void run(const attentile_nsa_compress_tensors& tensors,
           const attentile_stream& stream = {}) const {
    check(attentile_nsa_compress_run(get(), &tensors, &stream));
  }

  void run_backward(const attentile_nsa_compress_tensors& tensors,
                    const attentile_nsa_compress_gradients& gradients,
                    const attentile_stream& stream = {}) const {
    check(attentile_nsa_compress_backward_run(get(), &tensors, &gradients, &stream));
  }
};

class NsaSelectPlan : public detail::OwnedPlan {
 public:
  NsaSelectPlan(const attentile_attention_problem& problem, const attentile_nsa_lists& lists)
      : OwnedPlan(attentile_nsa_select_plan, problem, lists) {}

  size_t workspace_bytes() const noexcept { return attentile_nsa_workspace_bytes(get()); }

  void run(const attentile_attention_tensors& tensors, const attentile_nsa_select_outputs& outputs,
           void* workspace, size_t workspace_size, const attentile_stream& stream = {}) const {
    check(attentile_nsa_select_run(get(), &tensors, &outputs, workspace, workspace_size, &stream));
  }
};

class NsaSelectionPlan : public detail::OwnedPlan {
 public:
  NsaSelectionPlan(const attentile_attention_problem& problem, const attentile_nsa_lists& lists)
      : OwnedPlan(attentile_nsa_selection_plan, problem, lists) {}

  size_t workspace_bytes() const noexcept { return attentile_nsa_workspace_bytes(get()); }

  void run(const attentile_attention_tensors& tensors,
           const attentile_nsa_selection_tensors& selection, void* workspace, size_t workspace_size,
           const attentile_stream& stream = {}) const {
    check(attentile_nsa_selection_run(get(), &tensors, &selection, workspace, workspace_size,
                                      &stream));
  }
};

class NsaSelectionBackwardPlan : public detail::OwnedPlan {
 public:
  NsaSelectionBackwardPlan(const attentile_attention_problem& problem,
                           const attentile_nsa_lists& lists)
      : OwnedPlan(attentile_nsa_selection_backward_plan, problem, lists) {}

  size_t workspace_bytes() const noexcept { return attentile_nsa_workspace_bytes(get()); }

  void run(const attentile_attention_tensors& tensors,
           const attentile_nsa_selection_tensors& selection,
           const attentile_attention_gradients& gradients,
           const attentile_nsa_selection_gradients& selection_gradients, void* workspace,
           size_t workspace_size, const attentile_stream& stream = {}) const {
    check(attentile_nsa_selection_backward_run(get(), &tensors, &selection, &gradients,
                                               &selection_gradients, workspace, workspace_size,
                                               &stream));
  }
};

}  // namespace attentile

#endif  // ATTENTILE_NSA_HPP_
