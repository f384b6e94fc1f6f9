// How a problem is cut into works, and their order. A work is one tile of rows with all its keys.
//
// A unit is one sequence's set of packed heads. Units are grouped into sections whose keys stay in
// L2 together, and within a section the longest tiles come first. Small sections read the least
// from memory, but the last one may be larger, so that it has enough short tiles to level the tail.
#pragma once

#include <cstdint>

#include "core/band.h"
#include "core/numeric.h"
#include "core/rows.h"
#include "core/sequence.h"

namespace attentile {

// Consecutive blocks of keys. They never pass the sequence's end, where memory may be dead. They
// may start below key 0 instead, where a tensor map reads zeros.
struct KeyBlocks {
  int32_t first_key;
  int32_t count;
};

// Rows that see nothing still get one block, wholly below key 0, and so need no path of their own.
ATTENTILE_HOST_DEVICE KeyBlocks cover_keys(Range visible, int32_t keys, int32_t block_keys) {
  if (visible.empty()) return {-block_keys, 1};
  const int32_t count = ceil_div(visible.size(), block_keys);
  return {lesser(visible.begin, keys - count * block_keys), count};
}

struct Work {
  Sequence sequence;
  Range tokens;  // may begin below 0
  int32_t head;  // the first of the tile's query heads
  int32_t k_head;
  Range common_keys;  // seen by every row
  KeyBlocks blocks;   // none: the schedule has ended
  bool backwards;     // the blocks are best taken from the last

  ATTENTILE_HOST_DEVICE bool exists() const { return blocks.count > 0; }
};

struct TilePlace {
  int32_t unit;
  int32_t tile;
};

class SectionOrder {
 public:
  SectionOrder() = default;
  ATTENTILE_HOST_DEVICE SectionOrder(int32_t units, int32_t tiles, int32_t section_units,
                                     int32_t last_section_units)
      : tiles_(tiles),
        section_units_(section_units),
        last_units_(lesser(last_section_units, units)),
        earlier_units_(units - last_units_) {}

  ATTENTILE_HOST_DEVICE TilePlace place(uint32_t index) const {
    uint32_t first_unit = earlier_units_;
    uint32_t width = last_units_;
    if (index < earlier_units_ * tiles_) {
      first_unit = index / (section_units_ * tiles_) * section_units_;
      width = lesser(section_units_, earlier_units_ - first_unit);
    }
    const uint32_t within = index - first_unit * tiles_;
    return {static_cast<int32_t>(first_unit + within % width),
            static_cast<int32_t>(within / width)};
  }

 private:
  uint32_t tiles_ = 1;
  uint32_t section_units_ = 1;
  uint32_t last_units_ = 1;
  uint32_t earlier_units_ = 0;
};

struct Tiling {
  RowTiling rows;
  Divisor units_per_sequence;
  Divisor units_per_k_head;
  int32_t section_keys;  // how many keys of one head fill a section's share of L2
  int32_t last_section_keys;
  bool rows_are_keys;  // whose longest tiles are a sequence's first, and share their last blocks

  // A causal unit's longest tile is paired with its shortest, and so on inwards. All pairs then
  // take as long, and a unit's run in step: the long tiles walk back from the shared end, and each
  // short one starts, going forwards, just where the others are. So they share what is in L2.
  bool paired;
  Band band;

  ATTENTILE_HOST_DEVICE int32_t works_of(int32_t queries) const {
    return rows.tile_count(queries) * units_per_sequence.value();
  }

  // For `sequences` of the same lengths.
  ATTENTILE_HOST_DEVICE SectionOrder order(int32_t sequences, int32_t queries, int32_t keys) const {
    const int32_t units = sequences * units_per_sequence.value();
    if (paired) return {units, ceil_div(rows.tile_count(queries), 2), 1, 1};
    const auto units_holding = [&](int32_t all_keys) {
      const int32_t k_heads = lesser(all_keys / greater(keys, 1), units_per_k_head.quotient(units));
      return greater(k_heads, 1) * units_per_k_head.value();
    };
    return {units, rows.tile_count(queries), units_holding(section_keys),
            units_holding(last_section_keys)};
  }

  // `place.unit` counts within the sequence.
  ATTENTILE_HOST_DEVICE Work work(const Sequence& sequence, TilePlace place,
                                  int32_t block_keys) const {
    const bool is_second = paired && 2 * place.tile >= rows.tile_count(sequence.queries);
    if (rows_are_keys) place.tile = rows.tile_count(sequence.queries) - 1 - place.tile;
    const Range tokens = rows.tile_tokens(sequence.queries, place.tile);
    const Range used{greater(tokens.begin, 0), tokens.end};
    return {.sequence = sequence,
            .tokens = tokens,
            .head = place.unit * rows.heads.value(),
            .k_head = units_per_k_head.quotient(place.unit),
            .common_keys = band.keys_of_all(sequence, used),
            .blocks = cover_keys(band.keys_of_any(sequence, used), sequence.keys, block_keys),
            .backwards = rows_are_keys && !is_second};
  }
};

// Where lengths are known only on the device, a kernel lists the sequences that have queries,
// roughly longest first, each with the end of its run of work indices.
struct ListedSequence {
  Sequence sequence;
  int32_t end_work;
};

struct alignas(16) ScheduleHeader {
  uint32_t claimed_works;
  int32_t listed_sequences;
  int32_t listed_works;
};

struct Schedule {
  Tiling tiling;
  ScheduleHeader* header;  // null: block b takes works b, b + blocks, and so on
  ListedSequence* listed;  // null: all sequences have the lengths below
  int32_t queries;
  int32_t keys;
  int32_t works;  // or pairs of them
  SectionOrder order;
};

}  // namespace attentile
