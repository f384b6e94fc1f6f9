// The indexer's KL loss: which keys a token has, how its two distributions are compared, and how a
// run takes its tokens in chunks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "attentile/indexer_loss.h"
#include "core/indexer.h"
#include "core/numeric.h"
#include "core/problem.h"
#include "core/scored_rows.h"
#include "core/status.h"

namespace attentile {

using LossProblem = attentile_indexer_loss_problem;
using LossTensors = attentile_indexer_loss_tensors;
using LossGradients = attentile_indexer_loss_gradients;

inline bool has_lists(const LossProblem& problem) { return problem.entries >= 0; }

// Afterwards `scale` is set.
Status validate_problem(LossProblem& problem);
Status validate_tensors(const LossProblem& problem, LossTensors& tensors);
Status validate_tensors(const LossProblem& problem, LossTensors& tensors, LossGradients& gradients);

// A token's list, or its range as if that were listed. Entries are untrusted.
struct TokenKeys {
  const int32_t* list;  // null for a range
  int32_t first;
  int32_t entries;
  uint32_t k_tokens;

  ATTENTILE_HOST_DEVICE int32_t named(int32_t entry) const {
    if (entry >= entries) return -1;
    return list != nullptr ? list[entry] : first + entry;
  }
  ATTENTILE_HOST_DEVICE bool holds(int32_t key) const {
    return static_cast<uint32_t>(key) < k_tokens;
  }
  ATTENTILE_HOST_DEVICE bool counts(int32_t entry) const { return holds(named(entry)); }
};

// One float for each entry of each token from `first_token`.
struct EntryRows {
  float* data;
  int64_t stride;
  int32_t first_token;

  ATTENTILE_HOST_DEVICE float* of(int32_t token) const {
    return data + (token - first_token) * stride;
  }
};

template <class Element>
ATTENTILE_HOST_DEVICE const Element* row_at(const attentile_input& tensor, int32_t token,
                                            int32_t head = 0) {
  return static_cast<const Element*>(tensor.data) + offset_of(tensor.strides, 0, token, head);
}

template <class Element>
ATTENTILE_HOST_DEVICE Element* row_at(const attentile_output& tensor, int32_t token,
                                      int32_t head = 0) {
  return static_cast<Element*>(tensor.data) + offset_of(tensor.strides, 0, token, head);
}

// One launch, or one pass of the CPU.
struct LossCall {
  LossTensors tensors;
  LossGradients gradients;
  RowRanges ranges;
  Range tokens;
  int32_t list_entries;  // negative with ranges
  int32_t index_heads;
  int32_t heads;
  int32_t head_dim;
  float scale;
  // These two mean nothing at an entry that does not count.
  EntryRows log_masses;
  EntryRows logits;
  EntryRows logit_gradients;  // may lie over log_masses

  ATTENTILE_HOST_DEVICE TokenKeys keys(int32_t token, uint32_t& errors) const {
    const auto k_tokens = static_cast<uint32_t>(ranges.keys);
    if (list_entries < 0) {
      const Range range = ranges.of({0, token}, errors);
      return {nullptr, range.begin, range.size(), k_tokens};
    }
    const int32_t length = tensors.lengths != nullptr ? tensors.lengths[token] : list_entries;
    return {row_at<int32_t>(tensors.indices, token), 0, clamped(length, 0, list_entries), k_tokens};
  }

  // compare_distributions reports a bad range, so others need not.
  ATTENTILE_HOST_DEVICE TokenKeys keys(int32_t token) const {
    uint32_t errors = 0;
    return keys(token, errors);
  }

