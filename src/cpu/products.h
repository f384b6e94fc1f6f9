// The matrix products of a strip of kWidth rows. Logits and weights are [key][kWidth].
//
// A wide strip, of whole vectors, has its queries and outputs as [channel][kWidth]. Each lane is a
// row, so K and V need no transposing and the softmax no sums across lanes. A narrow strip, as in
// decoding, would leave most lanes idle that way; it has them as [kWidth][channel].
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/numeric.h"
#include "cpu/kernel.h"
#include "cpu/simd.h"

namespace attentile::cpu::ATTENTILE_ISA {

struct Matrix {
  float* data;
  ptrdiff_t stride;

  float* operator[](ptrdiff_t row) const { return data + row * stride; }
  Matrix from(ptrdiff_t row, ptrdiff_t column = 0) const { return {(*this)[row] + column, stride}; }
};

inline constexpr int32_t kFullWidth = kStripVectors * kLanes;

template <int32_t kWidth>
inline constexpr bool kIsNarrow = kWidth < kLanes;

// How many keys, or channels, a product takes at once: as many as keep its sums in registers.
template <int32_t kWidth>
inline constexpr int32_t kProductStep =
    kIsNarrow<kWidth> ? kLanes / kWidth : (kWidth == kLanes || kLanes == 16 ? 8 : 4);

// Hands finish(row, vector, sum) the kRows x kVectors sums of
// left[row * row_step + i * depth_step] * right[i][vector], over i < depth.
template <int32_t kRows, int32_t kVectors, class Finish>
[[gnu::always_inline]] inline void multiply(const float* left, ptrdiff_t row_step,
                                            ptrdiff_t depth_step, Matrix right, int32_t depth,
                                            const Finish& finish) {
  Floats sums[kRows][kVectors] = {};
#pragma GCC unroll 2
  for (int32_t i = 0; i < depth; ++i) {
#pragma GCC unroll 8
    for (int32_t row = 0; row < kRows; ++row) {
      const float factor = left[row * row_step + i * depth_step];
#pragma GCC unroll 8
      for (int32_t vector = 0; vector < kVectors; ++vector) {
        sums[row][vector] += factor * load(right[i] + vector * kLanes);
      }
    }
  }
#pragma GCC unroll 8
  for (int32_t row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
    for (int32_t vector = 0; vector < kVectors; ++vector) finish(row, vector, sums[row][vector]);
  }
}

// dots = keys * queries. `key_count` is a multiple of kProductStep.
template <int32_t kWidth>
[[gnu::noinline]] void multiply_keys(Matrix queries, Matrix keys, int32_t key_count,
                                     int32_t channels, float* dots) {
  constexpr int32_t kStep = kProductStep<kWidth>;
  for (int32_t key = 0; key < key_count; key += kStep, dots += kStep * kWidth) {
    if constexpr (kIsNarrow<kWidth>) {
      Floats sums[kLanes] = {};
      for (int32_t channel = 0; channel < channels; channel += kLanes) {
#pragma GCC unroll 16
        for (int32_t lane = 0; lane < kLanes; ++lane) {
          sums[lane] +=
              load(queries[lane % kWidth] + channel) * load(keys[key + lane / kWidth] + channel);
        }
      }
      store(dots, sum_each(sums));
    } else {
      multiply<kStep, kWidth / kLanes>(keys[key], keys.stride, 1, {queries.data, kWidth}, channels,
                                       [&](int32_t row, int32_t vector, Floats sum) {
                                         store(dots + row * kWidth + vector * kLanes, sum);
                                       });
    }
  }
}

// outputs = outputs * decay + weights * values, where `decay` has a factor for each row. A block is
// summed on its own first, which keeps the rounding error of a long sequence small.
template <int32_t kWidth>
[[gnu::noinline]] void multiply_values(float* weights, Matrix values, int32_t key_count,
                                       int32_t channels, const Floats* decay, Matrix outputs) {
  int32_t channel = 0;
  if constexpr (kIsNarrow<kWidth>) {
    constexpr int32_t kVectors = 8 / kWidth;
    const auto accumulate = [&](int32_t row, int32_t vector, Floats sum) {
      float* output = outputs[row] + channel + vector * kLanes;
      store(output, load(output) * decay[0][row] + sum);
    };
    for (; channel + kVectors * kLanes <= channels; channel += kVectors * kLanes) {
      multiply<kWidth, kVectors>(weights, 1, kWidth, values.from(0, channel), key_count,
                                 accumulate);
    }
    for (; channel < channels; channel += kLanes) {
      multiply<kWidth, 1>(weights, 1, kWidth, values.from(0, channel), key_count, accumulate);
    }
  } else {
    const auto accumulate = [&](int32_t row, int32_t vector, Floats sum) {
      float* output = outputs.data + (channel + row) * kWidth + vector * kLanes;
      store(output, load(output) * decay[vector] + sum);
    };
    for (; channel < channels; channel += kProductStep<kWidth>) {
      multiply<kProductStep<kWidth>, kWidth / kLanes>(values[0] + channel, 1, values.stride,
                                                      {weights, kWidth}, key_count, accumulate);
    }
  }
}

// sums += weights * rows, over a wide strip's first `row_count` rows. Here `rows` is [row][channel]
// and `sums` is [key][channel].
template <int32_t kWidth>
[[gnu::noinline]] void multiply_rows(const float* weights, int32_t key_count, Matrix rows,
                                     int32_t row_count, int32_t channels, Matrix sums) {
  constexpr int32_t kStep = kProductStep<kWidth>;
  for (int32_t key = 0; key < key_count; key += kStep, weights += kStep * kWidth) {
    int32_t channel = 0;
    const auto accumulate = [&](int32_t row, int32_t vector, Floats sum) {
      float* total = sums[key + row] + channel + vector * kLanes;
      store(total, load(total) + sum);
    };
    for (; channel + kLanes < channels; channel += 2 * kLanes) {
      multiply<kStep, 2>(weights, kWidth, 1, rows.from(0, channel), row_count, accumulate);
    }
    if (channel < channels) {
      multiply<kStep, 1>(weights, kWidth, 1, rows.from(0, channel), row_count, accumulate);
    }
  }
}

}  // namespace attentile::cpu::ATTENTILE_ISA
