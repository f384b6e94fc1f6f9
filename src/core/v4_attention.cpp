#include "core/v4_attention.h"

#include <cinttypes>
#include <cstdint>
#include <string>

#include "core/checks.h"

namespace attentile {
namespace {

constexpr int64_t kMostTokens = kTokenLimit - 1;

Status check_entries(const std::string& name, const attentile_entries_shape& shape, int64_t batch,
                     bool may_be_slots) {
  const auto check = [&name](const char* field, int64_t value, int64_t low, int64_t high) {
    return check_range((name + "." + field).c_str(), value, low, high);
  };
  ATTENTILE_TRY(check("layout", shape.layout, ATTENTILE_ENTRIES_BATCHED,
                      may_be_slots ? ATTENTILE_ENTRIES_SLOTS : ATTENTILE_ENTRIES_PAGED));
  ATTENTILE_TRY(check("page_size", shape.page_size, 0, kMostTokens));
  const int64_t page_size = greater<int64_t>(shape.page_size, 1);
  ATTENTILE_TRY(check("pages", shape.pages, 0, INT32_MAX / page_size));
  switch (shape.layout) {
    case ATTENTILE_ENTRIES_BATCHED:
      return check("pages", shape.pages, batch, batch);
    case ATTENTILE_ENTRIES_PACKED:
      return check("pages", shape.pages, 1, 1);
    case ATTENTILE_ENTRIES_PAGED:
      return check("pages_per_sequence", shape.pages_per_sequence, 0, kMostTokens / page_size);
    default:
      return {};
  }
}

Status check_options(const V4Problem& problem) {
  ATTENTILE_TRY(check_range("batch", problem.batch, 0, kMostTokens));
  ATTENTILE_TRY(check_range("window", problem.window, 0, kMostTokens));
  ATTENTILE_TRY(check_range("ratio", problem.ratio, 0, kMostTokens));
  ATTENTILE_TRY(check_range("k_offset", problem.k_offset, 0, kMostTokens));
  ATTENTILE_TRY(check_range("topk", problem.topk, 0, problem.has_indices != 0 ? kMostTokens : 0));
  ATTENTILE_TRY(check_range("rotary_tokens", problem.rotary_tokens, 0, INT32_MAX));
  if (problem.has_indices != 0 && problem.ratio == 0) {
    return invalid_argument("ratio is 0, so there are no compressed entries for indices to name");
  }
  const attentile_dtype rotary = problem.rotary_dtype;
  if (rotary == ATTENTILE_DTYPE_NONE || rotary == ATTENTILE_DTYPE_FP32 || rotary == problem.dtype) {
    return {};
  }
  return invalid_argument("rotary_dtype is %s; it must be fp32 or q's", dtype_name(rotary));
}

attentile_key_list_shape as_list(const attentile_entries_shape& shape, int64_t entries) {
  return {shape.page_size > 0 ? shape.pages : 0, greater<int64_t>(shape.page_size, 1), entries};
}

int64_t most_compressed(const V4Problem& problem) {
  if (problem.has_indices != 0) return problem.topk;
  if (problem.ratio == 0) return 0;
  return lesser(sequence_room(problem.compressed),
                (problem.k_offset + sequence_room(problem.kv)) / problem.ratio);
}

Status check_numbering(const std::string& name, const attentile_entries_shape& shape, int64_t batch,
                       attentile_entries& tensors) {
  const std::string table = name + ".page_table";
  ATTENTILE_TRY(check_pointer(table.c_str(), tensors.page_table.data,
                              shape.layout == ATTENTILE_ENTRIES_PAGED,
                              batch == 0 || sequence_room(shape) == 0, sizeof(int32_t)));
  ATTENTILE_TRY(normalise_strides(table.c_str(), tensors.page_table.strides, {false, batch, 1, 1}));
  return check_pointer((name + ".cu_seqlens").c_str(), tensors.cu_seqlens,
                       shape.layout == ATTENTILE_ENTRIES_PACKED, false, sizeof(int32_t));
}

// Where no length is on the device, a fault need not wait for the error flag.
Status check_known_lengths(const V4Problem& problem, const V4Tensors& tensors) {
  const int64_t keys = sequence_room(problem.kv);
  if (tensors.seqlens_k != nullptr || tensors.kv.cu_seqlens != nullptr || keys == 0) return {};
  const int64_t positions = problem.k_offset + keys;
  if (problem.rotary_dtype != ATTENTILE_DTYPE_NONE && problem.rotary_tokens < positions) {
    return invalid_argument("rotary_table has %" PRId64 " positions; kv needs %" PRId64,
                            problem.rotary_tokens, positions);
  }
  if (problem.ratio == 0 || problem.compressed.layout == ATTENTILE_ENTRIES_SLOTS ||
      sequence_room(problem.compressed) >= positions / problem.ratio) {
    return {};
  }
  return invalid_argument("compressed has %" PRId64 " entries to a sequence; %" PRId64
                          " tokens at a ratio of %" PRId64 " need %" PRId64,
                          sequence_room(problem.compressed), positions, problem.ratio,
                          positions / problem.ratio);
}

}  // namespace

Status validate_problem(const V4Problem& problem, SegmentedProblem& segmented) {
  ATTENTILE_TRY(check_options(problem));
  ATTENTILE_TRY(check_entries("kv", problem.kv, problem.batch, false));
  V4Problem v4 = problem;
  if (v4.ratio == 0) {
    v4.compressed = {};
  } else {
    ATTENTILE_TRY(check_entries("compressed", v4.compressed, v4.batch, v4.has_indices != 0));
  }
  segmented = {{.struct_size = sizeof(SparseProblem),
                .backend = v4.backend,
                .device = v4.device,
                .cpu_threads = v4.cpu_threads,
                .sm_margin = v4.sm_margin,
                .dtype = v4.dtype,
                .key_format = v4.key_format,
                .batch = v4.packed_q != 0 ? 1 : v4.batch,
                .tokens = v4.tokens,
                .heads = v4.heads,
                .head_dim = kLatentChannels,
                .keys = as_list(v4.kv, lesser(v4.window, sequence_room(v4.kv))),
                .has_scale = v4.has_scale,
                .scale = v4.scale,
                .num_splits = v4.num_splits,
                .flash_mla_lse = 0,
                .extra_keys = as_list(v4.compressed, most_compressed(v4)),
                .deterministic = v4.deterministic,
                .reserved = v4.reserved},
               v4};
  return validate_problem(segmented);
}

Status validate_tensors(const SegmentedProblem& problem, V4Tensors tensors,
                        SegmentedTensors& segmented) {
  if (!problem.v4) {
    return invalid_argument(
        "plan is of another kind; this run takes one from attentile_v4_attention_plan");
  }
  const V4Problem& v4 = *problem.v4;
  ATTENTILE_TRY(check_numbering("kv", v4.kv, v4.batch, tensors.kv));
  ATTENTILE_TRY(check_numbering("compressed", v4.compressed, v4.batch, tensors.compressed));
  ATTENTILE_TRY(check_pointer("cu_seqlens_q", tensors.cu_seqlens_q, v4.packed_q != 0, false,
                              sizeof(int32_t)));
  ATTENTILE_TRY(check_pointer("seqlens_k", tensors.seqlens_k, true, true, sizeof(int32_t)));
  ATTENTILE_TRY(check_pointer("indices", tensors.indices.data, v4.has_indices != 0, true, 1));
  ATTENTILE_TRY(check_pointer("error_flag", tensors.error_flag, true, true, sizeof(uint32_t)));
  ATTENTILE_TRY(check_tensor("rotary_table", tensors.rotary_table, {false, 1, v4.rotary_tokens, 1},
                             v4.rotary_dtype, v4.rotary_dtype != ATTENTILE_DTYPE_NONE));
  ATTENTILE_TRY(check_known_lengths(v4, tensors));

  segmented = {{.struct_size = sizeof(SparseTensors),
                .q = tensors.q,
                .keys = {tensors.kv.cache, {}, {}},
                .sinks = tensors.sinks,
                .out = tensors.out,
                .lse = tensors.lse,
                .max_logits = {},
                .extra_keys = {tensors.compressed.cache, tensors.indices, {}}},
               tensors};
  SparseProblem lists = problem;  // NOLINT(*-slicing): a range has no indices to check
  lists.keys.entries = 0;
  lists.extra_keys.entries = v4.topk;
  return validate_tensors(lists, segmented, {"kv", "compressed"});
}

}  // namespace attentile
