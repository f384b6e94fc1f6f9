// Two-segment attention: which keys a row sees, what its sink does, and where its results go.
#pragma once

#include <cstdint>
#include <memory>

#include "attentile/two_segment.h"
#include "core/numeric.h"
#include "core/problem.h"
#include "core/score.h"
#include "core/status.h"

namespace attentile {

using TwoSegmentProblem = attentile_two_segment_attention_problem;
using TwoSegmentTensors = attentile_two_segment_attention_tensors;

inline constexpr int32_t kMaxTwoSegmentDim = 512;

// Afterwards `scale` is set.
Status validate_problem(TwoSegmentProblem& problem);
Status validate_tensors(const TwoSegmentProblem& problem, TwoSegmentTensors& tensors);

inline int32_t live_keys(const TwoSegmentProblem& problem) {
  return narrow(problem.n_compressed + problem.window_len);
}

// Of a validated V.
inline bool is_transposed(const attentile_input& v) { return v.strides.token == 1; }

class TwoSegmentPlan : public BackendPlan {
 public:
  // Each back end has one function of this type.
  using Planner = Status(const TwoSegmentProblem& problem, std::unique_ptr<TwoSegmentPlan>& plan);

  explicit TwoSegmentPlan(const TwoSegmentProblem& problem) : problem_(problem) {}

  const TwoSegmentProblem& problem() const { return problem_; }
  virtual Status run(const TwoSegmentTensors& tensors, void* workspace,
                     const Stream& stream) const = 0;

 private:
  TwoSegmentProblem problem_;
};

// A batch item's rows go through the heads of one token after another.
class TwoSegmentRows {
 public:
  TwoSegmentRows(const TwoSegmentProblem& problem, const TwoSegmentTensors& tensors)
      : q_(tensors.q),
        sinks_(tensors.sinks),
        out_(tensors.out),
        lse_(tensors.lse),
        heads_(greater(narrow(problem.heads), 1)),
        count_(narrow(problem.tokens * problem.heads)),
        compressed_(narrow(problem.n_compressed)),
        window_(narrow(problem.window_len)),
        first_reach_(narrow(first_reach(problem))),
        sink_mode_(problem.sink_mode) {}

  ATTENTILE_HOST_DEVICE int32_t count() const { return count_; }
  ATTENTILE_HOST_DEVICE int32_t window_begin() const { return compressed_; }
  ATTENTILE_HOST_DEVICE int32_t live_keys() const { return compressed_ + window_; }

  // A row sees all keys before this one, and no later row sees fewer.
  ATTENTILE_HOST_DEVICE int32_t keys_end(int32_t row) const {
    return compressed_ + clamped(first_reach_ + heads_.quotient(row), 0, window_);
  }

  ATTENTILE_HOST_DEVICE float window_bias(int32_t batch, int32_t row) const {
    return sink_or(0, ATTENTILE_SINK_WINDOW_BIAS, batch, row);
  }

  template <class Element>
  ATTENTILE_HOST_DEVICE const Element* query(int32_t batch, int32_t row) const {
    return static_cast<const Element*>(q_.data) + offset(q_.strides, batch, row);
  }

  template <class Element>
  ATTENTILE_HOST_DEVICE Element* output(int32_t batch, int32_t row) const {
    return static_cast<Element*>(out_.data) + offset(out_.strides, batch, row);
  }

  // Gives the factor that turns the row's weighted values into its output. `sum` adds
  // exp(logit - highest) over its keys.
  template <class Math>
  ATTENTILE_HOST_DEVICE float finish(int32_t batch, int32_t row, float highest, float sum,
                                     bool writes_lse) const {
    const float sink = sink_or(-kInfinity, ATTENTILE_SINK_DENOMINATOR, batch, row);
    const RowResult result =
        sink == kInfinity ? RowResult{0, kInfinity} : finish_row<Math>(highest, sum, sink);
    if (writes_lse && lse_.data != nullptr) {
      static_cast<float*>(lse_.data)[offset(lse_.strides, batch, row)] = result.lse;
    }
    return result.output_scale;
  }

 private:
  // How far into the window the first token sees. May be negative.
  static int64_t first_reach(const TwoSegmentProblem& problem) {
    if (problem.causal == 0) return problem.window_len;
    return problem.align == ATTENTILE_ALIGN_TOP_LEFT ? 1 : problem.window_len - problem.tokens + 1;
  }

  ATTENTILE_HOST_DEVICE int64_t offset(const Strides& strides, int32_t batch, int32_t row) const {
    return offset_of(strides, batch, heads_.quotient(row), heads_.remainder(row));
  }

  ATTENTILE_HOST_DEVICE float sink_or(float otherwise, attentile_sink_mode mode, int32_t batch,
                                      int32_t row) const {
    if (sinks_.data == nullptr || sink_mode_ != mode) return otherwise;
    return static_cast<const float*>(sinks_.data)[offset(sinks_.strides, batch, row)];
  }

  attentile_input q_;
  attentile_input sinks_;
  attentile_output out_;
  attentile_output lse_;
  Divisor heads_;
  int32_t count_;
  int32_t compressed_;
  int32_t window_;
  int32_t first_reach_;
  attentile_sink_mode sink_mode_;
};

}  // namespace attentile
