// V4's compressor: which tokens an entry pools, where they are, and where the entry goes.
#pragma once

#include <cstdint>
#include <memory>

#include "attentile/v4_compress.h"
#include "core/cache_formats.h"
#include "core/elementwise.h"
#include "core/numeric.h"
#include "core/problem.h"
#include "core/sequence.h"
#include "core/status.h"

namespace attentile {

using CompressProblem = attentile_v4_compress_problem;
using CompressTensors = attentile_v4_compress_tensors;
using CompressGradients = attentile_v4_compress_gradients;
using CompressPlan = ElementwisePlan<CompressProblem, CompressTensors>;

class CompressBackwardPlan : public BackendPlan {
 public:
  using Planner = Status(const CompressProblem& problem,
                         std::unique_ptr<CompressBackwardPlan>& plan);

  explicit CompressBackwardPlan(const CompressProblem& problem) : problem_(problem) {}

  const CompressProblem& problem() const { return problem_; }
  virtual Status run(const CompressTensors& tensors, const CompressGradients& gradients,
                     void* workspace, const Stream& stream) const = 0;

 private:
  CompressProblem problem_;
};

// Afterwards every dtype that defaults to `dtype` is set.
Status validate_problem(CompressProblem& problem);
Status validate_tensors(const CompressProblem& problem, CompressTensors& tensors);
Status validate_backward_problem(CompressProblem& problem);
Status validate_backward_tensors(const CompressProblem& problem, CompressTensors& tensors,
                                 CompressGradients& gradients);

inline constexpr int kOverlappingRatio = 4;
inline constexpr int kHeavyRatio = 128;

// An entry's members are numbered in the order of their positions.
struct Pooling {
  int32_t ratio;
  int32_t head_dim;

  explicit Pooling(const CompressProblem& problem)
      : ratio(narrow(problem.ratio)), head_dim(narrow(problem.head_dim)) {}

  ATTENTILE_HOST_DEVICE bool overlaps() const { return ratio == kOverlappingRatio; }
  // The members that are tokens of the group before the entry's own.
  ATTENTILE_HOST_DEVICE int borrowed() const { return overlaps() ? ratio : 0; }
  ATTENTILE_HOST_DEVICE int members() const { return ratio + borrowed(); }
  ATTENTILE_HOST_DEVICE int width() const { return overlaps() ? 2 * head_dim : head_dim; }

  ATTENTILE_HOST_DEVICE int32_t whole_groups(int32_t tokens) const {
    return overlaps() ? tokens / kOverlappingRatio : tokens / kHeavyRatio;
  }

  ATTENTILE_HOST_DEVICE int first_member(int32_t entry) const {
    return entry == 0 ? borrowed() : 0;
  }
  ATTENTILE_HOST_DEVICE int32_t position(int32_t entry, int member) const {
    return entry * ratio + member - borrowed();
  }
  // Where the member's channels start in its token's row.
  ATTENTILE_HOST_DEVICE int column(int member) const { return member < ratio ? 0 : head_dim; }
  ATTENTILE_HOST_DEVICE int bias_offset(int member) const {
    return (member & (ratio - 1)) * width() + column(member);
  }

  // How many of a token's columns, from the first, are a member of no entry.
  ATTENTILE_HOST_DEVICE int unpooled_columns(int32_t position, int32_t length) const {
    const int32_t pooled = whole_groups(length) * ratio;
    if (position >= pooled) return width();
    return position >= pooled - borrowed() ? head_dim : 0;
  }
};

// What one run adds to a sequence. It is empty for padding, and with any error.
struct NewTokens {
  int32_t batch;
  int32_t slab;
  Range positions;
  int32_t state_row;
  uint32_t errors;
};

// Neighbouring entries among those that a sequence's new tokens complete. It may have none.
struct EntryTile {
  NewTokens tokens;
  Range entries;
  bool is_first;  // of a sequence that has new tokens
};

template <class Element>
struct TokenRows {
  Element* content;
  Element* gate;
};

// Lengths, state rows and pages are untrusted, and only this class reads them.
class CompressMap {
 public:
  // `tile_entries` is the most that a tile has.
  CompressMap(const CompressProblem& problem, const CompressTensors& tensors, int32_t tile_entries)
      : tensors_(tensors),
        pooling_(problem),
        lengths_{tensors.cu_seqlens, nullptr, narrow(problem.tokens), narrow(problem.tokens),
                 ATTENTILE_BAD_CU_SEQLENS},
        page_size_(greater(narrow(problem.page_size), 1)),
        state_tokens_(greater(narrow(problem.state_tokens), 1)),
        tile_tokens_(tile_entries * pooling_.ratio),
        sequence_tiles_(greater(tile_tokens_.ceil_quotient(lengths_.tokens), 1)),
        tile_entries_(tile_entries),
        batch_(narrow(problem.batch)),
        pages_(narrow(problem.pages)),
        room_(narrow(problem.page_size * (problem.paged != 0 ? problem.pages_per_sequence : 1))),
        rotary_tokens_(narrow(problem.rotary_tokens)),
        state_rows_(narrow(problem.state_row_count)),
        packed_entries_(problem.packed_entries != 0) {}

