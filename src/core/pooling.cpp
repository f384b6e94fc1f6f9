#include "core/pooling.h"

#include <cinttypes>
#include <cstdint>

#include "core/checks.h"

namespace attentile {
namespace {

// Of the tokens or of the entries.
struct Side {
  const char* table_name;
  const int32_t* starts;
  int64_t rows, pages, page_size;

  Shape shape(const PoolProblem& problem) const {
    if (page_size > 0) return {false, pages, page_size, problem.heads};
    return {starts != nullptr, problem.batch, rows, problem.heads};
  }

  Status check(const PoolProblem& problem, attentile_input& table) const {
    ATTENTILE_TRY(check_pointer("an array of offsets", starts, true, true, 4));
    if (starts != nullptr && (page_size > 0 || problem.batch == 0)) {
      return invalid_argument("offsets were given with %s, or for no sequence", table_name);
    }
    if (SideRows::count(starts != nullptr, problem.batch, rows) >= kTokenLimit && page_size == 0) {
      return unsupported("a tensor has over 2^30 tokens; split the batch");
    }
    table.strides.token = 1;
    return check_tensor(table_name, table, {false, problem.batch, rows, 1}, ATTENTILE_DTYPE_FP32,
                        page_size > 0);
  }
};

Side token_side(const PoolProblem& problem, const PoolTensors& tensors) {
  return {"page_table", tensors.cu_seqlens, problem.tokens, problem.pages, problem.page_size};
}

Side entry_side(const PoolProblem& problem, const PoolTensors& tensors) {
  return {"entry_page_table", tensors.cu_entries, problem.entries, problem.entry_pages,
          problem.entry_page_size};
}

Status check_lengths(const PoolProblem& problem, PoolTensors& tensors) {
  ATTENTILE_TRY(check_pointer("seqlens", tensors.seqlens, true, true, 4));
  ATTENTILE_TRY(check_pointer("error_flag", tensors.error_flag, true, true, 4));
  ATTENTILE_TRY(token_side(problem, tensors).check(problem, tensors.page_table));
  return entry_side(problem, tensors).check(problem, tensors.entry_page_table);
}

int64_t most_new_entries(const PoolProblem& problem) {
  return lesser(ceil_div(problem.new_tokens, problem.stride), problem.entries);
}

}  // namespace

Status validate_problem(PoolProblem& problem) {
  ATTENTILE_TRY(check_float_dtype("dtype", problem.dtype));
  ATTENTILE_TRY(check_cpu_threads(problem.cpu_threads));
  ATTENTILE_TRY(check_entry_rule(problem.length, problem.stride));
  ATTENTILE_TRY(check_range("batch", problem.batch, 0, kTokenLimit - 1));
  ATTENTILE_TRY(check_range("tokens", problem.tokens, 0, kEntryTokenLimit));
  ATTENTILE_TRY(check_range("entries", problem.entries, 0, kEntryTokenLimit));
  ATTENTILE_TRY(check_range("dim", problem.dim, 0, kTokenLimit - 1));
  ATTENTILE_TRY(
      check_range("heads", problem.heads, 0, (kTokenLimit - 1) / greater<int64_t>(problem.dim, 1)));
  ATTENTILE_TRY(check_range("new_tokens", problem.new_tokens, -1, kEntryTokenLimit));
  if (problem.page_size != 0) ATTENTILE_TRY(check_pool(problem.pages, problem.page_size));
  if (problem.new_tokens >= 0 && problem.batch * most_new_entries(problem) >= kTokenLimit) {
    return unsupported("the call may write over 2^30 entries; split the batch");
  }
  if (problem.entry_page_size == 0) return {};
  if (problem.new_tokens < 0) return invalid_argument("paged entries need new_tokens");
  return check_pool(problem.entry_pages, problem.entry_page_size);
}

Status validate_tensors(const PoolProblem& problem, PoolTensors& tensors) {
  if (problem.dim == 0) return {};
  ATTENTILE_TRY(check_lengths(problem, tensors));
  ATTENTILE_TRY(
      check_tensor("x", tensors.x, token_side(problem, tensors).shape(problem), problem.dtype));
  return check_output("entries", tensors.entries, entry_side(problem, tensors).shape(problem),
                      problem.dtype, problem.dim);
}

Status validate_gradients(const PoolProblem& problem, PoolTensors& tensors,
                          PoolGradients& gradients) {
  if (problem.page_size != 0 || problem.new_tokens >= 0) {
    return unsupported("pooling with pages or new_tokens is forward only");
  }
  if (problem.dim == 0) return {};
  ATTENTILE_TRY(check_lengths(problem, tensors));
  ATTENTILE_TRY(check_tensor("d_entries", gradients.d_entries,
                             entry_side(problem, tensors).shape(problem), problem.dtype));
  return check_output("d_x", gradients.d_x, token_side(problem, tensors).shape(problem),
                      problem.dtype, problem.dim);
}

MeanPooling::MeanPooling(const PoolProblem& problem, const PoolTensors& tensors,
                         const PoolGradients* gradients)
    : source(gradients != nullptr ? gradients->d_entries : tensors.x),
      target(gradients != nullptr ? gradients->d_x : tensors.entries),
      error_flag(tensors.error_flag),
      factor(1 / static_cast<float>(problem.length)),
      batch(problem.dim > 0 ? narrow(problem.batch) : 0),
      heads(narrow(problem.heads)),
      dim(narrow(problem.dim)),
      tokens_{tensors.cu_seqlens, tensors.seqlens, narrow(problem.tokens), narrow(problem.tokens),
              ATTENTILE_BAD_CU_SEQLENS_K},
      entries_{tensors.cu_entries, nullptr, narrow(problem.entries), narrow(problem.entries),
               ATTENTILE_BAD_COMPRESSED},
      token_pages_(make_page_table(tensors.page_table, problem.pages, problem.page_size)),
      entry_pages_(
          make_page_table(tensors.entry_page_table, problem.entry_pages, problem.entry_page_size)),
      rule_(narrow(problem.length), narrow(problem.stride)),
      new_tokens_(narrow(problem.new_tokens)),
      is_backward_(gradients != nullptr) {
  Lengths written = is_backward_ ? tokens_ : entries_;
  if (new_tokens_ >= 0) written = {nullptr, nullptr, narrow(most_new_entries(problem)), 0, 0};
  target_rows_ = SideRows(written, batch);
  rows = batch > 0 && heads > 0
             ? narrow(SideRows::count(written.starts != nullptr, batch, written.tokens))
             : 0;
}

}  // namespace attentile
