// A work of an 8-bit kernel, in terms of its images, and what hides keys from its rows.
#pragma once

#include <cstdint>

#include "core/fp8.h"
#include "core/schedule.h"
#include "gpu/custom_blocks.h"
#include "gpu/fp8_params.h"
#include "gpu/general_scores.h"
#include "ptx/thread.h"
#include "tile/bytes.h"
#include "tile/fp8_softmax.h"

namespace attentile::gpu {

template <int kKeys, int kWidth>
struct KeyImage {
  tile::ByteTile<kKeys, kWidth> tile;
  KeyGroup groups[kKeyGroups];
  float terms[kKeys];
};

struct ImageWork {
  Sequence sequence;
  Range tokens;  // empty: the schedule has ended
  int32_t head;
  int32_t k_head;
  Range common_keys;  // seen by every row
  Range blocks;       // their indices, or under a custom mask the first and how many; may be empty
  int32_t first_block;  // in the order that they are taken in
  int32_t first_live_block;
  int64_t query_slot;
  int64_t key_slot;  // of the sequence's block 0

  // A whole warp calls this.
  ATTENTILE_DEVICE bool has_keys() const { return ptx::any_lane(!blocks.empty()); }
};

template <class Config>
ATTENTILE_DEVICE void describe_images(const Fp8Params& params, const Work& work, bool is_custom,
                                      ImageWork& posted) {
  constexpr int kKeys = Config::kKeys;
  posted.tokens = {};
  if (!work.exists()) return;
  const Tiling& tiling = params.schedule.tiling;
  const Sequence& sequence = posted.sequence = work.sequence;
  posted.head = work.head;
  posted.k_head = work.k_head;
  posted.key_slot = params.images.key_slots.first(work.k_head, sequence.batch, sequence.k_slab);

  const ImageTile tile(work, tiling, params.images.query_slots);
  posted.tokens = tile.tokens;
  posted.query_slot = tile.slot;
  posted.common_keys = tiling.band.keys_of_all(sequence, tile.tokens);
  if (is_custom) {
    const int32_t first = posted.first_block = work.blocks.first_key / kKeys;
    posted.blocks = first < 0 ? Range{} : Range{first, first + work.blocks.count};
    return;
  }

  Range live{0, sequence.keys};
  if (params.images.live_keys != nullptr && !live.empty()) {
    live = params.images.live_keys_of(sequence.batch, work.k_head);
  }
  posted.first_live_block = live.begin / kKeys;
  const Range seen = tiling.band.keys_of_any(sequence, tile.tokens).intersect(live);
  const Range blocks = posted.blocks =
      seen.empty() ? Range{} : Range{seen.begin / kKeys, ceil_div(seen.end, kKeys)};
  posted.first_block = blocks.begin;
  if (Config::kRows == kSpanTokens && params.diagonal_first) {
    const int32_t diagonal =
        diagonal_block(tile.tokens.begin, sequence.queries, ceil_div(sequence.keys, kKeys));
    if (blocks.contains(diagonal)) posted.first_block = diagonal;
  }
}

template <int kKeys>
ATTENTILE_DEVICE void add_key_terms(tile::ScaledScores<kKeys>& block, const float* terms) {
  block.scores.for_each([&](float& score, int row, int slot) {
    score = ptx::fma(score, block.factor[row], tile::column_value(terms, slot));
  });
  block.factor[0] = block.factor[1] = 1;
}

// `first_row` is the thread's, within the tile.
template <bool kCustom, int kKeys>
ATTENTILE_DEVICE void hide_unseen(tile::Accumulator<kKeys>& scores, const Fp8Params& params,
                                  const ImageWork& work, Block block, int first_row) {
  if (!block.warp_has(Block::kPartial)) return;
  const Tiling& tiling = params.schedule.tiling;
  // An unused row stands in for the work's last token. Heads that share a tile share their mask.
  const auto row = [&](int index) -> RowIndex {
    const int32_t token = tiling.rows.row(first_row + 8 * index).token;
    return {lesser(work.tokens.begin + token, work.tokens.end - 1), work.head};
  };
  tile::ElementMask<kKeys> mask;
  set_band(mask, tiling.band, work.sequence, {row(0), row(1)}, block.first);
  if constexpr (kCustom) {
    if (block.warp_has(Block::kCustom))
      keep_custom_keys(mask, params.custom_mask, work.sequence.batch, {row(0), row(1)},
                       block.first);
  }
  mask.apply(scores, -kInfinity);
}

}  // namespace attentile::gpu
