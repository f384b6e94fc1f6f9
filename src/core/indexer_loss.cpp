#include "core/indexer_loss.h"

#include <cfloat>
#include <cinttypes>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "core/cache_formats.h"
#include "core/checks.h"

namespace attentile {
namespace {

constexpr attentile_dtype kFp32 = ATTENTILE_DTYPE_FP32;
constexpr int64_t kRowAlignment = 32;  // in floats

Shape rows(int64_t tokens, int64_t heads = 1) { return {false, 1, tokens, heads}; }

template <class Element>
Status check_vector(const char* name, const Element* data, bool allowed, bool optional) {
  return check_pointer(name, data, allowed, optional, sizeof(Element));
}

Status check_indexer(const LossProblem& problem, LossTensors& tensors) {
  const Shape tokens = rows(problem.tokens);
  ATTENTILE_TRY(check_tensor("index_q", tensors.index_q, rows(problem.tokens, problem.index_heads),
                             problem.dtype));
  ATTENTILE_TRY(check_tensor("index_k", tensors.index_k, rows(problem.k_tokens), problem.dtype));
  ATTENTILE_TRY(check_tensor("index_weights", tensors.index_weights, tokens, kFp32));

  const bool lists = has_lists(problem);
  const Shape entries = problem.entries > 0 ? tokens : Shape{};
  ATTENTILE_TRY(
      check_pointer("indices", tensors.indices.data, lists, entries.empty(), sizeof(int32_t)));
  ATTENTILE_TRY(normalise_strides("indices", tensors.indices.strides, entries));
  ATTENTILE_TRY(check_vector("lengths", tensors.lengths, lists, true));
  ATTENTILE_TRY(check_vector("starts", tensors.starts, !lists, true));
  ATTENTILE_TRY(check_vector("ends", tensors.ends, !lists, true));
  return check_vector("error_flag", tensors.error_flag, true, true);
}

Status check_target(const LossProblem& problem, LossTensors& tensors) {
  const Shape heads = rows(problem.tokens, problem.heads);
  ATTENTILE_TRY(check_tensor("q", tensors.q, heads, problem.dtype));
  ATTENTILE_TRY(check_tensor("k", tensors.k, rows(problem.k_tokens), problem.dtype));
  return check_tensor("lse", tensors.lse, heads, kFp32, tensors.lse.data != nullptr);
}

int32_t longest_row(const LossProblem& problem) {
  if (has_lists(problem)) return narrow(problem.entries);
  return narrow(problem.max_seqlen_k < 0 ? problem.k_tokens
                                         : lesser(problem.max_seqlen_k, problem.k_tokens));
}

}  // namespace

Status validate_problem(LossProblem& problem) {
  constexpr int64_t kMost = kTokenLimit - 1;
  ATTENTILE_TRY(check_float_dtype("dtype", problem.dtype));
  ATTENTILE_TRY(check_range("tokens", problem.tokens, 0, kMost));
  ATTENTILE_TRY(check_range("k_tokens", problem.k_tokens, 0, kMost));
  ATTENTILE_TRY(check_range("index_heads", problem.index_heads, 1, kMaxIndexHeads));
  ATTENTILE_TRY(check_range("heads", problem.heads, 1, kMost));
  if (problem.head_dim != kLatentChannels + kRopeChannels && problem.head_dim != kLatentChannels) {
    return invalid_argument("head_dim is %" PRId64 "; it must be 576 or 512", problem.head_dim);
  }
  ATTENTILE_TRY(check_range("entries", problem.entries, -1, kMost));
  ATTENTILE_TRY(check_range("max_seqlen_k", problem.max_seqlen_k, -1, kMost));
  if (has_lists(problem) && problem.max_seqlen_k >= 0) {
    return invalid_argument("max_seqlen_k was given with lists; it bounds only ranges");
  }
  ATTENTILE_TRY(check_cpu_threads(problem.cpu_threads));
  if (problem.has_scale == 0) {
    problem.scale = static_cast<float>(1 / std::sqrt(static_cast<double>(problem.head_dim)));
  }
  if (problem.scale >= FLT_MIN && std::isfinite(problem.scale * kLog2E)) return {};
  return invalid_argument("scale is %g; it must be positive and finite in float32", problem.scale);
}

Status validate_tensors(const LossProblem& problem, LossTensors& tensors) {
  ATTENTILE_TRY(check_indexer(problem, tensors));
  ATTENTILE_TRY(check_target(problem, tensors));
  ATTENTILE_TRY(check_vector("loss", tensors.loss, true, problem.tokens == 0));
  return check_vector("logit_gradients", tensors.logit_gradients, has_lists(problem), true);
}

Status validate_tensors(const LossProblem& problem, LossTensors& tensors,
                        LossGradients& gradients) {
  tensors.loss = nullptr;
  ATTENTILE_TRY(check_indexer(problem, tensors));
  if (has_lists(problem)) {
    tensors.q = tensors.k = tensors.lse = {};
  } else {
    ATTENTILE_TRY(check_target(problem, tensors));
  }
  ATTENTILE_TRY(check_vector("logit_gradients", tensors.logit_gradients, has_lists(problem),
                             problem.tokens == 0 || problem.entries == 0));
  ATTENTILE_TRY(check_vector("d_loss", gradients.d_loss, true, problem.tokens == 0));
  ATTENTILE_TRY(check_output("d_index_q", gradients.d_index_q,
                             rows(problem.tokens, problem.index_heads), problem.dtype,
                             kIndexChannels));
  ATTENTILE_TRY(check_output("d_index_k", gradients.d_index_k, rows(problem.k_tokens),
                             problem.dtype, kIndexChannels));
  return check_output("d_index_weights", gradients.d_index_weights, rows(problem.tokens), kFp32,
                      problem.index_heads);
}

LossPlan::LossPlan(const LossProblem& problem, int64_t most_bytes, int32_t wave_tokens)
    : problem_(problem),
      longest_(longest_row(problem)),
      row_stride_(round_up<int64_t>(greater(longest_, 1), kRowAlignment)),
      chunk_tokens_(narrow(problem.tokens)) {
  const int64_t fitting =
      greater<int64_t>(most_bytes / (2 * row_stride_ * element_bytes(kFp32)), 1);
  if (fitting >= problem.tokens) return;
  chunk_tokens_ = narrow(fitting < wave_tokens ? fitting : fitting - fitting % wave_tokens);
}

size_t LossPlan::chunk_bytes() const { return 2 * sizeof(float) * row_stride_ * chunk_tokens_; }

size_t LossPlan::workspace_bytes() const { return chunk_bytes() + scratch_bytes(false); }

size_t LossPlan::backward_workspace_bytes() const {
  return (has_lists(problem_) ? 0 : chunk_bytes()) + scratch_bytes(true);
}

LossCall LossPlan::make_call(const LossTensors& tensors, const LossGradients& gradients) const {
  const int32_t tokens = narrow(problem_.tokens);
  return {.tensors = tensors,
          .gradients = gradients,
          .ranges = {tensors.starts, tensors.ends, nullptr, Divisor(greater(tokens, 1)),
                     narrow(problem_.k_tokens), longest_},
          .tokens = {0, tokens},
          .list_entries = narrow(problem_.entries),
          .index_heads = narrow(problem_.index_heads),
          .heads = narrow(problem_.heads),
          .head_dim = narrow(problem_.head_dim),
          .scale = problem_.scale,
          .log_masses = {},
          .logits = {},
          .logit_gradients = {tensors.logit_gradients, longest_, 0}};
}

LossCall LossPlan::chunk_of(LossCall call, int32_t first_token, void* memory) const {
  call.tokens = call.tokens.intersect({first_token, first_token + chunk_tokens_});
  call.log_masses = {static_cast<float*>(memory), row_stride_, first_token};
  call.logits = {call.log_masses.data + row_stride_ * chunk_tokens_, row_stride_, first_token};
  if (call.logit_gradients.data == nullptr) call.logit_gradients = call.log_masses;
  return call;
}

Status LossPlan::run(const LossTensors& tensors, void* workspace, const Stream& stream) const {
  const LossCall call = make_call(tensors, {});
  ATTENTILE_TRY(admit(call));
  void* const scratch = static_cast<std::byte*>(workspace) + chunk_bytes();
  for (int32_t first = 0; first < call.tokens.end; first += chunk_tokens_) {
    ATTENTILE_TRY(compare(chunk_of(call, first, workspace), scratch, stream));
  }
  return {};
}

// The logits' gradients of ranges are too many to keep, so each chunk makes them again.
Status LossPlan::run_backward(const LossTensors& tensors, const LossGradients& gradients,
                              void* workspace, const Stream& stream) const {
  const LossCall call = make_call(tensors, gradients);
  ATTENTILE_TRY(admit(call));
  const bool lists = has_lists(problem_);
  void* const scratch = static_cast<std::byte*>(workspace) + (lists ? 0 : chunk_bytes());
  ATTENTILE_TRY(clear_key_sums(call, scratch, stream));
  if (lists) {
    ATTENTILE_TRY(differentiate(call, scratch, stream));
  } else {
    for (int32_t first = 0; first < call.tokens.end; first += chunk_tokens_) {
      const LossCall chunk = chunk_of(call, first, workspace);
      ATTENTILE_TRY(compare(chunk, scratch, stream));
      ATTENTILE_TRY(differentiate(chunk, scratch, stream));
    }
  }
  return write_key_sums(call, scratch, stream);
}

}  // namespace attentile
