// What the CPU's backward plan hands to its kernels.
#pragma once

#include <cstdint>

#include "cpu/kernel.h"

namespace attentile::cpu {

inline constexpr int32_t kTileBlocks = 8;
inline constexpr int32_t kTileKeys = kTileBlocks * kBlockKeys;

// Here `outputs` holds d_out.
struct BackwardLayout : ScratchLayout {
  // Every strip has the full width, whatever the tile's rows.
  explicit BackwardLayout(const AttentionProblem& problem)
      : ScratchLayout(problem, kTileRows),
        d_logits(take(kBlockKeys * kMaxStripRows)),
        capped(take(kBlockKeys * kMaxStripRows)),
        d_queries(take(kTileRows * key_stride)),
        query_rows(take(kMaxStripRows * key_stride)),
        output_rows(take(kMaxStripRows * value_stride)),
        blocks(take(kTileBlocks * block_size())),
        d_keys(take(kTileKeys * key_stride)),
        d_values(take(kTileKeys * value_stride)) {}

  int32_t d_logits, capped, d_queries, query_rows, output_rows, blocks, d_keys, d_values;
};

struct BackwardCall {
  const Call& forward;
  const AttentionGradients& gradients;
  const BackwardLayout& layout;
  Band transposed_band;
  float* deltas;  // of each row in use: d_out · out - d_lse
  Strides delta_strides;
};

// At most kTileKeys keys of one sequence and one head of k.
struct KeyTile {
  Sequence sequence;
  Range keys;
  int32_t head;
};

// Where the gradient of a term of the logits is summed, for one sequence: at query * token_stride +
// head * head_stride + key. An axis that the term shares has stride 0.
struct BiasGradient {
  float* data;
  int64_t token_stride;
  int64_t head_stride;
};

// `scratch` may hold anything. The last two read the deltas that the first writes.
struct BackwardKernels {
  void (*write_query_gradients)(const BackwardCall& call, const Tile& tile, float* scratch);
  void (*write_key_gradients)(const BackwardCall& call, const KeyTile& tile, float* scratch);
  void (*add_bias_gradient)(const BackwardCall& call, const KeyTile& tile, BiasGradient sums,
                            float* scratch);
};

namespace baseline {
extern const BackwardKernels kBackwardKernels;
}
namespace avx2 {
extern const BackwardKernels kBackwardKernels;
}
namespace avx512 {
extern const BackwardKernels kBackwardKernels;
}

}  // namespace attentile::cpu
