// Where each sequence's tokens are. Lengths are untrusted, and only this file reads them.
//
// Batched and packed tensors are addressed alike: token t of a sequence is at
// slab * strides.batch + t * strides.token. A batched sequence's slab is its batch index. A packed
// one's is its first token, since validation sets a packed tensor's batch stride to its token
// stride.
#pragma once

#include <cstdint>

#include "core/numeric.h"
#include "core/problem.h"

namespace attentile {

struct Extent {
  int32_t slab;
  int32_t length;     // tokens in use
  int32_t owned;      // tokens that belong to the sequence, in use or not
  uint32_t errors;    // ATTENTILE_BAD_* bits; with any, the length is 0
  int32_t positions;  // more than that where the rows are compressed entries
};

// How an untrusted word is read, unless the caller has another way.
struct PlainRead {
  ATTENTILE_HOST_DEVICE int32_t operator()(const int32_t* word) const { return *word; }
};

// One side of the problem: the queries or the keys.
struct Lengths {
  const int32_t* starts;  // cu_seqlens, or null
  const int32_t* used;    // seqlens, or null
  int32_t tokens;
  int32_t max_length;
  uint32_t first_error_bit;  // the three bits of a side are consecutive
  EntryRule rule{};          // from what `used` counts to the side's rows

  ATTENTILE_HOST_DEVICE bool is_sound(Range offsets) const {
    return 0 <= offsets.begin && offsets.begin <= offsets.end && offsets.end <= tokens;
  }

  ATTENTILE_HOST_DEVICE bool has_sound_offsets(int32_t batch) const {
    return is_sound({starts[batch], starts[batch + 1]});
  }

  template <class Read = PlainRead>
  ATTENTILE_HOST_DEVICE Extent extent(int32_t batch, Read read = {}) const {
    Extent extent{batch, tokens, tokens, 0, tokens};
    if (starts != nullptr) {
      const Range offsets{read(starts + batch), read(starts + batch + 1)};
      if (!is_sound(offsets)) return {0, 0, 0, first_error_bit, 0};
      extent = {offsets.begin, offsets.size(), offsets.size(), 0, offsets.size()};
    }
    if (used != nullptr) {
      extent.positions = lesser(read(used + batch), kTokenLimit);
      extent.length = extent.positions < 0 ? -1 : rule.entries(extent.positions);
    }
    if (extent.length < 0 || extent.length > extent.owned) {
      extent.errors = first_error_bit << 1U;
    } else if (extent.length > max_length) {
      extent.errors = first_error_bit << 2U;
    }
    if (extent.errors != 0) extent.length = extent.positions = 0;
    return extent;
  }

  // The packed tokens that lie between the first sequence's start and the last one's end.
  ATTENTILE_HOST_DEVICE Range packed_span(int32_t batch_size) const {
    const int32_t begin = clamped(starts[0], 0, tokens);
    return {begin, clamped(starts[batch_size], begin, tokens)};
  }
};

inline Lengths query_lengths(const AttentionProblem& problem, const AttentionTensors& tensors) {
  return {tensors.cu_seqlens_q, tensors.seqlens_q, static_cast<int32_t>(problem.q_tokens),
          static_cast<int32_t>(problem.max_seqlen_q), ATTENTILE_BAD_CU_SEQLENS_Q};
}

inline Lengths key_lengths(const AttentionProblem& problem, const AttentionTensors& tensors) {
  return {tensors.cu_seqlens_k,
          tensors.seqlens_k,
          static_cast<int32_t>(problem.k_tokens),
          static_cast<int32_t>(problem.max_seqlen_k),
          ATTENTILE_BAD_CU_SEQLENS_K,
          entry_rule(problem)};
}

struct Sequence {
  int32_t batch;
  int32_t q_slab;
  int32_t k_slab;
  int32_t queries;
  int32_t keys;
  int32_t past;  // positions before the first query, if the queries are the last

  constexpr bool operator==(const Sequence&) const = default;
};

ATTENTILE_HOST_DEVICE Sequence make_sequence(int32_t batch, Extent queries, Extent keys) {
  return {batch,          queries.slab, keys.slab,
          queries.length, keys.length,  keys.positions - queries.positions};
}

// One whose slabs are its index.
ATTENTILE_HOST_DEVICE constexpr Sequence batched_sequence(int32_t batch, int32_t queries,
                                                          int32_t keys) {
  return {batch, batch, batch, queries, keys, keys - queries};
}

// With the two sides exchanged, for kernels whose rows are keys.
ATTENTILE_HOST_DEVICE Sequence transposed(const Sequence& sequence) {
  return {sequence.batch, sequence.k_slab,  sequence.q_slab,
          sequence.keys,  sequence.queries, -sequence.past};
}

}  // namespace attentile