  // A packed sequence's tiles start at its offset / tile_tokens + its index, which leaves it enough
  // of them and needs no scan. So there are at least as many tiles as sequences.
  static int32_t count_tiles(const CompressProblem& problem, int32_t tile_entries) {
    const int64_t tile_tokens = tile_entries * problem.ratio;
    if (problem.batch == 0) return 0;
    if (problem.packed != 0) return narrow(problem.tokens / tile_tokens + problem.batch);
    return narrow(problem.batch * greater<int64_t>(ceil_div(problem.tokens, tile_tokens), 1));
  }

  ATTENTILE_HOST_DEVICE const CompressTensors& tensors() const { return tensors_; }
  ATTENTILE_HOST_DEVICE const Pooling& pooling() const { return pooling_; }
  ATTENTILE_HOST_DEVICE int32_t batch() const { return batch_; }

  ATTENTILE_HOST_DEVICE NewTokens sequence(int32_t batch) const {
    const int32_t past = tensors_.past_seqlens != nullptr ? tensors_.past_seqlens[batch] : 0;
    const int32_t row = tensors_.state_rows != nullptr ? tensors_.state_rows[batch] : batch;
    const Extent extent = lengths_.extent(batch);
    uint32_t errors = extent.errors;
    if (row >= 0 && errors == 0) errors = find_errors(past, extent.length, row);
    if (row < 0 || errors != 0) return {batch, 0, {0, 0}, 0, errors};
    return {batch, extent.slab, {past, past + extent.length}, row, 0};
  }

  ATTENTILE_HOST_DEVICE Range entries(const NewTokens& tokens) const {
    return {pooling_.whole_groups(tokens.positions.begin),
            pooling_.whole_groups(tokens.positions.end)};
  }

  ATTENTILE_HOST_DEVICE EntryTile tile(int32_t index) const {
    const auto first_packed_tile = [&](int32_t batch) {
      return tile_tokens_.quotient(greater(lengths_.starts[batch], 0)) + batch;
    };
    const bool packed = lengths_.starts != nullptr;
    const int32_t batch =
        packed ? last_reaching(index, first_packed_tile) : sequence_tiles_.quotient(index);
    const int32_t own =
        index - (packed ? first_packed_tile(batch) : batch * sequence_tiles_.value());
    const NewTokens tokens = sequence(batch);
    const Range all = entries(tokens);
    if (own < 0) return {tokens, {0, 0}, false};
    const int32_t first = all.begin + own * tile_entries_;
    return {tokens, all.intersect({first, first + tile_entries_}),
            own == 0 && !tokens.positions.empty()};
  }

  // Over all tiles, these are all errors but those of pages. Bad offsets may hide their sequence
  // from the search, so each tile also checks those of the sequence with its own index.
  ATTENTILE_HOST_DEVICE uint32_t errors_seen_by(int32_t index, const EntryTile& tile) const {
    const bool checks = lengths_.starts != nullptr && index < batch_;
    return tile.tokens.errors |
           (checks && !lengths_.has_sound_offsets(index) ? ATTENTILE_BAD_CU_SEQLENS : 0);
  }

  // Counts through all tokens of a run without a state, in or out of any sequence.
  struct Unpooled {
    int32_t slab;
    int32_t token;
    int columns;
  };
  ATTENTILE_HOST_DEVICE Unpooled unpooled(int32_t index) const {
    if (lengths_.starts == nullptr) {
      const int32_t batch = index / lengths_.tokens;
      const int32_t token = index % lengths_.tokens;
      return {batch, token, pooling_.unpooled_columns(token, sequence(batch).positions.end)};
    }
    if (batch_ == 0) return {index, 0, pooling_.width()};
    const NewTokens tokens =
        sequence(last_reaching(index, [&](int32_t batch) { return lengths_.starts[batch]; }));
    const int32_t position = index >= tokens.slab ? index - tokens.slab : kTokenLimit;
    return {index, 0, pooling_.unpooled_columns(position, tokens.positions.end)};
  }

