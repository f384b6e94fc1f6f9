// The arguments that every operator of attention ends with.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "arguments.h"
#include "stack.h"

namespace attentile::binding {

// The options are in the order of AttentionOptions. They default to None, which is the cheapest to
// pass.
inline constexpr const char* kAttentionParameters =
    "Tensor q, Tensor k, Tensor v, bool return_lse=False, bool causal=False, float? scale=None, "
    "SymInt? window_left=None, SymInt? window_right=None, bool top_left=False, "
    "SymInt? chunk=None, float? softcap=None, SymInt? q_offset=None, SymInt? k_offset=None, "
    "SymInt? max_seqlen_q=None, SymInt? max_seqlen_k=None, SymInt? sm_margin=None, "
    "float? dropout=None, SymInt? compression_length=None, SymInt? compression_stride=None, "
    "bool deterministic=False, "
    "Tensor? sinks=None, Tensor? alibi_slopes=None, Tensor? key_mask=None, "
    "Tensor? key_bias=None, Tensor? mask=None, Tensor? cu_seqlens_q=None, "
    "Tensor? cu_seqlens_k=None, Tensor? seqlens_q=None, Tensor? seqlens_k=None, "
    "Tensor? key_ranges=None, Tensor? block_mask=None, Tensor? block_patterns=None, "
    "Tensor? seed=None, Tensor? page_table=None, Tensor? tree_mask=None, Tensor? k_scale=None, "
    "Tensor? v_scale=None, Tensor? q_latent=None, Tensor? schedule=None, "
    "float? k_scale_value=None, float? v_scale_value=None, SymInt? latent_dim=None, "
    "SymInt? num_splits=None, bool batch_invariant=False";

class AttentionReader : public StackReader {
 public:
  using StackReader::StackReader;

  AttentionArguments take_attention_arguments() {
    auto q = take<Tensor>();
    auto k = take<Tensor>();
    auto v = take<Tensor>();
    return {take_attention_options(), std::move(q), std::move(k), std::move(v)};
  }

 protected:
  using Optional = std::optional<Tensor>;
  using Integer = std::optional<int64_t>;
  using Real = std::optional<double>;

 private:
  AttentionOptions take_attention_options() {
    return {.return_lse = take<bool>(),
            .causal = take<bool>(),
            .scale = take<Real>(),
            .window_left = take<Integer>(),
            .window_right = take<Integer>(),
            .top_left = take<bool>(),
            .chunk = take<Integer>(),
            .softcap = take<Real>(),
            .q_offset = take<Integer>(),
            .k_offset = take<Integer>(),
            .max_seqlen_q = take<Integer>(),
            .max_seqlen_k = take<Integer>(),
            .sm_margin = take<Integer>(),
            .dropout = take<Real>(),
            .compression_length = take<Integer>(),
            .compression_stride = take<Integer>(),
            .deterministic = take<bool>(),
            .sinks = take<Optional>(),
            .alibi_slopes = take<Optional>(),
            .key_mask = take<Optional>(),
            .key_bias = take<Optional>(),
            .mask = take<Optional>(),
            .cu_seqlens_q = take<Optional>(),
            .cu_seqlens_k = take<Optional>(),
            .seqlens_q = take<Optional>(),
            .seqlens_k = take<Optional>(),
            .key_ranges = take<Optional>(),
            .block_mask = take<Optional>(),
            .block_patterns = take<Optional>(),
            .seed = take<Optional>(),
            .page_table = take<Optional>(),
            .tree_mask = take<Optional>(),
            .k_scale = take<Optional>(),
            .v_scale = take<Optional>(),
            .q_latent = take<Optional>(),
            .schedule = take<Optional>(),
            .k_scale_value = take<Real>(),
            .v_scale_value = take<Real>(),
            .latent_dim = take<Integer>(),
            .num_splits = take<Integer>(),
            .batch_invariant = take<bool>()};
  }
};

}  // namespace attentile::binding
