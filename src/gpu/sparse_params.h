// What the host tells the sparse kernels.
#pragma once

#include <cstdint>

#include "core/key_segments.h"
#include "core/score.h"
#include "core/sparse.h"
#include "core/status.h"
#include "gpu/device.h"
#include "ptx/host_types.h"

namespace attentile::gpu {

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

// A row of a work's tile.
struct TileRow {
  TokenPlace token;
  int32_t head;
  int32_t part;
  bool exists;
};

struct SparseParams {
  static constexpr bool kSegments = false;

  ptx::TensorMap q_map;  // only if the kernel's shape streams_queries()
  SparseTiling tiling;
  attentile_input q;
  KeyList keys;
  SparseResults results;
  KeySums* part_sums;  // by part_row, if the lists are split
  float* part_values;  // likewise, kLatentChannels to a row
  SoftmaxScale scale;
  bool has_rope;

  ATTENTILE_HOST_DEVICE SparseWork work(int32_t index) const { return tiling.work(index); }

  ATTENTILE_HOST_DEVICE static TileRow row(const SparseWork& work, int row) {
    const int32_t head = work.heads.begin + row;
    return {work.token, head, work.part, head < work.heads.end};
  }
};

inline constexpr int kMostTileTokens = 8;

// For two segments of 512-wide keys. Where both are ranges, neighbouring tokens can share a tile.
// The tiling then counts such tiles in place of tokens.
struct SegmentParams : SparseParams {
  static constexpr bool kSegments = true;

  KeySegments segments;
  OutputRotation rotation;
  uint32_t* error_flag;
  int32_t tokens;  // of a batch item
  int32_t tile_tokens;
  int32_t token_shift;  // from a row to its token
  attentile_key_format key_format;

  // NOLINTNEXTLINE(*-shadowing-base-method): the kernels take the type as a template argument
  ATTENTILE_HOST_DEVICE SparseWork work(int32_t index) const {
    SparseWork work = tiling.work(index);
    work.token.token *= tile_tokens;
    work.part = (work.token.batch * tokens + work.token.token) * tiling.splits.value() + work.split;
    return work;
  }

  ATTENTILE_HOST_DEVICE int tile_token(int row) const { return row >> token_shift; }

  ATTENTILE_HOST_DEVICE TileRow row(const SparseWork& work, int row) const {
    const int own = tile_token(row);
    const TokenPlace token{work.token.batch, work.token.token + own};
    const int32_t head = work.heads.begin + row - (own << token_shift);
    return {token, head, work.part + own * tiling.splits.value(),
            head < work.heads.end && token.token < tokens};
  }
};

template <class Params>
ATTENTILE_HOST_DEVICE bool has_rope(const Params& params) {
  return !Params::kSegments && params.has_rope;
}

struct SparseShape {
  attentile_dtype dtype;
  attentile_key_format format;
  int heads;  // over 64, they are shared by a pair of blocks
  bool has_segments = false;
  bool takes_any_keys = false;  // whatever `format` and `has_segments` say

  constexpr int block_heads() const { return lesser(heads, 64); }
  constexpr int blocks() const { return heads / block_heads(); }
  // For prefill, whose keys L2 would hold but for the queries.
  constexpr bool streams_queries() const {
    return heads == 64 && format == ATTENTILE_KEYS_PLAIN && !has_segments;
  }
};

struct SparseKernel {
  const char* name;
  SparseShape shape;
  Status (*launch)(ptx::Launch launch, const SegmentParams& params);
  Footprint footprint;
};

// Takes a block for each row of the output.
Status launch_sparse_merge(ptx::Launch launch, attentile_dtype dtype, const SparseParams& params);

}  // namespace attentile::gpu
