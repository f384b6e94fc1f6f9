// NSA's selection on the CPU: the plans, and the kernels that each instruction set has a copy of.
#pragma once

#include <cstdint>
#include <span>

#include "core/nsa.h"

namespace attentile::cpu {

SelectPlan::Planner plan_select;
SelectionPlan::Planner plan_selection;
SelectionBackwardPlan::Planner plan_selection_backward;

// The heads of one token that read one key head.
struct TokenGroup {
  const NsaProblem& problem;
  const AttentionTensors& tensors;
  const PageTable& pages;
  Sequence sequence;
  int32_t token;
  int32_t k_head;

  int32_t first_head() const { return k_head * problem.group(); }
  int64_t offset(const Strides& strides, int32_t head) const {
    return offset_of(strides, sequence.q_slab, token, head);
  }
};

// A thread's memory. A strip is 16 heads, which its arrays have side by side but for the `_rows`.
struct alignas(64) NsaScratch {
  static constexpr int32_t kHeads = 16;
  static constexpr int32_t kKeys = 64;
  static constexpr int32_t kWidth = kMaxBackwardDim;

  float queries[kWidth * kHeads];
  float d_outs[kWidth * kHeads];
  float outputs[kWidth * kHeads];
  float query_rows[kHeads * kWidth];
  float d_out_rows[kHeads * kWidth];
  float keys[kKeys * kWidth];
  float values[kKeys * kWidth];
  float weights[kKeys * kHeads];
  float d_scores[kKeys * kHeads];
};

// FP32 gradients of one head's keys and values, before the scale. They have NsaScratch::kHeads
// spare rows, and rows of whole cache lines.
struct KeySumRows {
  float* keys;
  float* values;
  int32_t key_stride;
  int32_t value_stride;
};

// `spans` are the keys that the token sees, at most NsaScratch::kKeys in each.
struct NsaKernels {
  // Gives each of the first `seen` entries its weight, summed over the group.
  void (*weigh)(const TokenGroup& group, int32_t seen, float* weights, NsaScratch& scratch);
  void (*attend)(const TokenGroup& group, const SelectionTensors& tensors,
                 std::span<const Range> spans, NsaScratch& scratch);
  // Writes d_q and adds to `sums`.
  void (*differentiate)(const TokenGroup& group, const SelectionTensors& tensors,
                        const SelectionGradients& gradients, std::span<const Range> spans,
                        const KeySumRows& sums, NsaScratch& scratch);
};

namespace baseline {
extern const NsaKernels kNsaKernels;
}

namespace avx2 {
extern const NsaKernels kNsaKernels;
}

namespace avx512 {
extern const NsaKernels kNsaKernels;
}

}  // namespace attentile::cpu
