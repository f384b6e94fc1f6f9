// The kernels around the backward pass's products. Each launcher takes `launch.blocks` as the
// multiprocessors that it may use, and launches nothing if it has nothing to write.
#pragma once

#include <cstdint>

#include "core/numeric.h"
#include "core/problem.h"
#include "core/status.h"
#include "ptx/host_types.h"

namespace attentile::gpu {

// A row without weights (unused, or with an LSE of -inf) has {+inf, 0}.
struct alignas(8) RowStatistics {
  float lse;
  float delta;  // d_out·out - d_lse
};

// How the sums of d_q lie in a row, four to 16 bytes: as each back end's accumulators are best
// stored.
enum class SumsOrder : uint8_t {
  kByThreads,   // four a of each 16 columns holds 2 a + {0, 1, 8, 9}
  kByMatrices,  // four a of each 8 columns holds a + {0, 2, 4, 6}, at swizzled_place()
};

// Dense workspace arrays with an entry for each row of q, ordered by head, then batch, then token.
struct BackwardRows {
  Strides strides;  // in rows; addressed with a slab, as in core/sequence.h
  int64_t count;
  RowStatistics* statistics;

  // FP32 sums of d_q before scaling, `sum_columns` to a row; null where d_q is written directly.
  // Each 64 columns are a plane of their own.
  float* d_q_sums;
  int32_t sum_columns;
  SumsOrder sums_order = SumsOrder::kByThreads;

  static constexpr int kPlaneColumns = 64;

  ATTENTILE_HOST_DEVICE float* sums_of(int64_t row, int plane) const {
    return d_q_sums + (plane * count + row) * kPlaneColumns;
  }

  // Eight neighbouring rows share no bank of shared memory.
  ATTENTILE_HOST_DEVICE static int swizzled_place(uint32_t row, int four) {
    return 4 * (four ^ static_cast<int>(row % 8));
  }
};

inline BackwardRows backward_rows_shape(const AttentionProblem& problem) {
  const int64_t tokens = problem.q_tokens * (packed_q(problem) ? 1 : problem.batch);
  return {{packed_q(problem) ? 1 : problem.q_tokens, 1, tokens},
          tokens * problem.q_heads,
          nullptr,
          nullptr,
          0};
}

struct BackwardCall {
  const AttentionProblem& problem;
  const AttentionTensors& tensors;
  const AttentionGradients& gradients;
  BackwardRows rows;
};

// Writes every row's statistics, and clears its d_q sums if there are any.
Status launch_row_statistics(ptx::Launch launch, const BackwardCall& call);

// Writes every row of d_q from its sums, times the problem's scale.
Status launch_d_q_from_sums(ptx::Launch launch, const BackwardCall& call);

// Sums in a fixed order, from the rows' statistics.
Status launch_d_sinks(ptx::Launch launch, const BackwardRows& rows, int32_t heads,
                      const float* sinks, float* d_sinks);

// Writes those of d_sinks, d_key_bias and d_mask that the problem asks for, in a fixed order of
// summation. Follows launch_row_statistics.
Status launch_optional_gradients(ptx::Launch launch, const BackwardCall& call);

}  // namespace attentile::gpu
