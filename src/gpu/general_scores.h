// From a block of q·k to logits, in the order that core/score.h gives, and its dropout.
#pragma once

#include <cfloat>
#include <cstdint>

#include "core/band.h"
#include "core/dropout.h"
#include "core/rows.h"
#include "core/score.h"
#include "gpu/block.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/masking.h"
#include "tile/registers.h"
#include "tile/softmax.h"

namespace attentile::gpu {

// Where a thread's scores lie. With kByKeys the rows are keys, and `sequence` is transposed.
// A block may begin below column 0, or, with kOverhangs, pass the sequence's end.
template <bool kByKeys, bool kOverhangs = false>
struct ScorePlace {
  const Sequence& sequence;
  RowIndex rows[tile::kThreadRows];  // inside the sequence; the heads are query heads
  Block block;

  ATTENTILE_DEVICE Sequence upright() const { return kByKeys ? transposed(sequence) : sequence; }
  ATTENTILE_DEVICE int first_column() const { return block.first + tile::first_column(); }

  // Whether the column that lies `offset` after `first` exists.
  ATTENTILE_DEVICE bool has_column(int first, int offset) const {
    return kOverhangs ? sequence.keys - first > offset : first >= -offset;
  }
};

template <int kColumns>
ATTENTILE_DEVICE void set_band(tile::ElementMask<kColumns>& mask, const Band& band,
                               const Sequence& sequence, const RowIndex (&rows)[tile::kThreadRows],
                               int first_column) {
  ATTENTILE_UNROLL
  for (int row = 0; row < tile::kThreadRows; ++row) {
    const Range seen = band.keys_of(sequence, rows[row].token);
    mask.keep_range(row, {seen.begin - first_column, seen.end - first_column});
  }
}

template <int kColumns, bool kByKeys>
ATTENTILE_DEVICE void draw_dropout(tile::ElementMask<kColumns>& kept, const Dropout& dropout,
                                   const ScorePlace<kByKeys>& place) {
  const uint32_t threshold = dropout.threshold;
  ATTENTILE_UNROLL
  for (int row = 0; row < tile::kThreadRows; ++row) {
    const DropoutPattern pattern = dropout.pattern(place.sequence.batch, place.rows[row].head);
    const uint32_t token = place.rows[row].token;
    const uint32_t row_word = kByKeys ? pattern.of_key(token) : pattern.of_query(token);
    const uint32_t first = place.first_column();
    kept.keep_if(row, [&](int slot) {
      const uint32_t column = first + tile::slot_offset(slot);
      const uint32_t column_word = kByKeys ? pattern.of_query(column) : pattern.of_key(column);
      return DropoutPattern::draw(row_word, column_word) >= threshold;
    });
  }
}

template <int kColumns>
ATTENTILE_DEVICE void scale_scores(tile::Accumulator<kColumns>& scores, const Score& score) {
  if (score.softcap > 0) {
    scores.for_each([&](float& value, int, int) { value = score.capped<tile::FastMath>(value); });
  } else {
    scores.for_each(
        [&](float& value, int, int) { value = tile::rounded_product(value, score.scale); });
  }
}

// Takes gradients from after the softcap to before it.
template <int kColumns>
ATTENTILE_DEVICE void differentiate_softcap(tile::Accumulator<kColumns>& gradients,
                                            tile::Accumulator<kColumns>& capped,
                                            const Score& score) {
  const float inverse_cap = ptx::reciprocal(greater(score.softcap, FLT_MIN));
  gradients.for_each([&](float& value, int row, int slot) {
    const float tanh = capped.at(row, slot) * inverse_cap;
    value *= ptx::fma(-tanh, tanh, 1.0F);
  });
}

// Calls apply(slot, entry) along the thread's columns. Entries outside the sequence are not read.
template <int kColumns, class Entry, class Place, class Apply>
ATTENTILE_DEVICE void for_each_entry(const Entry* entries, int64_t stride, const Place& place,
                                     Apply apply) {
  const int first_column = place.first_column();
  const Entry* const first = entries + first_column * stride;
  ATTENTILE_UNROLL
  for (int slot = 0; slot < tile::Accumulator<kColumns>::kSlots; ++slot) {
    const int offset = tile::slot_offset(slot);
    apply(slot, place.has_column(first_column, offset) ? first[offset * stride] : Entry{});
  }
}

template <int kColumns, class Place>
ATTENTILE_DEVICE void add_alibi(tile::Accumulator<kColumns>& logits, const Score& score,
                                const Band& band, const Place& place) {
  float slope[tile::kThreadRows];
  float distance[tile::kThreadRows];
  ATTENTILE_UNROLL
  for (int row = 0; row < tile::kThreadRows; ++row) {
    slope[row] = score.alibi_slope(place.sequence, place.rows[row].head);
    const int64_t position = band.position(place.sequence, place.rows[row].token);
    distance[row] = static_cast<float>(position - place.first_column());
  }
  logits.for_each([&](float& logit, int row, int slot) {
    const auto offset = static_cast<float>(tile::slot_offset(slot));
    logit = Score::with_alibi<tile::FastMath>(logit, slope[row], distance[row] - offset);
  });
}

// ALiBi, the key bias and the masks. Rows of dead keys are left as they are.
template <class Element, int kColumns, bool kByKeys, bool kOverhangs>
ATTENTILE_DEVICE void add_score_terms(tile::Accumulator<kColumns>& logits, const Score& score,
                                      const Band& band,
                                      const ScorePlace<kByKeys, kOverhangs>& place) {
  const auto add = [](float& logit, auto term) { logit += ptx::to_float(term); };
  const auto keep = [](float& logit, uint8_t visible) {
    logit = visible != 0 ? logit : -kInfinity;
  };
  const auto by_key = [&](const auto* entries, auto apply) {
    if constexpr (kByKeys) {
      const auto upper = entries[place.rows[0].token];
      const auto lower = entries[place.rows[1].token];
      logits.for_each([&](float& logit, int row, int) { apply(logit, row == 0 ? upper : lower); });
    } else {
      for_each_entry<kColumns>(entries, 1, place, [&](int slot, auto entry) {
        apply(logits.at(0, slot), entry);
        apply(logits.at(1, slot), entry);
      });
    }
  };
  const auto by_mask = [&](int row, auto zero, auto apply) {
    const RowIndex at = place.rows[row];
    const auto* entries =
        score.mask_of<decltype(zero)>(place.sequence, kByKeys ? 0 : at.token, at.head);
    for_each_entry<kColumns>(entries + (kByKeys ? at.token : 0),
                             kByKeys ? score.mask.strides.token : 1, place,
                             [&](int slot, auto entry) { apply(logits.at(row, slot), entry); });
  };

  if (score.alibi_slopes.data != nullptr) add_alibi(logits, score, band, place);
  if (score.key_bias.data != nullptr) by_key(score.key_bias_of(place.upright()), add);

  if (place.block.warp_has(Block::kMasked)) {
    // A branch for each row also bounds the loads in flight, and so the registers.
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

  if (!kByKeys && place.block.warp_has(Block::kHasDeadKeys)) {
    by_key(score.key_mask_of(place.upright()), keep);
  }
}

}  // namespace attentile::gpu
