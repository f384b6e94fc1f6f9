// How a block of the indexer's loss takes its token's heads and keys.
#pragma once

#include <cstdint>

#include "core/indexer_loss.h"
#include "ptx/async_copy.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/gather.h"
#include "tile/registers.h"
#include "tile/shared.h"
#include "tile/warp_product.h"

namespace attentile::gpu::portable {

// Every block has at least these warps, and they load its keys.
inline constexpr int kLossWarps = 4;
inline constexpr int kLossThreads = kLossWarps * tile::kWarpThreads;

ATTENTILE_DEVICE int32_t block_token(const LossCall& call) {
  return call.tokens.begin + ptx::block_index();
}

// The thread's rows among its warp's 16.
ATTENTILE_DEVICE int warp_row(int row) { return ptx::lane_index() / 4 + 8 * row; }

// Joins the values of the lanes that are a multiple of `step` apart.
template <class Value, class Join>
ATTENTILE_DEVICE Value across_lanes(Value value, int step, Join join) {
  ATTENTILE_UNROLL
  for (int mask = step; mask < tile::kWarpThreads; mask *= 2) {
    value = join(value, ptx::shuffle_xor(value, mask));
  }
  return value;
}

// Leaves out the padding after the last entry that counts. A whole warp calls it.
ATTENTILE_DEVICE TokenKeys trimmed(TokenKeys keys) {
  int32_t last = keys.entries - 1 - ptx::lane_index();
  while (last >= 0 && !keys.counts(last)) last -= tile::kWarpThreads;
  keys.entries = across_lanes(greater(last + 1, 0), 1, greater<int32_t>);
  return keys;
}

// The token's 16 heads from heads.begin. Zeros stand for those from heads.end, and for the channels
// from `width`.
template <class Element, int kWidth>
ATTENTILE_DEVICE void load_heads(tile::Operand<Element, kWidth>& operand,
                                 const attentile_input& queries, int32_t token, Range heads,
                                 int32_t width) {
  ATTENTILE_UNROLL
  for (int row = 0; row < tile::kThreadRows; ++row) {
    const int32_t head = heads.begin + warp_row(row);
    const int32_t channels = head < heads.end ? width : 0;
    const auto* pairs = reinterpret_cast<const uint32_t*>(
        row_at<Element>(queries, token, lesser(head, heads.end - 1)) + tile::first_column());
    ATTENTILE_UNROLL
    for (int eighth = 0; eighth < kWidth / 8; ++eighth) {
      operand.words[eighth / 2][eighth % 2 * 2 + row] =
          eighth / 8 * 64 < channels ? pairs[4 * eighth] : 0;
    }
  }
}

// Two stages of keys in shared memory: one is loaded while the other is used.
template <class Element, int kKeys, int kWidth>
struct KeyStages {
  using Tile = tile::SharedTile<Element, kKeys, kWidth>;

  Tile tiles[2];
  int32_t numbers[2][kKeys];

  // The whole block calls visit(tile, numbers, first_entry) on each kKeys entries. One that does
  // not count has a row of zeros, and the number -1.
  template <class Visit>
  ATTENTILE_DEVICE void walk(const TokenKeys& keys, const attentile_input& source, int32_t width,
                             Visit visit) {
    constexpr int kShare = kKeys / kLossWarps;
    const int first_row = tile::warp_index() * kShare;
    const int row = first_row + ptx::lane_index() % kShare;
    const auto load = [&](int stage, int32_t first, int32_t key) {
      if (first_row >= kKeys || first >= keys.entries) return;
      const bool counts = keys.holds(key);
      if (ptx::lane_index() < kShare) numbers[stage][row] = counts ? key : -1;
      tile::gather_rows<kShare>(tiles[stage], first_row,
                                counts ? row_at<Element>(source, key) : nullptr, 2 * width);
    };
    load(0, 0, keys.named(row));
    int32_t coming = keys.named(kKeys + row);  // read a step early, to hide its latency
    ATTENTILE_NO_UNROLL
    for (int32_t first = 0, stage = 0; first < keys.entries; first += kKeys, stage ^= 1) {
      ptx::wait_for_copies();
      ptx::sync_block();
      load(stage ^ 1, first + kKeys, coming);
      coming = keys.named(first + 2 * kKeys + row);
      visit(tiles[stage], numbers[stage], first);
    }
    ptx::sync_block();
  }
};

}  // namespace attentile::gpu::portable
