// A few rows of a tile, and their online softmax over one block of keys after another.
//
// Logits are [key][kWidth]. In a wide strip a key's logits fill kVectors vectors, and in a narrow
// one a vector holds several keys. Either way lane l belongs to row l % kWidth, so the per-row
// values are kept per lane and one softmax serves both.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "cpu/convert.h"
#include "cpu/kernel.h"
#include "cpu/key_block.h"
#include "cpu/mask.h"
#include "cpu/products.h"
#include "cpu/simd.h"

namespace attentile::cpu::ATTENTILE_ISA {

template <int32_t kWidth>
class Strip {
 public:
  // Takes at most kWidth of the tile's rows. Any spare ones repeat the last, and are not written.
  Strip(const Call& call, const Tile& tile, Range rows, float* scratch)
      : call_(call),
        sequence_(tile.sequence),
        row_count_(rows.size()),
        queries_{scratch + call.layout.queries + rows.begin * call.layout.key_stride,
                 call.layout.key_stride},
        outputs_{scratch + call.layout.outputs + rows.begin * call.layout.value_stride,
                 call.layout.value_stride},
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
    std::fill_n(highest_, kVectors, splat(-kInfinity));
    std::fill_n(outputs_.data, kWidth * outputs_.stride, 0.0F);
    with_element_type(call.problem.dtype, [&]<class Element>(Element) { read_queries<Element>(); });
  }

  void attend(KeyBlock& block) {
    const Range seen = block.range().intersect(keys_of_any_);
    if (seen.empty()) return;
    // Products take whole steps. The band hides the keys that this adds.
    const int32_t skipped = (seen.begin - block.range().begin) / kStep * kStep;
    const int32_t begin = block.range().begin + skipped;
    const Range keys{begin, begin + round_up(seen.end - begin, kStep)};

    const MaskEffect mask =
        read_mask(call_.score, sequence_, rows_, {begin, seen.end}, mask_terms_);
    if (mask == MaskEffect::kHidesAll) return;

    multiply_keys<kWidth>(queries_, block.keys().from(skipped), keys.size(), head_dim(), logits_);
    scale_logits(keys);
    if (call_.score.alibi_slopes.data != nullptr) add_alibi(keys);
    if (block.terms() != nullptr) add_key_terms(keys, block.terms() + skipped);
    if (mask == MaskEffect::kSome) add_mask_terms(keys, seen.end);
    if (!keys_of_all_.covers(keys)) hide_outside_band(keys);

    Floats decay[kVectors];
    update_softmax(keys, decay);
    multiply_values<kWidth>(logits_, block.values().from(skipped), keys.size(), value_dim(), decay,
                            outputs_);
  }

  void finish() const {
    with_element_type(call_.problem.dtype, [&]<class Element>(Element) { write_rows<Element>(); });
  }

 private:
  static constexpr bool kNarrow = kIsNarrow<kWidth>;
  static constexpr int32_t kVectors = ceil_div(kWidth, kLanes);
  static constexpr int32_t kKeysPerVector = ceil_div(kLanes, kWidth);
  static constexpr int32_t kStep = kProductStep<kWidth>;

  int32_t head_dim() const { return static_cast<int32_t>(call_.problem.head_dim); }
  int32_t value_dim() const { return static_cast<int32_t>(call_.problem.value_dim); }

