// What a back end is asked to compute, and what it gives back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "attentile/attentile.h"
#include "core/entry_rule.h"
#include "core/numeric.h"
#include "core/status.h"

namespace attentile {

// Back ends see these only after core/validate.h has checked and normalised them.
using AttentionProblem = attentile_attention_problem;
using AttentionTensors = attentile_attention_tensors;
using AttentionGradients = attentile_attention_gradients;
using Strides = attentile_strides;
using Stream = attentile_stream;

inline constexpr int64_t kMaxHeadDim = 576;
inline constexpr int64_t kMaxValueDim = 512;
inline constexpr int64_t kMaxBackwardDim = 256;
inline constexpr int32_t kMaxSplits = 256;

inline int32_t narrow(int64_t validated) { return static_cast<int32_t>(validated); }

inline bool has_input(const AttentionProblem& problem, uint32_t any_of) {
  return (problem.optional_inputs & any_of) != 0;
}

inline bool wants_gradient(const AttentionProblem& problem, uint32_t any_of) {
  return (problem.optional_gradients & any_of) != 0;
}

inline bool packed_q(const AttentionProblem& problem) {
  return has_input(problem, ATTENTILE_INPUT_CU_SEQLENS_Q);
}

inline bool packed_k(const AttentionProblem& problem) {
  return has_input(problem, ATTENTILE_INPUT_CU_SEQLENS_K);
}

inline bool has_query_lengths(const AttentionProblem& problem) {
  return has_input(problem, ATTENTILE_INPUT_CU_SEQLENS_Q | ATTENTILE_INPUT_SEQLENS_Q);
}

inline bool is_paged(const AttentionProblem& problem) {
  return has_input(problem, ATTENTILE_INPUT_PAGE_TABLE);
}

inline bool has_fp8_cache(const AttentionProblem& problem) {
  return problem.kv_dtype == ATTENTILE_DTYPE_FP8_E4M3;
}

inline bool has_fp8_queries(const AttentionProblem& problem) {
  return problem.dtype == ATTENTILE_DTYPE_FP8_E4M3;
}

inline bool has_fp8_output(const AttentionProblem& problem) {
  return problem.out_dtype == ATTENTILE_DTYPE_FP8_E4M3;
}

inline bool has_latent_queries(const AttentionProblem& problem) {
  return has_input(problem, ATTENTILE_INPUT_Q_LATENT);
}

inline bool has_compressed_keys(const AttentionProblem& problem) {
  return problem.compression_stride != 0;
}

// A problem without scores has nothing to mask.
inline bool has_custom_mask(const AttentionProblem& problem) {
  return (problem.key_range_count != 0 || problem.mask_block_size != 0) && problem.batch > 0 &&
         problem.q_heads > 0 && problem.q_tokens > 0 && problem.k_tokens > 0;
}

inline EntryRule entry_rule(const AttentionProblem& problem) {
  if (!has_compressed_keys(problem)) return {};
  return {narrow(problem.compression_length), narrow(problem.compression_stride)};
}

ATTENTILE_HOST_DEVICE constexpr int element_bytes(attentile_dtype dtype) {
  if (dtype == ATTENTILE_DTYPE_BOOL || dtype == ATTENTILE_DTYPE_FP8_E4M3) return 1;
  return dtype == ATTENTILE_DTYPE_FP32 ? 4 : 2;
}

ATTENTILE_HOST_DEVICE constexpr int64_t offset_of(const Strides& strides, int64_t slab,
                                                  int64_t token, int64_t head) {
  return slab * strides.batch + token * strides.token + head * strides.head;
}

class BackendPlan {
 public:
  virtual ~BackendPlan() = default;
  virtual size_t workspace_bytes() const = 0;
  // "backend=<name> kernel=<name>", then further key=value pairs.
  virtual std::string describe() const = 0;
};

class AttentionPlan : public BackendPlan {
 public:
  virtual Status run(const AttentionTensors& tensors, void* workspace,
                     const Stream& stream) const = 0;

  // Writes one entry for each sequence: a rising tally of the work up to its end.
  virtual Status make_schedule(const AttentionTensors& tensors, int32_t* schedule,
                               const Stream& stream) const = 0;
};

class BackwardPlan : public BackendPlan {
 public:
  virtual Status run(const AttentionTensors& tensors, const AttentionGradients& gradients,
                     void* workspace, const Stream& stream) const = 0;
};

// Each back end has one function of each of these types.
using AttentionPlanner = Status(const AttentionProblem& problem,
                                std::unique_ptr<AttentionPlan>& plan);
using BackwardPlanner = Status(const AttentionProblem& problem,
                               std::unique_ptr<BackwardPlan>& plan);

}  // namespace attentile