  // Its page is negative if the table's is bad.
  ATTENTILE_HOST_DEVICE SlotPlace place(const NewTokens& tokens, int32_t entry) const {
    if (packed_entries_) return {0, pooling_.whole_groups(tokens.slab) + entry};
    const auto& [table, strides] = tensors_.page_table;
    if (table == nullptr) return {tokens.batch, entry};
    const int32_t page = static_cast<const int32_t*>(
        table)[tokens.batch * strides.batch + page_size_.quotient(entry)];
    return {page < pages_ ? page : -1, page_size_.remainder(entry)};
  }

  template <class Element>
  ATTENTILE_HOST_DEVICE TokenRows<const Element> new_rows(const NewTokens& tokens,
                                                          int32_t position) const {
    const auto row = [&](const attentile_input& tensor) {
      return static_cast<const Element*>(tensor.data) +
             offset_of(tensor.strides, tokens.slab, position - tokens.positions.begin, 0);
    };
    return {row(tensors_.content), row(tensors_.gate)};
  }

  template <class Element>
  ATTENTILE_HOST_DEVICE TokenRows<Element> state_rows(const NewTokens& tokens,
                                                      int32_t position) const {
    const auto& [data, strides] = tensors_.state;
    Element* content = static_cast<Element*>(data) +
                       offset_of(strides, tokens.state_row, state_tokens_.remainder(position), 0);
    return {content, content + strides.head};
  }

  // The state holds a token as it came, so an entry's bits do not depend on where a chunk ended.
  template <class Element>
  ATTENTILE_HOST_DEVICE TokenRows<const Element> rows(const NewTokens& tokens,
                                                      int32_t position) const {
    if (position >= tokens.positions.begin) return new_rows<Element>(tokens, position);
    const auto [content, gate] = state_rows<Element>(tokens, position);
    return {content, gate};
  }

  // The new tokens that go into the state.
  ATTENTILE_HOST_DEVICE Range kept(const NewTokens& tokens) const {
    const int32_t end = tokens.positions.end;
    if (tensors_.state.data == nullptr) return {end, end};
    return {greater(tokens.positions.begin, end - state_tokens_.value()), end};
  }

 private:
  ATTENTILE_HOST_DEVICE uint32_t find_errors(int32_t past, int32_t count, int32_t row) const {
    if (tensors_.state_rows != nullptr && row >= state_rows_) return ATTENTILE_BAD_STATE_ROW;
    if (past < 0 || past >= kTokenLimit - count) return ATTENTILE_BAD_PAST_SEQLENS;
    const int32_t entries = pooling_.whole_groups(past + count);
    if (entries == pooling_.whole_groups(past)) return 0;
    if (entries > room_) return ATTENTILE_BAD_PAST_SEQLENS;
    return (entries - 1) * pooling_.ratio < rotary_tokens_ ? 0 : ATTENTILE_BAD_ROTARY_POSITION;
  }

  // The last sequence whose start is at most `index`, or else the first.
  template <class Start>
  ATTENTILE_HOST_DEVICE int32_t last_reaching(int32_t index, const Start& start) const {
    int32_t low = 0;
    int32_t high = batch_;
    while (high - low > 1) {
      const int32_t middle = (low + high) / 2;
      (start(middle) <= index ? low : high) = middle;
    }
    return low;
  }

  CompressTensors tensors_;
  Pooling pooling_;
  Lengths lengths_;
  Divisor page_size_;
  Divisor state_tokens_;
  Divisor tile_tokens_;
  Divisor sequence_tiles_;  // unless packed
  int32_t tile_entries_;
  int32_t batch_;
  int32_t pages_;
  int32_t room_;  // for one sequence's entries
  int32_t rotary_tokens_;
  int32_t state_rows_;
  bool packed_entries_;
};

inline int32_t count_tokens(const CompressProblem& problem) {
  return narrow(problem.tokens * (problem.packed != 0 ? 1 : problem.batch));
}

}  // namespace attentile