  // Of a call that has an LSE. A head that is absent, or saw no key, adds no mass.
  ATTENTILE_HOST_DEVICE float given_lse(int32_t token, int32_t head) const {
    if (head >= heads) return kInfinity;
    const float lse = *row_at<float>(tensors.lse, token, head);
    return lse == -kInfinity ? kInfinity : lse;
  }
};

// What to subtract from terms before their exponentials are summed.
ATTENTILE_HOST_DEVICE float pivot_of(float largest) { return largest == -kInfinity ? 0 : largest; }

template <class Math>
ATTENTILE_HOST_DEVICE float log_add_exp(float a, float b) {
  const float pivot = pivot_of(greater(a, b));
  return pivot + Math::log(Math::exp(a - pivot) + Math::exp(b - pivot));
}

// Turns a token's log masses and logits into its loss and the logits' gradients, and returns error
// bits. The members of `team` share the entries, and its max and sum give each of them the result.
template <class Math, class Team>
ATTENTILE_HOST_DEVICE uint32_t compare_distributions(const LossCall& call, int32_t token,
                                                     const Team& team) {
  uint32_t errors = 0;
  const TokenKeys keys = call.keys(token, errors);
  struct Softmax {
    const float* terms;
    float pivot;
    float log_sum;

    ATTENTILE_HOST_DEVICE float log_at(int32_t entry) const {
      return terms[entry] - pivot - log_sum;
    }
  };
  const auto softmax = [&](const float* terms) -> Softmax {
    float largest = -kInfinity;
    for (int32_t entry = team.rank(); entry < keys.entries; entry += Team::kSize) {
      if (keys.counts(entry)) largest = greater(largest, terms[entry]);
    }
    const float pivot = pivot_of(team.max(largest));
    typename Team::Sum sum = 0;
    for (int32_t entry = team.rank(); entry < keys.entries; entry += Team::kSize) {
      if (keys.counts(entry)) sum += Math::exp(terms[entry] - pivot);
    }
    return {terms, pivot, Math::log(team.sum(sum))};
  };
  const Softmax target = softmax(call.log_masses.of(token));
  const Softmax predicted = softmax(call.logits.of(token));

  const bool has_target = target.log_sum != -kInfinity;
  const int32_t written = greater(keys.entries, call.list_entries);
  typename Team::Sum loss = 0;
  for (int32_t entry = team.rank(); entry < written; entry += Team::kSize) {
    float gradient = 0;
    if (has_target && keys.counts(entry)) {
      const float log_target = target.log_at(entry);
      const float log_predicted = predicted.log_at(entry);
      const float share = Math::exp(log_target);
      if (share != 0) loss += share * (log_target - log_predicted);
      gradient = Math::exp(log_predicted) - share;
    }
    call.logit_gradients.of(token)[entry] = gradient;
  }
  const float total = team.sum(loss);
  if (team.rank() == 0 && call.tensors.loss != nullptr) call.tensors.loss[token] = total;
  return errors;
}

class LossPlan : public BackendPlan {
 public:
  // Each back end has one function of this type.
  using Planner = Status(const LossProblem& problem, std::unique_ptr<LossPlan>& plan);

  // A chunk takes at most `most_bytes`, or else one token. If it can, it has whole waves of tokens.
  LossPlan(const LossProblem& problem, int64_t most_bytes, int32_t wave_tokens);

  const LossProblem& problem() const { return problem_; }
  int32_t chunk_tokens() const { return chunk_tokens_; }
  size_t workspace_bytes() const final;
  size_t backward_workspace_bytes() const;
  Status run(const LossTensors& tensors, void* workspace, const Stream& stream) const;
  Status run_backward(const LossTensors& tensors, const LossGradients& gradients, void* workspace,
                      const Stream& stream) const;

 private:
  // The back end's own part of the workspace, which the steps below get as `scratch`.
  virtual size_t scratch_bytes(bool backward) const = 0;
  virtual Status admit(const LossCall& /*call*/) const { return {}; }
  // Writes the tokens' losses and the gradients of their logits.
  virtual Status compare(const LossCall& call, void* scratch, const Stream& stream) const = 0;
  virtual Status clear_key_sums(const LossCall& call, void* scratch,
                                const Stream& stream) const = 0;
  // Writes the gradients of the tokens' queries and weights, and adds to the keys' sums.
  virtual Status differentiate(const LossCall& call, void* scratch, const Stream& stream) const = 0;
  virtual Status write_key_sums(const LossCall& call, void* scratch,
                                const Stream& stream) const = 0;

  size_t chunk_bytes() const;
  LossCall make_call(const LossTensors& tensors, const LossGradients& gradients) const;
  LossCall chunk_of(LossCall call, int32_t first_token, void* memory) const;

  LossProblem problem_;
  int32_t longest_;
  int64_t row_stride_;  // in the workspace
  int32_t chunk_tokens_;
};

}  // namespace attentile
