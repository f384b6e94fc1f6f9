// What the host tells the sparse kernels.
#pragma once

#include <cstdint>
#include <span>

#include "core/key_segments.h"
#include "core/score.h"
#include "core/sparse.h"
#include "core/status.h"
#include "ptx/host_types.h"

namespace attentile::hopper {

// The entries of a list that a kernel takes in one step.
inline constexpr int kListBlock = 64;

// One tile of a token's heads, over every splits-th block of its list from block `split`. Dealing
// blocks out like this keeps the parts even, however short the list turns out to be.
struct SparseWork {
  TokenPlace token;
  int32_t split;
  Range heads;
  int32_t part;  // among the parts of all lists
};

struct SparseTiling {
  Divisor tokens;  // of a batch item
  Divisor splits;
  Divisor head_tiles;
  int32_t tile_heads;
  int32_t heads;
  int32_t works;

  ATTENTILE_HOST_DEVICE TokenPlace token(int32_t list) const {
    return {tokens.quotient(list), tokens.remainder(list)};
  }

  // Neighbouring blocks read the same keys at the same time, so that L2 serves all but one.
  ATTENTILE_HOST_DEVICE SparseWork work(int32_t index) const {
    const int32_t part = head_tiles.quotient(index);
    const int32_t first_head = head_tiles.remainder(index) * tile_heads;
    return {token(splits.quotient(part)),
            splits.remainder(part),
            {first_head, lesser(first_head + tile_heads, heads)},
            part};
  }

  ATTENTILE_HOST_DEVICE bool is_split() const { return splits.value() > 1; }
  ATTENTILE_HOST_DEVICE int64_t part_row(int32_t part, int32_t head) const {
    return int64_t{part} * heads + head;
  }
};

struct SparseParams {
  SparseTiling tiling;
  attentile_input q;
  KeyList keys;
  SparseResults results;
  KeySums* part_sums;  // by part_row, if the lists are split
  float* part_values;  // likewise, kLatentChannels to a row
  SoftmaxScale scale;
  bool has_rope;
};

struct SparseShape {
  attentile_dtype dtype;
  attentile_key_format format;
  int heads;  // over 64, they are shared by a pair of blocks

  constexpr int block_heads() const { return lesser(heads, 64); }
  constexpr int blocks() const { return heads / block_heads(); }
};

struct SparseKernel {
  const char* name;
  SparseShape shape;
  Status (*launch)(ptx::Launch launch, const SparseParams& params);
};

std::span<const SparseKernel* const> sparse_kernels();

// Takes a block for each row of the output.
Status launch_sparse_merge(ptx::Launch launch, attentile_dtype dtype, const SparseParams& params);

SparsePlan::Planner plan_sparse_attention;

}  // namespace attentile::hopper