  template <class Element>
  void read_queries() {
    const attentile_input& q = call_.tensors.q;
    for (int32_t row = 0; row < kWidth; ++row) {
      const Element* query =
          static_cast<const Element*>(q.data) +
          offset_of(q.strides, sequence_.q_slab, rows_[row].token, rows_[row].head);
      if constexpr (kNarrow) {
        widen(query, head_dim(), queries_[row]);
      } else {
        for (int32_t channel = 0; channel < head_dim(); ++channel) {
          queries_.data[channel * kWidth + row] = to_float(query[channel]);
        }
      }
    }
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

  void scale_logits(Range keys) {
    const Score score = call_.score;
    if (score.softcap > 0) {
      transform(keys, [&](Floats dots, int32_t, int32_t) { return score.capped<Math>(dots); });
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

  void hide_outside_band(Range keys) {
    transform(keys, [&](Floats logits, int32_t key, int32_t vector) {
      const Ints visible =
          (first_key_[vector] <= keys.begin + key) & (end_key_[vector] > keys.begin + key);
      return visible ? logits : splat(-kInfinity);
    });
  }

  // Gives each lane the maximum of all lanes that belong to its row.
  template <int32_t kDistance = kWidth>
  static Floats row_maximum(Floats lanes) {
    if constexpr (kDistance >= kLanes) {
      return lanes;
    } else {
      constexpr auto kPartner = [](int32_t lane) { return lane ^ kDistance; };
      return row_maximum<2 * kDistance>(maximum(shuffle(lanes, lanes, kPartner), lanes));
    }
  }

  // Turns the logits into weights, and sets `decay` to the factor by which earlier weights shrink.
  // The maximum is subtracted from rounded logits, so equal logits weigh the same however large.
  // It ignores NaN, which reaches the result through the weight.
  void update_softmax(Range keys, Floats* decay) {
    Floats highest[kVectors];
    std::copy_n(highest_, kVectors, highest);
    transform(keys, [&](Floats logits, int32_t, int32_t vector) {
      highest[vector] = maximum(logits, highest[vector]);
      return logits;
    });
    Floats pivot[kVectors];
    for (int32_t vector = 0; vector < kVectors; ++vector) {
      highest[vector] = row_maximum(highest[vector]);
      pivot[vector] = highest[vector] == -kInfinity ? Floats{} : highest[vector];
      decay[vector] = Math::exp(highest_[vector] - pivot[vector]);
      highest_[vector] = highest[vector];
    }
    Floats sums[kVectors] = {};
    transform(keys, [&](Floats logits, int32_t, int32_t vector) {
      const Floats weights = Math::exp(logits - pivot[vector]);
      sums[vector] += weights;
      return weights;
    });
    for (int32_t vector = 0; vector < kVectors; ++vector) {
      sums_[vector] = sums_[vector] * decay[vector] + sums[vector];
    }
  }

  template <class Element>
  void write_rows() const {
    const attentile_output& out = call_.tensors.out;
    const attentile_output& lse = call_.tensors.lse;
    const int32_t channels = value_dim();
    for (int32_t row = 0; row < row_count_; ++row) {
      const auto [token, head] = rows_[row];
      float sum = 0;
      for (int32_t lane = row; lane < kVectors * kLanes; lane += kWidth) {
        sum += sums_[lane / kLanes][lane % kLanes];
      }
      const RowResult result =
          finish_row<Math>(highest_[row / kLanes][row % kLanes], sum, call_.score.sink(head));
      Element* output =
          static_cast<Element*>(out.data) + offset_of(out.strides, sequence_.q_slab, token, head);
      for (int32_t channel = 0; channel < channels; ++channel) {
        const float total =
            kNarrow ? outputs_[row][channel] : outputs_.data[channel * kWidth + row];
        output[channel] = from_float<Element>(total * result.output_scale);
      }
      if (lse.data != nullptr) {
        static_cast<float*>(lse.data)[offset_of(lse.strides, sequence_.q_slab, token, head)] =
            result.lse;
      }
    }
  }

  const Call& call_;
  Sequence sequence_;
  int32_t row_count_;
  std::array<RowIndex, kWidth> rows_;  // within the sequence
  Range keys_of_any_;
  Range keys_of_all_;
  Matrix queries_;
  Matrix outputs_;
  float* logits_;
  float* mask_terms_;
  // A lane is visible while the key of its vector's first lane lies between these.
  Ints first_key_[kVectors] = {};
  Ints end_key_[kVectors] = {};
  Floats highest_[kVectors];
  Floats sums_[kVectors] = {};  // a row's sum is spread over its lanes
};

}  // namespace attentile::cpu::ATTENTILE_ISA
