// The keys of a token as two segments under one softmax: two lists of slots, or DeepSeek-V4's
// window and compressed entries. A segment's entries are a range, of its sequence's keys or of a
// list. Lengths, offsets, indices and page ids are untrusted.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "attentile/v4_attention.h"
#include "core/key_source.h"
#include "core/numeric.h"
#include "core/problem.h"
#include "core/sparse.h"
#include "core/status.h"

namespace attentile {

using V4Problem = attentile_v4_attention_problem;
using V4Tensors = attentile_v4_attention_tensors;

inline constexpr int kSegments = 2;

// What the back ends compute for both operators. With `v4`, a list's `entries` is the most that a
// token has in that segment.
struct SegmentedProblem : SparseProblem {
  std::optional<V4Problem> v4;

  bool is_listed(int segment) const { return !v4 || (segment == 1 && v4->has_indices != 0); }
};

struct SegmentedTensors : SparseTensors {
  V4Tensors v4;
};

class SparsePlan : public BackendPlan {
 public:
  // Each back end has one function of this type.
  using Planner = Status(const SegmentedProblem& problem, std::unique_ptr<SparsePlan>& plan);

  explicit SparsePlan(const SegmentedProblem& problem) : problem_(problem) {}

  const SegmentedProblem& problem() const { return problem_; }
  virtual Status run(const SegmentedTensors& tensors, void* workspace,
                     const Stream& stream) const = 0;

 private:
  SegmentedProblem problem_;
};

// The keys that a sequence has room for in one cache; in a packed one, all sequences together.
inline int64_t sequence_room(const attentile_entries_shape& shape) {
  const bool is_paged = shape.layout == ATTENTILE_ENTRIES_PAGED;
  return shape.page_size * (is_paged ? shape.pages_per_sequence : 1);
}

// Neighbouring tokens of one sequence, or of none.
struct TokenRun {
  int32_t end;
  int32_t sequence;
  int32_t key_shift;  // from a token to its own key in kv; with a negative key it sees nothing
  int32_t first_slots[kSegments];  // of the sequence, in a cache without a page table
  uint32_t errors;
};

// How a sequence's keys, which count from 0, become slots of a cache.
struct KeySegment {
  KeyList list;
  PageTable table;
  const int32_t* starts;  // if it is packed
  int32_t room;
  int32_t batch_slots;  // from one sequence to the next, if it is batched
  uint32_t bad_page;    // an error bit
  bool is_listed;
  bool names_slots;

  ATTENTILE_HOST_DEVICE bool is_paged() const { return table.entries != nullptr; }

  // Means nothing unless the sequence has the key.
  ATTENTILE_HOST_DEVICE uintptr_t page_address(int32_t sequence, int32_t key) const {
    const int64_t entry = sequence * table.batch_stride + table.page_size.quotient(key);
    return reinterpret_cast<uintptr_t>(table.entries) + sizeof(int32_t) * entry;
  }

  // -1 for a page outside the cache.
  ATTENTILE_HOST_DEVICE int32_t slot_in(int32_t page, int32_t key) const {
    const uint32_t first = static_cast<uint32_t>(page) * table.page_size.value();
    const auto slot = static_cast<int32_t>(first + table.page_size.remainder(key));
    return table.holds({page, 0}) ? slot : -1;
  }
};

class KeySegments {
 public:
  KeySegments(const SegmentedProblem& problem, const SegmentedTensors& tensors);

  ATTENTILE_HOST_DEVICE const KeySegment& operator[](int segment) const {
    return segments_[segment];
  }

  ATTENTILE_HOST_DEVICE bool is_packed() const { return query_starts_ != nullptr; }

  // For a prefetch; 0 if there is none.
  ATTENTILE_HOST_DEVICE uintptr_t length_address(int32_t sequence) const {
    return lengths_ != nullptr ? reinterpret_cast<uintptr_t>(lengths_ + sequence) : 0;
  }

  // run_at() would not notice every fault in cu_seqlens_q.
  ATTENTILE_HOST_DEVICE uint32_t query_errors(int32_t first_sequence, int32_t step) const {
    uint32_t errors = 0;
    for (int32_t at = first_sequence; is_packed() && at < sequences_; at += step) {
      if (!is_sound(offsets(query_starts_, at), tokens_)) errors = ATTENTILE_BAD_CU_SEQLENS_Q;
    }
    return errors;
  }

  // The run that starts at a token. An unsound sequence's tokens see nothing.
  ATTENTILE_HOST_DEVICE TokenRun run_at(TokenPlace at) const {
    TokenRun run{tokens_, at.batch, 0, {0, 0}, 0};
    if (segments_[0].names_slots) return run;
    run.key_shift = -kTokenLimit;
    if (is_packed() && !find_sequence(at.token, run)) return run;
    const int32_t owned = own_keys(0, run, ATTENTILE_BAD_CU_SEQLENS_K);
    const int32_t compressed = own_keys(1, run, ATTENTILE_BAD_COMPRESSED);
    const int32_t keys = lengths_ != nullptr ? lengths_[run.sequence] : owned;
    if (run.errors != 0) return run;
    if (keys < 0 || keys > owned) {
      run.errors = ATTENTILE_BAD_SEQLENS_K;
    } else if (keys > 0 && !segments_[1].names_slots && completed(keys - 1) > compressed) {
      run.errors = ATTENTILE_BAD_COMPRESSED;
    } else if (keys > 0 && position(keys - 1) >= positions_) {
      run.errors = ATTENTILE_BAD_ROTARY_POSITION;
    } else {
      run.key_shift = keys - run.end;
    }
    return run;
  }

