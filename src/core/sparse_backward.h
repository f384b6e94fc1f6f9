// The backward pass of sparse attention and of DeepSeek-V4's. For each of a token's entries:
//
//   weight  = min(exp(logit - lse), 1)
//   d_score = scale * weight * (d_out · value - delta),  where delta = d_out · out - d_lse
//   term    = the sum over heads of d_score * q, plus weight * d_out in the value's channels
//
// d_q is the sum of d_score * key, and a slot's gradient that of the terms of all entries that name
// it. If the output was turned back, d_out is turned forward once delta is known.
#pragma once

#include <cstdint>
#include <memory>

#include "core/key_segments.h"
#include "core/numeric.h"
#include "core/problem.h"
#include "core/sparse.h"
#include "core/status.h"
#include "core/token_slots.h"

namespace attentile {

using SparseGradients = attentile_sparse_attention_gradients;
using V4Gradients = attentile_v4_attention_gradients;

Status validate_backward(const SegmentedProblem& problem);
// Afterwards the strides of the caches' gradients count bytes.
Status validate_gradients(const SegmentedProblem& problem, const SegmentedTensors& tensors,
                          SparseGradients& gradients);

// Slots and entries are counted through both segments, and tokens through the batch.
struct SparseBackwardShape {
  explicit SparseBackwardShape(const SegmentedProblem& problem);

  ATTENTILE_HOST_DEVICE TokenPlace place(int32_t token) const {
    return {batch_tokens.quotient(token), batch_tokens.remainder(token)};
  }

  attentile_dtype dtype;
  Divisor batch_tokens;
  int32_t tokens;
  int32_t heads;
  int32_t head_dim;
  int32_t slots;
  int32_t entries;  // the most that a token has
  float scale;
};

// Where a slot's row is, in two caches or in their gradients. The strides count bytes.
class SlotRows {
 public:
  template <class Tensor>
  SlotRows(const SparseProblem& problem, const Tensor& first, const Tensor& second)
      : first_(problem.keys, {{first.data, first.strides}, {}, {}}),
        second_(problem.extra_keys, {{second.data, second.strides}, {}, {}}) {}

  ATTENTILE_HOST_DEVICE uintptr_t address(int32_t slot) const {
    return first_.holds(slot) ? first_.key_address(slot)
                              : second_.key_address(slot - static_cast<int32_t>(first_.slots()));
  }

 private:
  KeyList first_;
  KeyList second_;
};

struct SparseBackwardCall {
  SparseBackwardCall(const SegmentedProblem& problem, const SegmentedTensors& tensors,
                     const SparseGradients& gradients);

  SparseBackwardShape shape;
  KeySegments segments;
  OutputRotation rotation;
  SlotRows keys;
  SlotRows d_keys;
  attentile_input q;
  attentile_input out;
  attentile_input lse;
  attentile_input d_out;
  attentile_input d_lse;  // may be null
  attentile_output d_q;
  const float* sinks;
};

class SparseBackwardPlan : public BackendPlan {
 public:
  // Each back end has one function of this type.
  using Planner = Status(const SegmentedProblem& problem,
                         std::unique_ptr<SparseBackwardPlan>& plan);

  explicit SparseBackwardPlan(const SegmentedProblem& problem) : problem_(problem) {}

  const SegmentedProblem& problem() const { return problem_; }
  virtual Status run(const SegmentedTensors& tensors, const SparseGradients& gradients,
                     void* workspace, const Stream& stream) const = 0;

 private:
  SegmentedProblem problem_;
};

}  // namespace attentile
