// The arguments of attention, and their checks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "attentile/attentile.h"
#include "operand.h"

namespace attentile::binding {

struct AttentionOptions {
  bool return_lse = false;
  bool causal = false;
  std::optional<double> scale;
  std::optional<int64_t> window_left, window_right;
  bool top_left = false;
  std::optional<int64_t> chunk;
  std::optional<double> softcap;
  std::optional<int64_t> q_offset, k_offset;
  std::optional<int64_t> max_seqlen_q, max_seqlen_k;
  std::optional<int64_t> sm_margin;
  std::optional<double> dropout;
  std::optional<int64_t> compression_length, compression_stride;
  bool deterministic = false;
  std::optional<Tensor> sinks, alibi_slopes, key_mask, key_bias, mask;
  std::optional<Tensor> cu_seqlens_q, cu_seqlens_k, seqlens_q, seqlens_k;
  std::optional<Tensor> key_ranges, block_mask, block_patterns;
  std::optional<Tensor> seed;  // of dropout
  std::optional<Tensor> page_table, tree_mask, k_scale, v_scale, q_latent, schedule;
  std::optional<double> k_scale_value, v_scale_value;  // a scale that was given as a number
  // MLA: k and v are one cache, and this many of its columns, and of q's, are the latent ones.
  std::optional<int64_t> latent_dim;
  std::optional<int64_t> num_splits;
  bool batch_invariant = false;
};

// For an FP8 q, and for an output of another type than the default.
struct Scaling {
  std::optional<Tensor> q_scale, out_scale;
  std::optional<double> q_scale_value, out_scale_value;
  std::optional<ScalarType> out_dtype;
};

struct AttentionArguments : AttentionOptions {
  Tensor q, k, v;
  Scaling scaling{};
  std::optional<attentile_fp8_method> fp8_method = std::nullopt;  // makes the call fp8_attention
};

struct ScheduleArguments {
  Tensor out, seqlens_k;
  std::optional<Tensor> cu_seqlens_q, seqlens_q;
  int64_t q_heads, k_heads, head_dim, value_dim, q_tokens;
  std::optional<int64_t> max_seqlen_q;
  bool causal;
  std::optional<int64_t> window_left, window_right;
  bool top_left;
  std::optional<int64_t> chunk;
  bool fp8_cache;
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
attentile_attention_problem describe_schedule_problem(const ScheduleArguments& arguments);

// The sizes of a result, kept off the heap.
struct ResultSizes {
  Operand::Axes axes;
  size_t rank;

  const int64_t* begin() const { return axes.data(); }
  const int64_t* end() const { return axes.data() + rank; }
};

ScalarType out_dtype(const AttentionArguments& arguments);
// Lets out's dtype stand for out_dtype. One that cannot is left for check_out to report.
void adopt_dtype_of_out(AttentionArguments& arguments, const Tensor& out);

ResultSizes out_sizes(const AttentionArguments& arguments);
ResultSizes lse_sizes(const AttentionArguments& arguments);
void check_like_out(const char* name, const Tensor& tensor, const AttentionArguments& arguments);
void check_like_lse(const char* name, const Tensor& tensor, const AttentionArguments& arguments);
void check_out(const AttentionArguments& arguments, const Tensor& out);
void check_workspace(const AttentionArguments& arguments, const Tensor& workspace, size_t bytes);

// The mask, broadcast without a copy, with its axes in the C API's order.
Operand broadcast_mask(const Tensor& mask, int64_t k_tokens);

}  // namespace attentile::binding
