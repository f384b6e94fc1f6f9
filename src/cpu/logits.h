// The logits of a strip: a few rows of a tile, against one block of keys after another.
//
// They are [key][kWidth]. In a wide strip a key's logits fill kVectors vectors, and in a narrow one
// a vector holds several keys. Either way lane l belongs to row l % kWidth, so per-row values are
// kept per lane and the same code serves both.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/dropout.h"
#include "cpu/convert.h"
#include "cpu/kernel.h"
#include "cpu/key_block.h"
#include "cpu/mask.h"
#include "cpu/products.h"
#include "cpu/simd.h"

namespace attentile::cpu::ATTENTILE_ISA {

template <int32_t kWidth>
class Logits {
 public:
  static constexpr int32_t kVectors = ceil_div(kWidth, kLanes);

  // Takes at most kWidth of the tile's rows. Any spare ones repeat the last.
  Logits(const Call& call, const Tile& tile, Range rows, float* scratch)
      : call_(call),
        sequence_(tile.sequence),
        row_count_(rows.size()),
        queries_{scratch + call.layout.queries + rows.begin * call.layout.key_stride,
                 call.layout.key_stride},
        logits_(scratch + call.layout.logits),
        mask_terms_(scratch + call.layout.mask) {
    for (int32_t row = 0; row < kWidth; ++row) {
      const RowIndex index = call.tiling.row(rows.begin + lesser(row, row_count_ - 1));
      rows_[row] = {tile.queries.begin + index.token, tile.first_head + index.head};
    }
    for (int32_t lane = 0; lane < kVectors * kLanes; ++lane) {
      const Range keys = call.band.keys_of(sequence_, rows_[lane % kWidth].token);
      first_key_[lane / kLanes][lane % kLanes] = keys.begin - lane / kWidth;
      end_key_[lane / kLanes][lane % kLanes] = keys.end - lane / kWidth;
    }
    const Range tokens{rows_.front().token, rows_.back().token + 1};
    keys_of_any_ = call.band.keys_of_any(sequence_, tokens);
    keys_of_all_ = call.band.keys_of_all(sequence_, tokens);
    read_queries();
  }

  const Sequence& sequence() const { return sequence_; }
  int32_t row_count() const { return row_count_; }
  RowIndex row(int32_t index) const { return rows_[index]; }
  float* data() const { return logits_; }

  // Where a row lies in a tensor that is shaped like the queries.
  int64_t offset(const Strides& strides, int32_t index) const {
    return offset_of(strides, sequence_.q_slab, rows_[index].token, rows_[index].head);
  }

  // Copies the strip's rows of such a tensor, laid out as the products take them.
  template <class Tensor>
  void read_rows(const Tensor& tensor, int32_t channels, Matrix copy) const {
    with_stored_type(call_.problem.dtype, [&]<class Element>(Element) {
      for (int32_t row = 0; row < kWidth; ++row) {
        const auto* source = static_cast<const Element*>(tensor.data) + offset(tensor.strides, row);
        if constexpr (kNarrow) {
          widen_row(source, channels, copy[row]);
        } else {
          float widened[kMaxHeadDim];
          widen_row(source, channels, widened);
          for (int32_t at = 0; at < round_up(channels, kLanes); ++at) {
            copy.data[at * kWidth + row] = widened[at];
          }
        }
      }
    });
  }

  // Returns the keys that it computed logits for: none if the strip sees nothing of the block. With
  // a softcap, `capped` receives the logits as they are before any term is added.
  Range compute(KeyBlock& block, float* capped = nullptr) {
    const Range seen = block.range().intersect(keys_of_any_);
    if (seen.empty()) return {};
    // Products take whole steps. The band hides the keys that this adds.
    const int32_t skipped = (seen.begin - block.range().begin) / kStep * kStep;
    const int32_t begin = block.range().begin + skipped;
    const Range keys{begin, begin + round_up(seen.end - begin, kStep)};

    const CustomBits custom(call_.custom_mask, sequence_.batch, rows_, {begin, seen.end});
    if (custom.hides_all()) return {};
    const MaskEffect mask =
        read_mask(call_.score, sequence_, rows_, {begin, seen.end}, mask_terms_);
    if (mask == MaskEffect::kHidesAll) return {};

    multiply_keys<kWidth>(queries_, block.keys(begin), keys.size(), key_channels(), logits_);
    scale_logits(keys, capped);
    if (call_.score.alibi_slopes.data != nullptr) add_alibi(keys);
    if (block.terms() != nullptr) add_key_terms(keys, block.terms() + skipped);
    if (mask == MaskEffect::kSome) add_mask_terms(keys, seen.end);
    custom.hide(logits_);
    if (call_.tree_mask.touches(sequence_, seen)) hide_outside_tree(begin, seen.end);
    if (!keys_of_all_.covers(keys)) hide_outside_band(keys);
    return keys;
  }

  // Replaces each vector of logits by change(logits, key, vector). `key` is that of its first lane,
  // counted from the first of `keys`.
  template <class Change>
  [[gnu::always_inline]] void transform(Range keys, const Change& change) {
    float* at = logits_;
    for (int32_t key = 0; key < keys.size(); key += kKeysPerVector) {
#pragma GCC unroll 4
      for (int32_t vector = 0; vector < kVectors; ++vector, at += kLanes) {
        store(at, change(load(at), key, vector));
      }
    }
  }

