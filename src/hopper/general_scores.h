// The general variant's step from a block of q·k to logits, in the order that core/score.h gives.
#pragma once

#include <cstdint>

#include "core/schedule.h"
#include "core/score.h"
#include "hopper/forward_params.h"
#include "hopper/forward_shared.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/registers.h"
#include "tile/softmax.h"

namespace attentile::hopper {

// Calls apply(score, entry) along one of the thread's rows. Entries before key 0 are not read.
template <int kKeys, class Entry, class Apply>
ATTENTILE_DEVICE void with_entries(tile::Accumulator<kKeys>& scores, int row, const Entry* entries,
                                   int first_key, Apply apply) {
  const int key = first_key + tile::first_column();
  ATTENTILE_UNROLL
  for (int slot = 0; slot < scores.kSlots; ++slot) {
    const int offset = tile::slot_offset(slot);
    apply(scores.at(row, slot), key >= -offset ? entries[int64_t{key} + offset] : Entry{});
  }
}

// `rows` are the thread's, and lie inside the sequence.
template <class Element, int kKeys>
ATTENTILE_DEVICE void apply_score_options(tile::Accumulator<kKeys>& scores,
                                          const ForwardParams& params, const Sequence& sequence,
                                          const RowIndex (&rows)[tile::kThreadRows],
                                          KeyBlock block) {
  using tile::FastMath;
  const Score& score = params.score;
  const auto add = [](float& logit, auto term) { logit += ptx::to_float(term); };
  const auto keep = [](float& logit, uint8_t visible) { logit = visible != 0 ? logit : -kInfinity; };
  const auto for_rows = [&](auto entries_of, auto apply) {
    ATTENTILE_UNROLL
    for (int row = 0; row < tile::kThreadRows; ++row) {
      with_entries(scores, row, entries_of(rows[row]), block.first_key, apply);
    }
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
      const int64_t position = params.schedule.tiling.band.position(sequence, rows[row].token);
      distance[row] = static_cast<float>(position - block.first_key - tile::first_column());
    }
    scores.for_each([&](float& logit, int row, int slot) {
      const auto offset = static_cast<float>(tile::slot_offset(slot));
      logit = Score::with_alibi<FastMath>(logit, slope[row], distance[row] - offset);
    });
  }

  if (score.key_bias.data != nullptr) {
    for_rows([&](RowIndex) { return score.key_bias_of(sequence); }, add);
  }

  if (ptx::any_lane(block.has(KeyBlock::kMasked))) {
    if (score.mask_dtype == ATTENTILE_DTYPE_BOOL) {
      for_rows([&](RowIndex at) { return score.mask_of<uint8_t>(sequence, at.token, at.head); },
               keep);
    } else if (score.mask_dtype == ATTENTILE_DTYPE_FP32) {
      for_rows([&](RowIndex at) { return score.mask_of<float>(sequence, at.token, at.head); }, add);
    } else {
      for_rows([&](RowIndex at) { return score.mask_of<Element>(sequence, at.token, at.head); },
               add);
    }
  }

  if (ptx::any_lane(block.has(KeyBlock::kHasDeadKeys))) {
    for_rows([&](RowIndex) { return score.key_mask_of(sequence); }, keep);
  }
}

}  // namespace attentile::hopper
