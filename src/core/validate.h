// The one gate that attention's input passes, on every back end.
#pragma once

#include <cstdint>

#include "core/checks.h"
#include "core/problem.h"
#include "core/status.h"

namespace attentile {

// Checks the problem and resolves its defaults: afterwards `scale` and the types are set, and each
// `max_seqlen` lies between 0 and its side's token count.
Status validate_problem(AttentionProblem& problem);

// Refuses a validated problem that has no backward pass.
Status validate_backward(const AttentionProblem& problem);

// Checks the pointers to lengths alone.
Status validate_lengths(const AttentionProblem& problem, const AttentionTensors& tensors);

// Checks the tensors against a validated problem, and normalises their strides. With q_latent,
// k_scale is then v_scale.
Status validate_tensors(const AttentionProblem& problem, AttentionTensors& tensors);

// The same without out and lse.
Status validate_inputs(const AttentionProblem& problem, AttentionTensors& tensors);

// Likewise, after validate_tensors.
Status validate_gradients(const AttentionProblem& problem, const AttentionTensors& tensors,
                          AttentionGradients& gradients);

// Turns ATTENTILE_BAD_* bits into a message.
Status check_error_bits(uint32_t bits);

}  // namespace attentile
