// NSA's compressed entries: entry c stands for the `length` tokens from token c * stride.
#pragma once

#include <cstdint>

#include "core/numeric.h"

namespace attentile {

// Where there are entries, positions stay under this, so that sums of several fit 32 bits.
inline constexpr int32_t kEntryTokenLimit = 1 << 28;

// By default each token is an entry.
class EntryRule {
 public:
  constexpr EntryRule() = default;
  constexpr EntryRule(int32_t length, int32_t stride) : stride_(stride), lead_(stride - length) {}

  ATTENTILE_HOST_DEVICE int32_t stride() const { return stride_.value(); }
  ATTENTILE_HOST_DEVICE int32_t length() const { return stride() - lead_; }

  // Those that lie within the first `tokens`.
  ATTENTILE_HOST_DEVICE int32_t entries(int32_t tokens) const {
    return stride_.quotient(greater(tokens + lead_, 0));
  }

  ATTENTILE_HOST_DEVICE Range tokens_of(int32_t entry) const {
    return {entry * stride(), entry * stride() + length()};
  }

  ATTENTILE_HOST_DEVICE Range entries_of(int32_t token) const {
    return {entries(token), stride_.quotient(token) + 1};
  }

 private:
  Divisor stride_;
  int32_t lead_ = 0;
};

}  // namespace attentile
