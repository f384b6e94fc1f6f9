#include "core/topk.h"

#include <cstdint>

#include "core/checks.h"

namespace attentile {

Status validate_problem(TopkProblem& problem) {
  ATTENTILE_TRY(check_cpu_threads(problem.cpu_threads));
  ATTENTILE_TRY(check_range("topk", problem.topk, 1, kMaxTopk));
  ATTENTILE_TRY(check_rows(problem.batch, problem.tokens));
  ATTENTILE_TRY(check_range("k_tokens", problem.k_tokens, 0, kTokenLimit - 1));
  return check_range("page_size", problem.page_size, 0, kTokenLimit - 1);
}

Status validate_tensors(const TopkProblem& problem, TopkTensors& tensors) {
  constexpr attentile_dtype kWord = ATTENTILE_DTYPE_FP32;
  const Shape rows{false, problem.batch, problem.tokens, 1};
  const int64_t any_keys = lesser<int64_t>(problem.k_tokens, 1);
  ATTENTILE_TRY(check_tensor("scores", tensors.scores,
                             {false, problem.batch, problem.tokens, any_keys}, kWord));
  ATTENTILE_TRY(check_pointer("starts", tensors.starts, true, true, 4));
  ATTENTILE_TRY(check_pointer("ends", tensors.ends, true, true, 4));
  ATTENTILE_TRY(check_tensor("page_table", tensors.page_table, {false, problem.batch, 1, any_keys},
                             kWord, problem.page_size > 0));
  ATTENTILE_TRY(check_pointer("error_flag", tensors.error_flag, true, true, 4));
  return check_output("out", tensors.out, rows, kWord, problem.topk);
}

TopkCall make_call(const TopkProblem& problem, const TopkTensors& tensors) {
  const int32_t keys = narrow(problem.k_tokens);
  const Divisor tokens(greater(narrow(problem.tokens), 1));
  // The pool's size is not known here, so any page will do whose slots fit 32 bits.
  const int64_t pages = INT32_MAX / greater<int64_t>(problem.page_size, 1);
  return {.ranges = {tensors.starts, tensors.ends, nullptr, tokens, keys, keys},
          .rows = {0, narrow(problem.batch * problem.tokens)},
          .scores = rows_of<const float>(tensors.scores),
          .scores_from_start = false,
          .topk = problem.topk,
          .slots = problem.page_size > 0,
          .table = make_page_table(tensors.page_table, pages, problem.page_size),
          .out = rows_of<int32_t>(tensors.out),
          .error_flag = tensors.error_flag};
}

}  // namespace attentile