  // `key` is a token's own, here and below.
  ATTENTILE_HOST_DEVICE int32_t position(int32_t key) const { return key + k_offset_; }

  ATTENTILE_HOST_DEVICE int32_t first_entry(int segment, int32_t key) const {
    return segment == 0 && !segments_[0].is_listed ? greater(key + 1 - window_, 0) : 0;
  }

  // Of a segment without a list.
  ATTENTILE_HOST_DEVICE Range range(int segment, int32_t key) const {
    if (key < 0) return {0, 0};
    return {first_entry(segment, key), segment == 0 ? key + 1 : completed(key)};
  }

  // Keys of its sequence, or places in its list.
  ATTENTILE_HOST_DEVICE Range entries(int segment, TokenPlace at, int32_t key) const {
    const KeySegment& own = segments_[segment];
    if (key < 0 || !own.is_listed) return range(segment, key);
    return {0, clamped(own.list.given_length(at), 0, own.list.entries())};
  }

  // An index counts if it is from 0 to under this.
  ATTENTILE_HOST_DEVICE uint32_t index_limit(int segment, int32_t key) const {
    const KeySegment& own = segments_[segment];
    if (own.names_slots) return own.list.slots();
    return key < 0 ? 0 : completed(key);
  }

 private:
  ATTENTILE_HOST_DEVICE static Range offsets(const int32_t* starts, int32_t sequence) {
    return {starts[sequence], starts[sequence + 1]};
  }

  ATTENTILE_HOST_DEVICE static bool is_sound(Range offsets, int32_t total) {
    return 0 <= offsets.begin && offsets.begin <= offsets.end && offsets.end <= total;
  }

  // The compressed entries up to a key.
  ATTENTILE_HOST_DEVICE int32_t completed(int32_t key) const {
    return has_compressed_ ? ratio_.quotient(position(key) + 1) : 0;
  }

  // Looks for the last offset that is at most the token. Returns whether a sequence starts there.
  ATTENTILE_HOST_DEVICE bool find_sequence(int32_t token, TokenRun& run) const {
    int32_t below = -1;
    int32_t above = sequences_ + 1;
    int32_t begin = 0;
    while (above - below > 1) {
      const int32_t middle = (below + above) / 2;
      const int32_t start = query_starts_[middle];
      if (start <= token) {
        below = middle;
        begin = start;
      } else {
        above = middle;
        run.end = start;
      }
    }
    const bool found = below >= 0 && below < sequences_ && begin >= 0 && run.end <= tokens_;
    run.end = lesser(run.end, tokens_);
    run.sequence = found ? below : 0;
    return found;
  }

  // Returns how many keys the sequence has room for.
  ATTENTILE_HOST_DEVICE int32_t own_keys(int segment, TokenRun& run, uint32_t bad_offsets) const {
    const KeySegment& own = segments_[segment];
    run.first_slots[segment] = run.sequence * own.batch_slots;
    if (own.starts == nullptr) return own.room;
    const Range span = offsets(own.starts, run.sequence);
    run.first_slots[segment] = span.begin;
    if (is_sound(span, own.room)) return span.size();
    run.errors |= bad_offsets;
    return 0;
  }

  KeySegment segments_[kSegments];
  const int32_t* query_starts_ = nullptr;
  const int32_t* lengths_ = nullptr;
  int32_t sequences_ = 0;
  int32_t tokens_;
  int32_t window_ = 0;
  Divisor ratio_;
  int32_t k_offset_ = 0;
  int32_t positions_ = INT32_MAX;  // that the rotary table has
  bool has_compressed_ = false;
};

// The inverse RoPE of an output's last 64 channels.
class OutputRotation {
 public:
  struct Angle {
    float cosine;
    float sine;

    // Channel 2u and 2u + 1 are each other's partners.
    ATTENTILE_HOST_DEVICE float even(float own, float partner) const {
      return own * cosine + partner * sine;
    }
    ATTENTILE_HOST_DEVICE float odd(float own, float partner) const {
      return own * cosine - partner * sine;
    }
  };

  static constexpr int kFirstChannel = kLatentChannels - kRopeChannels;
  static constexpr int kPairs = kRopeChannels / 2;

  OutputRotation(const SegmentedProblem& problem, const SegmentedTensors& tensors);

  // A token that sees nothing has a negative position, and nothing to turn.
  ATTENTILE_HOST_DEVICE bool turns(int32_t position) const {
    return table_ != nullptr && position >= 0;
  }
  ATTENTILE_HOST_DEVICE bool is_fp32() const { return is_fp32_; }

  // Of floats, or else of the output's type. Means nothing unless that position turns.
  ATTENTILE_HOST_DEVICE uintptr_t row_address(int32_t position) const {
    return reinterpret_cast<uintptr_t>(table_) + position * row_bytes_;
  }

  template <class Element>
  ATTENTILE_HOST_DEVICE const Element* row(int32_t position) const {
    return reinterpret_cast<const Element*>(table_ + position * row_bytes_);
  }

 private:
  const char* table_ = nullptr;
  int64_t row_bytes_ = 0;
  bool is_fp32_ = false;
};

}  // namespace attentile
