// What the CPU plan hands to the kernel, whichever instruction set that was built for.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/band.h"
#include "core/custom_mask.h"
#include "core/dropout.h"
#include "core/key_source.h"
#include "core/numeric.h"
#include "core/problem.h"
#include "core/rows.h"
#include "core/score.h"
#include "core/sequence.h"
#include "core/tree_mask.h"

namespace attentile::cpu {

inline constexpr int32_t kTileRows = 192;
inline constexpr int32_t kBlockKeys = 64;
inline constexpr int32_t kMaxLanes = 16;  // floats in the widest vector, and in a cache line
inline constexpr size_t kCacheLineBytes = kMaxLanes * sizeof(float);
inline constexpr int32_t kStripVectors = 3;
inline constexpr int32_t kMaxStripRows = kStripVectors * kMaxLanes;

inline int32_t group_size(const AttentionProblem& problem) {
  return static_cast<int32_t>(problem.q_heads / problem.k_heads);
}

// With q_latent a key is its value, padded to whole vectors, and then its row of k. Queries are
// joined likewise, so that one product gives the scores. This is where k's and q's rows start.
inline int32_t latent_channels(const AttentionProblem& problem, int32_t lanes) {
  return has_latent_queries(problem) ? round_up(narrow(problem.value_dim), lanes) : 0;
}

// One task's share of the workspace. Everything counts floats, and is a multiple of kMaxLanes.
struct ScratchLayout {
  ScratchLayout(const AttentionProblem& problem, int32_t tile_rows, int32_t block_keys = kBlockKeys)
      : block_keys(block_keys),
        key_stride(padded(latent_channels(problem, kMaxLanes) + problem.head_dim)),
        value_stride(padded(problem.value_dim)) {
    queries = take(round_up(tile_rows, kMaxLanes) * key_stride);
    outputs = take(round_up(tile_rows, kMaxLanes) * value_stride);
    block = take(block_size());
    logits = take(block_keys * kMaxStripRows);
    mask = take(block_keys * kMaxStripRows);
  }

  int32_t take(int32_t floats) { return (size += floats) - floats; }

  int32_t block_size() const { return block_keys * (key_stride + value_stride); }

  // An odd number of cache lines, so that a column's elements do not compete for a few cache sets.
  static int32_t padded(int64_t dim) {
    return (ceil_div(static_cast<int32_t>(dim), kMaxLanes) | 1) * kMaxLanes;
  }

  int32_t block_keys;
  int32_t key_stride;
  int32_t value_stride;
  int32_t size = 0;
  int32_t queries, outputs, block, logits, mask;  // offsets
};

// What all tiles of a run share.
struct Call {
  const AttentionProblem& problem;
  const AttentionTensors& tensors;
  Band band;
  Score score;
  Dropout dropout;
  PageTable page_table;
  TreeMask tree_mask;
  CustomMask custom_mask;
  RowTiling tiling;  // with dropout, whose pattern is a head's own, no heads are packed
  ScratchLayout layout;
};

// Some queries of one sequence, in `tiling.heads` heads that read the same keys.
struct Tile {
  Sequence sequence;
  Range queries;
  int32_t first_head;
};

// The keys that a tile attends to. If they are only some of its keys, `states` receives each row's
// softmax sums for a later merge.
struct KeyPart {
  // Where in a row's state each sum is.
  static constexpr int32_t kHighest = 0;
  static constexpr int32_t kSum = 1;
  static constexpr int32_t kTotals = 2;

  static int32_t row_floats(const AttentionProblem& problem) {
    return kTotals + narrow(problem.value_dim);
  }

  Range keys;
  float* states;
};

// Writes the part's states, or without them the tile's rows of the output and the LSE. `scratch`
// may hold anything.
using Kernel = void(const Call& call, const Tile& tile, KeyPart part, float* scratch);

namespace baseline {
Kernel attend;
}
namespace avx2 {
Kernel attend;
}
namespace avx512 {
Kernel attend;
}

}  // namespace attentile::cpu
