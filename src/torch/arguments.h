// The arguments of attention, and their checks.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "attentile/attentile.h"
#include "operand.h"

namespace attentile::binding {

struct AttentionArguments {
  Tensor q, k, v;
  bool return_lse;
  bool causal;
  std::optional<double> scale;
  std::optional<int64_t> window_left, window_right;
  bool top_left;
  std::optional<int64_t> chunk;
  std::optional<double> softcap;
  std::optional<int64_t> q_offset, k_offset;
  std::optional<int64_t> max_seqlen_q, max_seqlen_k;
  std::optional<int64_t> sm_margin;
  std::optional<double> dropout;
  bool deterministic;
  std::optional<Tensor> sinks, alibi_slopes, key_mask, key_bias, mask;
  std::optional<Tensor> cu_seqlens_q, cu_seqlens_k, seqlens_q, seqlens_k;
  std::optional<Tensor> seed;  // of dropout
};

// What the backward pass takes besides the forward's arguments.
struct BackwardArguments {
  std::optional<Tensor> d_out, d_lse;
  Tensor out, lse;
  bool wants_sinks, wants_key_bias, wants_mask;
};

// Checks every argument, and describes the call as the user made it: before any padding.
attentile_attention_problem describe_problem(const AttentionArguments& arguments);
attentile_attention_problem describe_backward_problem(const AttentionArguments& arguments,
                                                      const BackwardArguments& backward);

std::vector<int64_t> out_sizes(const AttentionArguments& arguments);
std::vector<int64_t> lse_sizes(const AttentionArguments& arguments);
void check_out(const AttentionArguments& arguments, const Tensor& out);

// The mask, broadcast without a copy, with its axes in the C API's order.
Operand broadcast_mask(const Tensor& mask, int64_t k_tokens);

}  // namespace attentile::binding
