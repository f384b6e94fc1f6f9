// Which weights dropout keeps: a function of the seed, batch index, head, query and key alone. So
// every back end and tiling agrees, and the backward pass needs no stored mask.
//
// A query and a key each get a well-mixed word, and one more mixing round joins the two. That is as
// cheap along a column of scores as along a row.
#pragma once

#include <cstdint>

#include "core/numeric.h"
#include "core/problem.h"

namespace attentile {

// The pattern of one head of one sequence. `Word` is uint32_t or a vector of them.
class DropoutPattern {
 public:
  ATTENTILE_HOST_DEVICE DropoutPattern(uint64_t seed, int32_t batch, int32_t head)
      : salts_(mix64(mix64(seed) + (static_cast<uint64_t>(batch) << 32U) + head)) {}

  template <class Word>
  ATTENTILE_HOST_DEVICE Word of_query(Word query) const {
    return mix32(query + static_cast<uint32_t>(salts_));
  }

  template <class Word>
  ATTENTILE_HOST_DEVICE Word of_key(Word key) const {
    return mix32(~key + static_cast<uint32_t>(salts_ >> 32U));
  }

  // Uniform over 32 bits.
  template <class Word>
  ATTENTILE_HOST_DEVICE static Word draw(Word query_word, Word key_word) {
    return stir(query_word ^ key_word);
  }

 private:
  // The multipliers are those of SplitMix64 and of MurmurHash3's finaliser.
  ATTENTILE_HOST_DEVICE static uint64_t mix64(uint64_t x) {
    x = (x ^ x >> 30U) * 0xBF58476D1CE4E5B9U;
    x = (x ^ x >> 27U) * 0x94D049BB133111EBU;
    return x ^ x >> 31U;
  }

  template <class Word>
  ATTENTILE_HOST_DEVICE static Word stir(Word x) {
    x *= 0x85EBCA6BU;
    return (x ^ x >> 13U) * 0xC2B2AE35U;
  }

  template <class Word>
  ATTENTILE_HOST_DEVICE static Word mix32(Word x) {
    x = stir(x ^ x >> 16U);
    return x ^ x >> 16U;
  }

  uint64_t salts_;
};

struct Dropout {
  const uint64_t* seed;  // null without dropout
  uint32_t threshold;    // a weight is kept if its draw is at least this
  float kept_scale;

  ATTENTILE_HOST_DEVICE DropoutPattern pattern(int32_t batch, int32_t head) const {
    return {*seed, batch, head};
  }
};

inline Dropout make_dropout(const AttentionProblem& problem, const AttentionTensors& tensors) {
  return {tensors.dropout_seed, static_cast<uint32_t>(problem.dropout * 0x1p32),
          1 / (1 - problem.dropout)};
}

}  // namespace attentile
