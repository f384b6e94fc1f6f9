#include "gpu/decode_call.h"

#include "gpu/tile_choice.h"

namespace attentile::gpu {
namespace {

RowSource row_source(const attentile_input& tensor, int64_t first_column, int64_t columns,
                     int64_t element_bytes) {
  if (columns <= 0 || tensor.data == nullptr) return {};
  const Strides& strides = tensor.strides;
  return {
      static_cast<const std::byte*>(tensor.data) + first_column * element_bytes,
      {strides.batch * element_bytes, strides.token * element_bytes, strides.head * element_bytes},
      narrow(columns * element_bytes)};
}

bool are_same_rows(const RowSource& keys, const RowSource& values) {
  return keys.data == values.data && keys.strides.batch == values.strides.batch &&
         keys.strides.token == values.strides.token && keys.strides.head == values.strides.head &&
         keys.row_bytes >= values.row_bytes;
}

void set_sources(const AttentionProblem& problem, const AttentionTensors& tensors, int width,
                 DecodeParams& params) {
  const int64_t cache_bytes = element_bytes(problem.kv_dtype);
  params.v = row_source(tensors.v, 0, problem.value_dim, cache_bytes);
  int64_t main_columns = 0;  // of q and k
  if (has_latent_queries(problem)) {
    params.q = row_source(tensors.q_latent, 0, problem.value_dim, 2);
    params.k = params.v;
  } else {
    main_columns = lesser<int64_t>(problem.head_dim, width);
    params.q = row_source(tensors.q, 0, main_columns, 2);
    params.k = row_source(tensors.k, 0, main_columns, cache_bytes);
  }
  params.q_extra = row_source(tensors.q, main_columns, problem.head_dim - main_columns, 2);
  params.k_extra =
      row_source(tensors.k, main_columns, problem.head_dim - main_columns, cache_bytes);
  params.values_are_keys = is_wide(problem) && are_same_rows(params.k, params.v);
}

}  // namespace

Splitting make_units(const AttentionProblem& problem, int tile_rows, int32_t most_queries) {
  Splitting splitting{};
  splitting.group = Divisor(narrow(greater<int64_t>(problem.q_heads / problem.k_heads, 1)));
  splitting.k_heads = Divisor(narrow(problem.k_heads));
  splitting.tile_rows = Divisor(tile_rows);
  splitting.batch = narrow(problem.batch);
  splitting.most_queries = narrow(lesser<int64_t>(most_queries, problem.max_seqlen_q));
  splitting.band = Band(problem);
  return splitting;
}

Splitting with_lengths(Splitting splitting, const AttentionProblem& problem,
                       const AttentionTensors& tensors) {
  splitting.queries = query_lengths(problem, tensors);
  splitting.keys = key_lengths(problem, tensors);
  return splitting;
}

DecodeParams make_decode_params(const AttentionProblem& problem, const AttentionTensors& tensors,
                                const Splitting& splitting, int width) {
  DecodeParams params{};
  params.splitting = with_lengths(splitting, problem, tensors);
  params.error_flag = tensors.error_flag;
  params.pages = make_page_table(problem, tensors);
  set_sources(problem, tensors, width, params);
  params.has_score_terms =
      problem.mask_dtype != ATTENTILE_DTYPE_NONE ||
      has_input(problem, ATTENTILE_INPUT_ALIBI_SLOPES | ATTENTILE_INPUT_KEY_BIAS);
  params.scales_scores = needs_general_kernel(problem) || has_fp8_cache(problem);
  params.softmax_scale = SoftmaxScale::of(params.scales_scores ? 1 : problem.scale);
  params.k_scale = tensors.k_scale;
  params.tree = {tensors.tree_mask};
  params.score = make_score(problem, tensors);
  params.results.out = tensors.out;
  params.results.lse = tensors.lse;
  params.results.value_dim = narrow(problem.value_dim);
  params.results.row_fours = Divisor(narrow(problem.value_dim / 4));
  params.results.v_scale = tensors.v_scale;
  params.results.sinks = tensors.sinks;
  return params;
}

}  // namespace attentile::gpu
