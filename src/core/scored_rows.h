// The rows that the indexer scores and top-k searches: which keys each has, and where its scores
// lie. Ranges are untrusted, and only this file reads them.
#pragma once

#include <cstdint>

#include "attentile/indexer.h"
#include "core/checks.h"
#include "core/numeric.h"
#include "core/problem.h"
#include "core/status.h"

namespace attentile {

struct RowPlace {
  int32_t batch;
  int32_t token;
};

struct RowRanges {
  const int32_t* starts;  // each may be null
  const int32_t* ends;
  const int32_t* seqlens_k;
  Divisor tokens;  // of a sequence
  int32_t keys;
  int32_t longest;

  ATTENTILE_HOST_DEVICE RowPlace place(int32_t row) const {
    return {tokens.quotient(row), tokens.remainder(row)};
  }
  ATTENTILE_HOST_DEVICE int32_t row(RowPlace at) const {
    return at.batch * tokens.value() + at.token;
  }

  // An empty range is {0, 0}. So is a bad one, which adds a bit to `errors`.
  ATTENTILE_HOST_DEVICE Range of(RowPlace at, uint32_t& errors) const {
    const int32_t start = starts != nullptr ? starts[row(at)] : 0;
    int32_t end = ends != nullptr ? ends[row(at)] : keys;
    if (seqlens_k != nullptr) {
      const int32_t length = greater(seqlens_k[at.batch], 0);
      end = length > keys ? length : length - (tokens.value() - 1 - at.token);
    }
    if (end <= start) return {};
    const bool inside = start >= 0 && end <= keys;
    if (inside && end - start <= longest) return {start, end};
    errors |= inside ? uint32_t{ATTENTILE_BAD_MAX_SEQLEN_K} : uint32_t{ATTENTILE_BAD_KEY_RANGE};
    return {};
  }
};

// A tensor [batch, tokens, columns], or a buffer that holds a run of its rows.
template <class Element>
struct RowTensor {
  Element* data;
  int64_t batch_stride;
  int64_t token_stride;
  int64_t skipped = 0;  // the elements of the rows before that run

  ATTENTILE_HOST_DEVICE Element* row(RowPlace at) const {
    return data + (at.batch * batch_stride + at.token * token_stride - skipped);
  }
};

template <class Element, class Tensor>
RowTensor<Element> rows_of(const Tensor& tensor) {
  return {static_cast<Element*>(tensor.data), tensor.strides.batch, tensor.strides.token};
}

// Rows are numbered in 32 bits.
inline Status check_rows(int64_t batch, int64_t tokens) {
  ATTENTILE_TRY(check_range("tokens", tokens, 0, kTokenLimit - 1));
  return check_range("batch", batch, 0, (kTokenLimit - 1) / greater<int64_t>(tokens, 1));
}

}  // namespace attentile
