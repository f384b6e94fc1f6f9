// The versions and defaults of attention's structs, which NSA's operators take too.
#pragma once

#include <cstddef>

#include "api/entry.h"
#include "core/problem.h"

namespace attentile {

template <>
inline constexpr size_t kFirstBytes<AttentionProblem> =
    ATTENTILE_END_OF(AttentionProblem, reserved);
template <>
inline constexpr size_t kFirstBytes<AttentionTensors> =
    ATTENTILE_END_OF(AttentionTensors, dropout_seed);
template <>
inline constexpr size_t kFirstBytes<AttentionGradients> =
    ATTENTILE_END_OF(AttentionGradients, d_mask);

template <>
inline void set_defaults(AttentionProblem& problem) {
  problem.max_seqlen_q = problem.max_seqlen_k = -1;
  problem.window_left = problem.window_right = -1;
  problem.mask_batch = problem.mask_heads = problem.mask_tokens = 1;
}

}  // namespace attentile
