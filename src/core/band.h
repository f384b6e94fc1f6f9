// Visibility by position. Causal, window, chunk and compressed-causal masks leave each query one
// range of keys, and both ends of that range only grow from one query to the next.
#pragma once

#include <cstdint>
#include <utility>

#include "core/numeric.h"
#include "core/problem.h"
#include "core/sequence.h"

namespace attentile {

class Band {
 public:
  Band() = default;
  explicit Band(const AttentionProblem& problem)
      : shift_(problem.q_offset - problem.k_offset),
        chunk_(static_cast<int32_t>(greater<int64_t>(problem.chunk, 1))),
        chunked_(problem.chunk > 0),
        bottom_right_(problem.align == ATTENTILE_ALIGN_BOTTOM_RIGHT) {
    const int64_t right = problem.causal != 0 ? 0 : problem.window_right;
    if (problem.window_left >= 0) to_begin_ = saturate(shift_ - problem.window_left);
    if (right >= 0) to_end_ = saturate(shift_ + right + 1);
    if (chunked_) chunk_phase_ = static_cast<int32_t>(floor_mod(problem.q_offset, problem.chunk));
    if (has_compressed_keys(problem)) {
      key_step_ = Divisor(narrow(problem.compression_stride));
      to_end_ += narrow(problem.compression_stride - problem.compression_length);
      bottom_right_ = has_input(problem, ATTENTILE_INPUT_SEQLENS_K);
    }
  }

  // The same visibility, seen from the keys: for transposed(sequence), keys_of() takes a key and
  // gives the queries that see it.
  static Band transposed(const AttentionProblem& problem) {
    Band band(problem);
    const int32_t to_begin = band.to_begin_;
    band.to_begin_ = saturate(int64_t{band.key_step_.value()} - band.to_end_);
    band.to_end_ = saturate(int64_t{1} - to_begin);
    band.shift_ = -band.shift_;
    band.query_step_ = std::exchange(band.key_step_, {}).value();
    if (band.chunked_) {
      band.chunk_phase_ = static_cast<int32_t>(floor_mod(problem.k_offset, problem.chunk));
    }
    band.transposed_ = true;
    return band;
  }

  // The query's position, counted in key indices: ALiBi's distance is |position - key|.
  ATTENTILE_HOST_DEVICE int64_t position(const Sequence& sequence, int32_t query) const {
    return aligned(sequence, query) + shift_;
  }

  ATTENTILE_HOST_DEVICE Range keys_of(const Sequence& sequence, int32_t query) const {
    const int32_t at = aligned(sequence, query);
    Range keys{at + to_begin_, key_step_.quotient(greater(at + to_end_, 0))};
    if (chunked_) {
      const int32_t own = transposed_ ? query : at;  // a key's position ignores the alignment
      const int64_t chunk_begin = at + shift_ - chunk_.floor_remainder(own + chunk_phase_);
      keys = keys.intersect({saturate(chunk_begin), saturate(chunk_begin + chunk_.value())});
    }
    return {clamped(keys.begin, 0, sequence.keys), clamped(keys.end, 0, sequence.keys)};
  }

  // Covers every key that any of the queries sees. `queries` is not empty.
  ATTENTILE_HOST_DEVICE Range keys_of_any(const Sequence& sequence, Range queries) const {
    return {keys_of(sequence, queries.begin).begin, keys_of(sequence, queries.end - 1).end};
  }

  // The keys that all of the queries see. `queries` is not empty.
  ATTENTILE_HOST_DEVICE Range keys_of_all(const Sequence& sequence, Range queries) const {
    return {keys_of(sequence, queries.end - 1).begin, keys_of(sequence, queries.begin).end};
  }

 private:
  ATTENTILE_HOST_DEVICE static int32_t saturate(int64_t offset) {
    return static_cast<int32_t>(clamped<int64_t>(offset, -kTokenLimit, kTokenLimit));
  }

  ATTENTILE_HOST_DEVICE int32_t aligned(const Sequence& sequence, int32_t query) const {
    return query * query_step_ + (bottom_right_ ? sequence.past : 0);
  }

  int64_t shift_ = 0;
  int32_t to_begin_ = -kTokenLimit;
  int32_t to_end_ = kTokenLimit;
  int32_t chunk_phase_ = 0;
  Divisor chunk_;
  int32_t query_step_ =
      1;  // in positions; one side's is more where its rows are compressed entries
  Divisor key_step_;
  bool chunked_ = false;
  bool bottom_right_ = true;
  bool transposed_ = false;
};

}  // namespace attentile
