// From a row or a tile of a batched or packed tensor back to its sequence, without a table.
#pragma once

#include <cstdint>

#include "core/numeric.h"
#include "core/sequence.h"

namespace attentile {

// The last of `batch` sequences whose first(sequence) is at most `index`, or else 0.
template <class First>
ATTENTILE_HOST_DEVICE int32_t find_sequence(int32_t batch, int32_t index, First first) {
  int32_t low = 0;
  for (int32_t high = batch; high - low > 1;) {
    const int32_t middle = low + (high - low) / 2;
    if (first(middle) <= index) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

// A row of a tensor, and the only sequence that may use it.
struct SideRow {
  int32_t batch;
  int32_t slab;   // with `token`, where the row is
  int32_t token;  // from the slab

  // The row's place in the sequence, or -1 if that does not use it.
  ATTENTILE_HOST_DEVICE int32_t index_in(const Extent& extent) const {
    const int32_t index = slab + token - extent.slab;
    return Range{0, extent.length}.contains(index) ? index : -1;
  }
};

// All rows of one side, in use or not. The batch is not empty.
class SideRows {
 public:
  SideRows() = default;
  SideRows(const Lengths& side, int32_t batch)
      : starts_(side.starts), batch_(batch), tokens_(greater(side.tokens, 1)) {}

  static int64_t count(bool packed, int64_t batch, int64_t tokens) {
    return packed ? tokens : batch * tokens;
  }

  ATTENTILE_HOST_DEVICE SideRow row(int32_t index) const {
    if (starts_ == nullptr) {
      return {tokens_.quotient(index), tokens_.quotient(index), tokens_.remainder(index)};
    }
    return {find_sequence(batch_, index, [this](int32_t at) { return starts_[at]; }), 0, index};
  }

 private:
  const int32_t* starts_ = nullptr;
  int32_t batch_ = 0;
  Divisor tokens_;
};

// A slot for each tile of each sequence, counted from its first token. Some slots stay unused.
class TileSlots {
 public:
  struct Tile {
    int32_t batch;
    int32_t first_token;  // past the sequence's end in an unused slot
  };

  TileSlots() = default;
  TileSlots(const Lengths& side, int32_t batch, int32_t tile_tokens)
      : starts_(side.starts),
        batch_(batch),
        tokens_(side.tokens),
        tile_(tile_tokens),
        sequence_tiles_(greater(ceil_div(side.max_length, tile_tokens), 1)) {}

  static int64_t count(bool packed, int64_t batch, int64_t tokens, int64_t longest,
                       int64_t tile_tokens) {
    if (batch == 0) return 0;
    return packed ? tokens / tile_tokens + batch : batch * ceil_div(longest, tile_tokens);
  }

  ATTENTILE_HOST_DEVICE int32_t tile_tokens() const { return tile_.value(); }

  ATTENTILE_HOST_DEVICE int32_t first_slot(int32_t batch) const {
    if (starts_ == nullptr) return batch * sequence_tiles_.value();
    return tile_.quotient(clamped(starts_[batch], 0, tokens_)) + batch;
  }

  ATTENTILE_HOST_DEVICE Tile tile(int32_t slot) const {
    const int32_t batch =
        starts_ == nullptr
            ? sequence_tiles_.quotient(slot)
            : find_sequence(batch_, slot, [this](int32_t at) { return first_slot(at); });
    const int32_t index = slot - first_slot(batch);
    const bool is_used = index >= 0 && index < sequence_tiles_.value();
    return {batch, is_used ? index * tile_.value() : kTokenLimit};
  }

 private:
  const int32_t* starts_ = nullptr;
  int32_t batch_ = 0;
  int32_t tokens_ = 0;
  Divisor tile_;
  Divisor sequence_tiles_;
};

}  // namespace attentile