  // Sets the entries that dropout drops to 0. `weights` is laid out like the logits.
  void drop(Range keys, float* weights) const {
    const DropoutPattern pattern = call_.dropout.pattern(sequence_.batch, rows_.front().head);
    const uint32_t threshold = call_.dropout.threshold;
    const Bits first_keys = bits_of([&](int32_t lane) { return keys.begin + lane / kWidth; });
    Bits queries[kVectors];
    for (int32_t vector = 0; vector < kVectors; ++vector) {
      queries[vector] = pattern.of_query(
          bits_of([&](int32_t lane) { return rows_[(vector * kLanes + lane) % kWidth].token; }));
    }
    for (int32_t key = 0; key < keys.size(); key += kKeysPerVector) {
      const Bits key_words = pattern.of_key(first_keys + static_cast<uint32_t>(key));
      for (const Bits query_words : queries) {
        const Ints kept = DropoutPattern::draw(query_words, key_words) >= threshold;
        store(weights, kept ? load(weights) : Floats{});
        weights += kLanes;
      }
    }
  }

 private:
  static constexpr bool kNarrow = kIsNarrow<kWidth>;
  static constexpr int32_t kKeysPerVector = ceil_div(kLanes, kWidth);
  static constexpr int32_t kStep = kProductStep<kWidth>;

  int32_t key_channels() const {
    return latent_channels(call_.problem, kLanes) + narrow(call_.problem.head_dim);
  }

  template <class Element>
  void widen_row(const Element* source, int32_t channels, float* destination) const {
    widen(source, channels, destination);
  }

  // Only q can be FP8. All of a tile's rows read one key head, and so have one scale.
  void widen_row(const Fp8* source, int32_t channels, float* destination) const {
    const int32_t k_head = rows_.front().head / group_size(call_.problem);
    widen(source, channels, cache_scale(call_.tensors.q_scale, sequence_.batch, k_head),
          destination);
  }

  void read_queries() {
    const AttentionProblem& problem = call_.problem;
    const int32_t first = latent_channels(problem, kLanes);
    if (first > 0) read_rows(call_.tensors.q_latent, narrow(problem.value_dim), queries_);
    read_rows(call_.tensors.q, narrow(problem.head_dim),
              queries_.from(0, kNarrow ? first : first * kWidth));
  }

  void scale_logits(Range keys, float* capped) {
    const Score score = call_.score;
    if (score.softcap > 0) {
      transform(keys, [&](Floats dots, int32_t, int32_t) { return score.capped<Math>(dots); });
      if (capped != nullptr) std::copy_n(logits_, keys.size() * kWidth, capped);
    } else {
      transform(keys, [&](Floats dots, int32_t, int32_t) { return dots * score.scale; });
    }
  }

  void add_alibi(Range keys) {
    Floats slopes[kVectors] = {};
    Floats distances[kVectors] = {};
    for (int32_t lane = 0; lane < kVectors * kLanes; ++lane) {
      const RowIndex row = rows_[lane % kWidth];
      const int64_t distance =
          call_.band.position(sequence_, row.token) - keys.begin - lane / kWidth;
      slopes[lane / kLanes][lane % kLanes] = call_.score.alibi_slope(sequence_, row.head);
      distances[lane / kLanes][lane % kLanes] = static_cast<float>(distance);
    }
    transform(keys, [&](Floats logits, int32_t key, int32_t vector) {
      return Score::with_alibi<Math>(logits, slopes[vector],
                                     distances[vector] - static_cast<float>(key));
    });
  }

  static Floats with_terms(Floats logits, Floats terms) {
    return terms == -kInfinity ? terms : logits + terms;
  }

  void add_key_terms(Range keys, const float* terms) {
    transform(keys, [&](Floats logits, int32_t key, int32_t) {
      Floats spread = splat(terms[key]);
      if constexpr (kNarrow) {
        for (int32_t lane = kWidth; lane < kLanes; ++lane)
          spread[lane] = terms[key + lane / kWidth];
      }
      return with_terms(logits, spread);
    });
  }

  // The mask was read only up to `end`.
  void add_mask_terms(Range keys, int32_t end) {
    std::fill_n(mask_terms_ + (end - keys.begin) * kWidth, (keys.end - end) * kWidth, -kInfinity);
    transform(keys, [terms = mask_terms_](Floats logits, int32_t key, int32_t vector) {
      return with_terms(logits, load(terms + key * kWidth + vector * kLanes));
    });
  }

  // The logits start at key `begin`.
  void hide_outside_tree(int32_t begin, int32_t end) {
    for (int32_t key = greater(begin, TreeMask::first_draft_key(sequence_)); key < end; ++key) {
      float* logits = logits_ + (key - begin) * kWidth;
      for (int32_t row = 0; row < kWidth; ++row) {
        if (!call_.tree_mask.shows(sequence_, rows_[row].token, key)) logits[row] = -kInfinity;
      }
    }
  }

  void hide_outside_band(Range keys) {
    transform(keys, [&](Floats logits, int32_t key, int32_t vector) {
      const Ints visible =
          (first_key_[vector] <= keys.begin + key) & (end_key_[vector] > keys.begin + key);
      return visible ? logits : splat(-kInfinity);
    });
  }

  const Call& call_;
  Sequence sequence_;
  int32_t row_count_;
  std::array<RowIndex, kWidth> rows_;  // within the sequence
  Range keys_of_any_;
  Range keys_of_all_;
  Matrix queries_;
  float* logits_;
  float* mask_terms_;
  // A lane is visible while the key of its vector's first lane lies between these.
  Ints first_key_[kVectors] = {};
  Ints end_key_[kVectors] = {};
};

}  // namespace attentile::cpu::ATTENTILE_ISA
