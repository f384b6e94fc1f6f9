#include "core/fp8.h"

#include <cinttypes>
#include <cmath>

#include "core/checks.h"

namespace attentile {
namespace {

// The first thing in the problem that only attention has, or null.
const char* foreign_option(const AttentionProblem& problem) {
  if (has_fp8_cache(problem)) return "fp8 input";
  if (has_fp8_output(problem)) return "an fp8 output";
  if (has_compressed_keys(problem)) return "compressed keys";
  if (is_paged(problem)) return "page_table";
  if (has_latent_queries(problem)) return "q_latent";
  if (has_input(problem, ATTENTILE_INPUT_TREE_MASK)) return "tree_mask";
  if (has_input(problem, ATTENTILE_INPUT_ALIBI_SLOPES)) return "alibi_slopes";
  if (problem.mask_dtype != ATTENTILE_DTYPE_NONE) return "mask";
  if (problem.softcap > 0) return "softcap";
  if (problem.dropout > 0) return "dropout";
  if (problem.num_splits > 1) return "num_splits";
  if (problem.batch_invariant != 0) return "batch_invariant";
  return nullptr;
}

Status check_width(const AttentionProblem& problem, int most, const char* subject) {
  if (greater(problem.head_dim, problem.value_dim) <= most) return {};
  return unsupported("head_dim is %" PRId64 " and value_dim %" PRId64 "; %s takes up to %d",
                     problem.head_dim, problem.value_dim, subject, most);
}

}  // namespace

Status validate_fp8(const Fp8Problem& problem) {
  const Fp8Method& method = problem.method;
  if (!has_int8_dots(method) && method.qk_dtype != ATTENTILE_DTYPE_FP8_E4M3) {
    return invalid_argument("qk_dtype is %s; it must be int8 or fp8_e4m3",
                            dtype_name(method.qk_dtype));
  }
  if (std::isnan(method.repair_tau)) {
    return invalid_argument("repair_tau is nan; it must be a weight, or negative for no repair");
  }
  if (const char* option = foreign_option(problem)) {
    return unsupported("fp8_attention does not take %s; attention does", option);
  }
  if (has_custom_mask(problem) &&
      (!has_int8_dots(method) || repairs(method) || method.diagonal_first != 0)) {
    return unsupported(
        "with key_ranges or block_mask, fp8_attention takes int8 as qk_dtype, and neither "
        "repair_tau nor diagonal_first");
  }
  ATTENTILE_TRY(check_width(problem, kMaxFp8Dim, "fp8_attention"));
  return repairs(method) ? check_width(problem, kMaxRepairedDim, "repair_tau") : Status();
}

}  // namespace attentile
