#include "core/indexer.h"

#include <cinttypes>
#include <cstdint>

#include "core/checks.h"

namespace attentile {
namespace {

constexpr attentile_dtype kWord = ATTENTILE_DTYPE_FP32;
constexpr attentile_dtype kCode = ATTENTILE_DTYPE_FP8_E4M3;

// Rows of the workspace start on whole cache lines.
constexpr int64_t kLineScores = 32;

int32_t row_count(const IndexerProblem& problem) { return narrow(problem.batch * problem.tokens); }

int64_t logit_columns(const IndexerProblem& problem) {
  return problem.max_seqlen_k >= 0 ? problem.max_seqlen_k : problem.k_tokens;
}

Status validate_keys(const IndexerProblem& problem, IndexerTensors& tensors) {
  const bool paged = problem.page_size > 0;
  const Shape shape{false, paged ? problem.pages : 1, paged ? 1 : problem.k_tokens, 1};
  ATTENTILE_TRY(check_tensor("k", tensors.k, shape, paged ? kWord : kCode));
  if (const int64_t stride = tensors.k.strides.batch; stride % 4 != 0) {
    return invalid_argument("k's pages are %" PRId64 " bytes apart; that must be a multiple of 4",
                            stride);
  }
  ATTENTILE_TRY(check_pointer("k_scale", tensors.k_scale, !paged, shape.empty(), 4));
  const Shape table{false, problem.batch, 1, lesser<int64_t>(problem.k_tokens, 1)};
  return check_tensor("page_table", tensors.page_table, table, kWord, paged);
}

Status validate_ranges(const IndexerProblem& problem, const IndexerTensors& tensors) {
  if (tensors.starts != nullptr && problem.page_size > 0) {
    return invalid_argument("starts was passed with paged keys, whose ranges all start at 0");
  }
  if (tensors.ends != nullptr && tensors.seqlens_k != nullptr) {
    return invalid_argument("ends and seqlens_k were both passed; each replaces the other");
  }
  ATTENTILE_TRY(check_pointer("starts", tensors.starts, true, true, 4));
  ATTENTILE_TRY(check_pointer("ends", tensors.ends, true, true, 4));
  return check_pointer("seqlens_k", tensors.seqlens_k, true, true, 4);
}

IndexKeys locate_keys(const IndexerProblem& problem, const IndexerTensors& tensors) {
  const auto* codes = static_cast<const uint8_t*>(tensors.k.data);
  const PageTable table = make_page_table(tensors.page_table, problem.pages, problem.page_size);
  if (problem.page_size == 0) {
    const auto* scales = reinterpret_cast<const uint8_t*>(tensors.k_scale);
    return {codes, scales, 0, tensors.k.strides.token, table};
  }
  const CachePages pages{Divisor(narrow(problem.page_size)), tensors.k.strides.batch};
  const uint8_t* scales = codes != nullptr ? codes + IndexFormat::scale(pages, {0, 0}) : nullptr;
  return {codes, scales, pages.page_stride, kIndexChannels, table};
}

}  // namespace

Status validate_problem(IndexerProblem& problem) {
  const bool paged = problem.page_size != 0;
  ATTENTILE_TRY(check_cpu_threads(problem.cpu_threads));
  ATTENTILE_TRY(check_range("topk", problem.topk, 0, kMaxTopk));
  ATTENTILE_TRY(check_rows(problem.batch, problem.tokens));
  ATTENTILE_TRY(check_range("heads", problem.heads, 1, kMaxIndexHeads));
  ATTENTILE_TRY(check_range("k_tokens", problem.k_tokens, 0, kTokenLimit - 1));
  ATTENTILE_TRY(check_range("max_seqlen_k", problem.max_seqlen_k, -1, kTokenLimit - 1));
  if (problem.slots != 0 && problem.topk == 0) {
    return invalid_argument("slots is set, but topk is 0; logits have no slots");
  }
  if (!paged) return check_range("batch, without pages,", problem.batch, 0, 1);
  ATTENTILE_TRY(check_pool(problem.pages, problem.page_size));
  if (problem.slots == 0) return {};
  return check_range("pages, with slots,", problem.pages, 0, INT32_MAX / problem.page_size);
}

Status validate_tensors(const IndexerProblem& problem, IndexerTensors& tensors) {
  const Shape rows{false, problem.batch, problem.tokens, 1};
  const Shape heads{false, problem.batch, problem.tokens, problem.heads};
  ATTENTILE_TRY(check_tensor("q", tensors.q, heads, kCode));
  ATTENTILE_TRY(check_tensor("weights", tensors.weights, rows, kWord));
  ATTENTILE_TRY(validate_keys(problem, tensors));
  ATTENTILE_TRY(validate_ranges(problem, tensors));
  ATTENTILE_TRY(check_pointer("error_flag", tensors.error_flag, true, true, 4));
  const int64_t columns = problem.topk > 0 ? problem.topk : logit_columns(problem);
  return check_output("out", tensors.out, columns > 0 ? rows : Shape{}, kWord, columns);
}

IndexerBackendPlan::IndexerBackendPlan(const IndexerProblem& problem, const ChunkRule& rule)
    : problem_(problem),
      longest_(narrow(lesser(logit_columns(problem), problem.k_tokens))),
      chunk_rows_(row_count(problem)) {
  if (problem.topk == 0 || longest_ <= problem.topk) return;
  row_stride_ = round_up<int64_t>(longest_, kLineScores);
  const int64_t fit = rule.most_bytes / (row_stride_ * int64_t{sizeof(float)});
  if (fit >= chunk_rows_) return;
  int64_t multiple = fit >= rule.rows_in_tile ? rule.rows_in_tile : 1;
  if (fit >= rule.rows_in_wave) multiple = rule.rows_in_wave;
  chunk_rows_ = lesser(chunk_rows_, narrow(greater<int64_t>(fit / multiple * multiple, 1)));
}

size_t IndexerBackendPlan::workspace_bytes() const {
  return chunk_rows_ * row_stride_ * sizeof(float);
}

Status IndexerBackendPlan::run(const IndexerTensors& tensors, void* workspace,
                               const Stream& stream) const {
  const int32_t rows = row_count(problem_);
  if (rows == 0) return {};
  const RowRanges ranges{tensors.starts,
                         tensors.ends,
                         tensors.seqlens_k,
                         Divisor(narrow(problem_.tokens)),
                         narrow(problem_.k_tokens),
                         longest_};
  LogitsCall logits{.ranges = ranges,
                    .rows = {0, rows},
                    .heads = narrow(problem_.heads),
                    .q = tensors.q,
                    .weights = rows_of<const float>(tensors.weights),
                    .keys = locate_keys(problem_, tensors),
                    .out = rows_of<float>(tensors.out),
                    .from_start = problem_.topk > 0 || problem_.max_seqlen_k >= 0,
                    .filled_columns = 0,
                    .longest_unscored = problem_.topk,
                    .error_flag = tensors.error_flag};
  if (problem_.topk == 0) {
    if (problem_.fill != 0) logits.filled_columns = narrow(logit_columns(problem_));
    return score(logits, stream);
  }

  for (int32_t first = 0; first < rows; first += chunk_rows_) {
    logits.rows = {first, lesser(first + chunk_rows_, rows)};
    logits.out = {static_cast<float*>(workspace), problem_.tokens * row_stride_, row_stride_,
                  first * row_stride_};
    if (row_stride_ > 0) ATTENTILE_TRY(score(logits, stream));
    const RowTensor<float>& held = logits.out;
    ATTENTILE_TRY(choose({.ranges = ranges,
                          .rows = logits.rows,
                          .scores = {held.data, held.batch_stride, held.token_stride, held.skipped},
                          .scores_from_start = true,
                          .topk = problem_.topk,
                          .slots = problem_.slots != 0,
                          .table = logits.keys.table,
                          .out = rows_of<int32_t>(tensors.out),
                          .error_flag = tensors.error_flag},
                         stream));
  }
  return {};
}

}  // namespace attentile
