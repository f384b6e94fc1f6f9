// prepare_query and write_cache: which tokens are written, and where.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "attentile/preparation.h"
#include "core/cache_formats.h"
#include "core/checks.h"
#include "core/elementwise.h"
#include "core/numeric.h"
#include "core/problem.h"
#include "core/status.h"

namespace attentile {

using PrepareProblem = attentile_prepare_query_problem;
using PrepareTensors = attentile_prepare_query_tensors;
using PreparePlan = ElementwisePlan<PrepareProblem, PrepareTensors>;

using WriteProblem = attentile_write_cache_problem;
using WriteTensors = attentile_write_cache_tensors;
using WritePlan = ElementwisePlan<WriteProblem, WriteTensors>;

// Afterwards every dtype that defaults to `dtype` is set.
Status validate_problem(PrepareProblem& problem);
Status validate_tensors(const PrepareProblem& problem, PrepareTensors& tensors);
Status validate_problem(WriteProblem& problem);
Status validate_tensors(const WriteProblem& problem, WriteTensors& tensors);

Status check_norm_eps(float norm_eps);
// `plain_width` and `dtype` are those of a format without scales.
Status check_cache(attentile_output& cache, attentile_write_format format, attentile_dtype dtype,
                   const Shape& slots, int64_t plain_width);

inline bool is_v4(attentile_write_format format) {
  return format == ATTENTILE_WRITE_V4_PLAIN || format == ATTENTILE_WRITE_V4_584_BYTES;
}

inline constexpr int kRopePairs = kRopeChannels / 2;

// What an FP8 query is multiplied by. A subnormal scale counts as 0: its inverse may be infinite,
// which would turn zeros into NaN.
ATTENTILE_HOST_DEVICE float inverse_query_scale(float scale) {
  return fabsf(scale) < FLT_MIN ? 0 : 1 / scale;
}

// One int32 or int64 for each token. Both are read as two words, so that no load waits on a branch.
class TokenNumbers {
 public:
  TokenNumbers(const void* data, bool is_wide)
      : words_(static_cast<const int32_t*>(data)), shift_(is_wide ? 1 : 0) {}

  ATTENTILE_HOST_DEVICE const int32_t* low_word(int32_t token) const {
    return words_ + (token << shift_);
  }

  // Saturated, so that no bad number wraps to a good one.
  ATTENTILE_HOST_DEVICE int32_t operator[](int32_t token) const {
    const int32_t low = *low_word(token);
    const int32_t high = low_word(token)[shift_];
    const bool fits = low >= 0 && (shift_ == 0 || high == 0);
    return high < 0 ? -1 : fits ? low : INT32_MAX;
  }

 private:
  const int32_t* words_;
  int32_t shift_;
};

struct Positions {
  TokenNumbers numbers;
  int32_t table_rows;  // of the shortest table in use

  ATTENTILE_HOST_DEVICE bool holds(int32_t position) const {
    return Range{0, table_rows}.contains(position);
  }
};

inline Positions make_positions(const PrepareProblem& problem, const PrepareTensors& tensors) {
  const int64_t index_rows = problem.index_heads > 0 ? problem.index_rotary_tokens : kTokenLimit;
  return {{tensors.positions, problem.int64_positions != 0},
          narrow(lesser(problem.rotary_tokens, index_rows))};
}

struct Placement {
  SlotPlace place;
  int32_t position;
  bool is_written;
  uint32_t errors;
};

// Slots and positions are untrusted, and only this class reads them.
class SlotMap {
 public:
  SlotMap(const WriteProblem& problem, const WriteTensors& tensors)
      : slots_(tensors.slots, problem.int64_slots != 0),
        positions_{{tensors.positions, problem.int64_positions != 0},
                   narrow(problem.rotary_tokens)},
        pages_{Divisor(narrow(problem.page_size)), tensors.cache.strides.batch},
        slot_count_(narrow(problem.pages * problem.page_size)) {}

  ATTENTILE_HOST_DEVICE const CachePages& pages() const { return pages_; }

  ATTENTILE_HOST_DEVICE Placement find(int32_t token) const {
    const int32_t slot = slots_[token];
    const int32_t position = positions_.numbers[token];
    uint32_t errors = slot < slot_count_ ? 0 : ATTENTILE_BAD_SLOT;
    if (slot >= 0 && !positions_.holds(position)) errors |= ATTENTILE_BAD_ROTARY_POSITION;
    return {pages_.place(greater(slot, 0)), position, slot >= 0 && errors == 0, errors};
  }

 private:
  TokenNumbers slots_;
  Positions positions_;
  CachePages pages_;
  int32_t slot_count_;
};

// The type in which a cache's strides count.
inline attentile_dtype cache_dtype(const WriteProblem& problem) {
  const bool is_plain =
      problem.format == ATTENTILE_WRITE_MLA || problem.format == ATTENTILE_WRITE_V4_PLAIN;
  return is_plain ? problem.dtype : ATTENTILE_DTYPE_FP8_E4M3;
}

// What both norms multiply by.
ATTENTILE_HOST_DEVICE float inverse_root_mean(float sum_of_squares, int channels, float eps) {
  return 1 / sqrtf(sum_of_squares / static_cast<float>(channels) + eps);
}

}  // namespace attentile
