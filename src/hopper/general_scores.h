// The general variant's step from a block of q·k to logits, in the order that core/score.h gives.
#pragma once

#include <cstdint>

#include "core/schedule.h"
#include "core/score.h"
#include "hopper/forward_shared.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/registers.h"
#include "tile/softmax.h"

namespace attentile::hopper {

// Calls apply(slot, entry) along the thread's keys. Entries before key 0 are not read.
template <int kKeys, class Entry, class Apply>
ATTENTILE_DEVICE void for_each_entry(const Entry* entries, int first_key, Apply apply) {
  const int key = first_key + tile::first_column();
  ATTENTILE_UNROLL
  for (int slot = 0; slot < tile::Accumulator<kKeys>::kSlots; ++slot) {
    const int offset = tile::slot_offset(slot);
    apply(slot, key >= -offset ? entries[int64_t{key} + offset] : Entry{});
  }
}

// `rows` are the thread's, and lie inside the sequence.
template <class Element, int kKeys>
ATTENTILE_DEVICE void apply_score_options(tile::Accumulator<kKeys>& scores, const Score& score,
                                          const Band& band, const Sequence& sequence,
                                          const RowIndex (&rows)[tile::kThreadRows],
                                          KeyBlock block) {
  using tile::FastMath;
  const auto add = [](float& logit, auto term) { logit += ptx::to_float(term); };
  const auto keep = [](float& logit, uint8_t visible) {
    logit = visible != 0 ? logit : -kInfinity;
  };
  const auto by_key = [&](const auto* entries, auto apply) {
    for_each_entry<kKeys>(entries, block.first_key, [&](int slot, auto entry) {
      apply(scores.at(0, slot), entry);
      apply(scores.at(1, slot), entry);
    });
  };
  // A branch for each row also bounds the loads in flight, and so the registers.
  const auto by_mask = [&](int row, auto zero, auto apply) {
    const auto* entries = score.mask_of<decltype(zero)>(sequence, rows[row].token, rows[row].head);
    for_each_entry<kKeys>(entries, block.first_key,
                          [&](int slot, auto entry) { apply(scores.at(row, slot), entry); });
  };

  if (score.softcap > 0) {
    scores.for_each([&](float& value, int, int) { value = score.capped<FastMath>(value); });
  } else {
    scores.for_each([&](float& value, int, int) { value *= score.scale; });
  }

  if (score.alibi_slopes.data != nullptr) {
    float slope[tile::kThreadRows];
    float distance[tile::kThreadRows];
    ATTENTILE_UNROLL
    for (int row = 0; row < tile::kThreadRows; ++row) {
      slope[row] = score.alibi_slope(sequence, rows[row].head);
      const int64_t position = band.position(sequence, rows[row].token);
      distance[row] = static_cast<float>(position - block.first_key - tile::first_column());
    }
    scores.for_each([&](float& logit, int row, int slot) {
      const auto offset = static_cast<float>(tile::slot_offset(slot));
      logit = Score::with_alibi<FastMath>(logit, slope[row], distance[row] - offset);
    });
  }

  if (score.key_bias.data != nullptr) by_key(score.key_bias_of(sequence), add);

  if (ptx::any_lane(block.has(KeyBlock::kMasked))) {
    ATTENTILE_UNROLL
    for (int row = 0; row < tile::kThreadRows; ++row) {
      ptx::sync_warp();
      if (score.mask_dtype == ATTENTILE_DTYPE_BOOL) {
        by_mask(row, uint8_t{}, keep);
      } else if (score.mask_dtype == ATTENTILE_DTYPE_FP32) {
        by_mask(row, float{}, add);
      } else {
        by_mask(row, Element{}, add);
      }
    }
  }

  if (ptx::any_lane(block.has(KeyBlock::kHasDeadKeys))) by_key(score.key_mask_of(sequence), keep);
}

}  // namespace attentile::hopper
