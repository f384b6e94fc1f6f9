// The C++17 layer over v4_compress.h.
#ifndef ATTENTILE_V4_COMPRESS_HPP_
#define ATTENTILE_V4_COMPRESS_HPP_

#include <cstddef>

#include "attentile/attentile.hpp"
#include "attentile/v4_compress.h"

namespace attentile {

// Each returns its struct with every default set.
inline attentile_v4_compress_problem v4_compress_problem() noexcept {
  attentile_v4_compress_problem problem;
  attentile_v4_compress_problem_init(&problem, sizeof(problem));
  return problem;
}

inline attentile_v4_compress_tensors v4_compress_tensors() noexcept {
  attentile_v4_compress_tensors tensors;
  attentile_v4_compress_tensors_init(&tensors, sizeof(tensors));
  return tensors;
}

inline attentile_v4_compress_gradients v4_compress_gradients() noexcept {
  attentile_v4_compress_gradients gradients;
  attentile_v4_compress_gradients_init(&gradients, sizeof(gradients));
  return gradients;
}

// Pools tokens into entries, and puts those in a cache.
class V4CompressPlan : public detail::OwnedPlan {
 public:
  explicit V4CompressPlan(const attentile_v4_compress_problem& problem)
      : OwnedPlan(attentile_v4_compress_plan, problem) {}

  void run(const attentile_v4_compress_tensors& tensors,
           const attentile_stream& stream = {}) const {
    check(attentile_v4_compress_run(get(), &tensors, &stream));
  }
};

class V4CompressBackwardPlan : public detail::OwnedPlan {
 public:
  explicit V4CompressBackwardPlan(const attentile_v4_compress_problem& problem)
      : OwnedPlan(attentile_v4_compress_backward_plan, problem) {}

  size_t workspace_bytes() const noexcept {
    return attentile_v4_compress_backward_workspace_bytes(get());
  }

  void run(const attentile_v4_compress_tensors& tensors,
           const attentile_v4_compress_gradients& gradients, void* workspace,
           size_t workspace_bytes, const attentile_stream& stream = {}) const {
    check(attentile_v4_compress_backward_run(get(), &tensors, &gradients, workspace,
                                             workspace_bytes, &stream));
  }
};

}  // namespace attentile

#endif  // ATTENTILE_V4_COMPRESS_HPP_
