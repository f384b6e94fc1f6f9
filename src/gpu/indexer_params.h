// What the indexer's plan hands to its two kernels.
#pragma once

#include <cstdint>

#include "core/indexer.h"
#include "core/numeric.h"
#include "core/status.h"
#include "core/topk.h"
#include "gpu/kernels.h"
#include "ptx/host_types.h"

namespace attentile::gpu {

inline constexpr int kIndexStageKeys = 128;
inline constexpr int kIndexConsumers = 2;

// A product's columns hold two sets of this many heads: a token's two halves, or two tokens.
inline constexpr int kSetHeads = 32;

// How a block divides the tokens that it scores together, its group.
struct IndexTiling {
  int32_t columns;  // of a product: 64, 128 or 256
  int32_t consumer_tokens;
  bool shares_keys;  // each consumer has its own tokens, and not its own half of the keys

  ATTENTILE_HOST_DEVICE int32_t group_tokens() const {
    return shares_keys ? kIndexConsumers * consumer_tokens : consumer_tokens;
  }
};

struct ByteSpan {
  const void* data;
  int64_t bytes;
};

struct IndexerParams {
  static constexpr int kSmallInputs = 6;

  ptx::TensorMap key_map;  // axes (channel, key, page); not encoded if there are no keys
  LogitsCall call;
  IndexTiling tiling;
  Divisor sequence_groups;
  Range groups;      // those with any of the call's rows
  int32_t box_keys;  // what one TMA load brings: it divides a stage and a page
  bool has_keys;
  ptx::Eviction eviction;
  ByteSpan small_inputs[kSmallInputs];  // which are read in a chain before any key is
};

// A block of the top-k kernel holds this many scores in its registers.
inline constexpr int kTopkTileScores = 16384;
inline constexpr int kTopkBlocksOnMultiprocessor = 2;
inline constexpr int kMostRowBlocks = 8;

struct TopkParams {
  TopkCall call;
  int32_t row_blocks;     // a cluster: a power of two
  bool ranges_are_ready;  // the kernel before has waited for them already
};

Status launch_topk(ptx::Launch launch, const TopkParams& params);

}  // namespace attentile::gpu
