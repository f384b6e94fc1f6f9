// The C++17 layer over two_segment.h.
#ifndef ATTENTILE_TWO_SEGMENT_HPP_
#define ATTENTILE_TWO_SEGMENT_HPP_

#include <cstddef>

#include "attentile/attentile.hpp"
#include "attentile/two_segment.h"

namespace attentile {

// Each returns its struct with every default set.
inline attentile_two_segment_attention_problem two_segment_attention_problem() noexcept {
  attentile_two_segment_attention_problem problem;
  attentile_two_segment_attention_problem_init(&problem, sizeof(problem));
  return problem;
}

inline attentile_two_segment_attention_tensors two_segment_attention_tensors() noexcept {
  attentile_two_segment_attention_tensors tensors;
  attentile_two_segment_attention_tensors_init(&tensors, sizeof(tensors));
  return tensors;
}

// Attention over compressed entries and a window, under one softmax.
class TwoSegmentAttentionPlan : public detail::OwnedPlan {
 public:
  explicit TwoSegmentAttentionPlan(const attentile_two_segment_attention_problem& problem)
      : OwnedPlan(attentile_two_segment_attention_plan, problem) {}

  size_t workspace_bytes() const noexcept {
    return attentile_two_segment_attention_workspace_bytes(get());
  }

  void run(const attentile_two_segment_attention_tensors& tensors, void* workspace,
           size_t workspace_size, const attentile_stream& stream = {}) const {
    check(attentile_two_segment_attention_run(get(), &tensors, workspace, workspace_size, &stream));
  }
};

}  // namespace attentile

#endif  // ATTENTILE_TWO_SEGMENT_HPP_
