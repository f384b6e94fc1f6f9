// NSA's mean pooling. In both passes a row of the target is the sum of a range of the source's
// rows, times a factor.
#pragma once

#include <cstdint>
#include <memory>

#include "attentile/nsa.h"
#include "core/entry_rule.h"
#include "core/key_source.h"
#include "core/problem.h"
#include "core/sequence.h"
#include "core/side_index.h"
#include "core/status.h"

namespace attentile {

using PoolProblem = attentile_nsa_compress_problem;
using PoolTensors = attentile_nsa_compress_tensors;
using PoolGradients = attentile_nsa_compress_gradients;

Status validate_problem(PoolProblem& problem);
Status validate_tensors(const PoolProblem& problem, PoolTensors& tensors);
Status validate_gradients(const PoolProblem& problem, PoolTensors& tensors,
                          PoolGradients& gradients);

struct PooledRow {
  bool is_written;
  KeyPlace place;
  int32_t source_slab;
  Range sources;
};

class MeanPooling {
 public:
  // With gradients, the backward pass.
  MeanPooling(const PoolProblem& problem, const PoolTensors& tensors,
              const PoolGradients* gradients = nullptr);

  attentile_input source;
  attentile_output target;
  uint32_t* error_flag;
  float factor;
  int32_t batch;
  int32_t rows;
  int32_t heads;
  int32_t dim;

  // A sequence with any counts as empty.
  ATTENTILE_HOST_DEVICE uint32_t errors_of(int32_t sequence) const {
    return errors_of(tokens_.extent(sequence), entries_.extent(sequence));
  }

  ATTENTILE_HOST_DEVICE PooledRow row(int32_t index, uint32_t& errors) const {
    const SideRow own = target_rows_.row(index);
    const Extent tokens = tokens_.extent(own.batch);
    const Extent entries = entries_.extent(own.batch);
    const int32_t length = errors_of(tokens, entries) == 0 ? tokens.length : 0;
    const Range all{0, rule_.entries(length)};
    if (is_backward_) {
      const int32_t token = own.index_in(tokens);
      return {true,
              {own.slab, own.token},
              entries.slab,
              token < 0 ? Range{} : rule_.entries_of(token).intersect(all)};
    }
    if (new_tokens_ < 0) {
      const int32_t entry = own.index_in(entries);
      return {true,
              {own.slab, own.token},
              tokens.slab,
              all.contains(entry) ? rule_.tokens_of(entry) : Range{}};
    }
    const int32_t entry = rule_.entries(greater(length - new_tokens_, 0)) + own.token;
    if (entry >= all.end) return {};
    const KeyPlace place = entry_pages_.locate(entries.slab, entry);
    if (!entry_pages_.holds(place)) errors |= ATTENTILE_BAD_COMPRESSED;
    return {entry_pages_.holds(place), place, tokens.slab, rule_.tokens_of(entry)};
  }

  // Of head 0, or -1 in a page outside the pool.
  ATTENTILE_HOST_DEVICE int64_t source_offset(const PooledRow& row, int32_t index,
                                              uint32_t& errors) const {
    const KeyPlace place = token_pages_.locate(row.source_slab, index);
    if (token_pages_.holds(place)) return offset_of(source.strides, place.slab, place.token, 0);
    errors |= ATTENTILE_BAD_PAGE_TABLE;
    return -1;
  }

 private:
  ATTENTILE_HOST_DEVICE uint32_t errors_of(const Extent& tokens, const Extent& entries) const {
    const bool fits = entries.errors == 0 && rule_.entries(tokens.length) <= entries.length;
    return tokens.errors | (fits ? 0 : ATTENTILE_BAD_COMPRESSED);
  }

  Lengths tokens_;
  Lengths entries_;
  PageTable token_pages_;
  PageTable entry_pages_;
  SideRows target_rows_;  // with new tokens, as many as a sequence can complete
  EntryRule rule_;
  int32_t new_tokens_;
  bool is_backward_;
};

class PoolPlan : public BackendPlan {
 public:
  // Each back end has one function of this type.
  using Planner = Status(const PoolProblem& problem, std::unique_ptr<PoolPlan>& plan);

  explicit PoolPlan(const PoolProblem& problem) : problem_(problem) {}

  const PoolProblem& problem() const { return problem_; }
  size_t workspace_bytes() const final { return 0; }
  virtual Status run(const MeanPooling& pooling, const Stream& stream) const = 0;

 private:
  PoolProblem problem_;
};

}  // namespace attentile
