// The products of the indexer's loss for one token, a strip at a time, with a head in each lane.
#include <algorithm>
#include <array>
#include <cstdint>

#include "cpu/indexer_loss.h"
#include "cpu/products.h"
#include "cpu/simd.h"

namespace attentile::cpu::ATTENTILE_ISA {
namespace {

constexpr int32_t kVectors = 2;
constexpr int32_t kWidth = kVectors * kLanes;
constexpr int32_t kKeys = LossScratch::kKeys;
static_assert(kWidth <= LossScratch::kHeads && kKeys % kProductStep<kWidth> == 0);

// A number for each head of a strip.
struct PerHead {
  Floats at[kVectors]{};

  float operator[](int32_t head) const { return at[head / kLanes][head % kLanes]; }
};

template <class Value>
PerHead per_head(const Value& value) {
  return {{floats_of(value), floats_of([&](int32_t lane) { return value(kLanes + lane); })}};
}

float sum_lanes(Floats vector) {
  float sum = 0;
  for (int32_t lane = 0; lane < kLanes; ++lane) sum += vector[lane];
  return sum;
}

// Passes NaN on.
Floats relu(Floats x) { return maximum(Floats{}, x); }

// Some heads of the token, and their products with one block of its keys after another.
class Strip {
 public:
  Strip(const LossWork& work, const attentile_input& queries, const attentile_input& keys,
        int32_t channels, Range heads, KeyShare share = {})
      : work_(work),
        source_(keys),
        listed_(work.call.keys(work.token)),
        channels_(channels),
        share_(share) {
    std::fill_n(work.scratch.queries, channels * kWidth, 0.0F);
    with_element_type(work.dtype, [&]<class Element>(Element) {
      for (int32_t row = 0; row < heads.size(); ++row) {
        const auto* query = row_at<Element>(queries, work.token, heads.begin + row);
        for (int32_t channel = 0; channel < channels; ++channel) {
          work.scratch.queries[channel * kWidth + row] = to_float(query[channel]);
        }
      }
    });
  }

  // Multiplies the next keys that count. After the last it returns false, and starts over.
  bool next_block() {
    for (size_ = 0; next_entry_ < listed_.entries && size_ < kKeys; ++next_entry_) {
      const int32_t key = listed_.named(next_entry_);
      if (!listed_.holds(key) || !share_.has(key)) continue;
      with_element_type(work_.dtype, [&]<class Element>(Element) {
        widen(row_at<Element>(source_, key), channels_, keys()[size_]);
      });
      entries_[size_++] = next_entry_;
    }
    if (size_ == 0) next_entry_ = 0;
    std::fill(keys()[size_], keys()[padded_size()], 0.0F);
    multiply_keys<kWidth>({work_.scratch.queries, kWidth}, keys(), padded_size(), channels_,
                          work_.scratch.dots);
    return size_ > 0;
  }

  int32_t size() const { return size_; }
  int32_t padded_size() const { return round_up(size_, kProductStep<kWidth>); }
  int32_t entry(int32_t row) const { return entries_[row]; }
  int32_t key(int32_t row) const { return listed_.named(entries_[row]); }
  Matrix keys() const { return {work_.scratch.keys, channels_}; }
  float* dots(int32_t row, int32_t vector) const {
    return &work_.scratch.dots[row * kWidth + vector * kLanes];
  }

 private:
  const LossWork& work_;
  const attentile_input& source_;
  TokenKeys listed_;
  int32_t channels_;
  KeyShare share_;
  int32_t next_entry_ = 0;
  int32_t size_ = 0;
  std::array<int32_t, kKeys> entries_{};
};

template <class Visit>
void for_each_strip(int32_t heads, const Visit& visit) {
  for (int32_t first = 0; first < heads; first += kWidth) {
    visit(Range{first, lesser(first + kWidth, heads)});
  }
}

// A head's log probability of a key is (dot - pivot) * scale - offset.
struct Normalisers {
  PerHead pivots;
  PerHead offsets;
};

Normalisers find_normalisers(Strip& strip, Range heads, float scale) {
  PerHead tops = per_head([](int32_t) { return -kInfinity; });
  PerHead sums;
  while (strip.next_block()) {
    for (int32_t vector = 0; vector < kVectors; ++vector) {
      Floats top = tops.at[vector];
      for (int32_t row = 0; row < strip.size(); ++row) {
        top = maximum(load(strip.dots(row, vector)), top);
      }
      Floats sum{};
      for (int32_t row = 0; row < strip.size(); ++row) {
        sum += Math::exp((load(strip.dots(row, vector)) - top) * scale);
      }
      sums.at[vector] = sums.at[vector] * Math::exp((tops.at[vector] - top) * scale) + sum;
      tops.at[vector] = top;
    }
  }
  return {tops, per_head([&](int32_t head) {
            return head < heads.size() ? Math::log(sums[head]) : kInfinity;
          })};
}

float log_sum_exp(const PerHead& terms) {
  const Floats larger = maximum(terms.at[0], terms.at[1]);
  float largest = -kInfinity;
  for (int32_t lane = 0; lane < kLanes; ++lane) largest = greater(largest, larger[lane]);
  const float pivot = pivot_of(largest);
  return pivot +
         Math::log(sum_lanes(Math::exp(terms.at[0] - pivot) + Math::exp(terms.at[1] - pivot)));
}

void add_masses(const LossWork& work, Range heads) {
  const LossCall& call = work.call;
  Strip strip(work, call.tensors.q, call.tensors.k, call.head_dim, heads);
  const auto given = [&](int32_t head) { return call.given_lse(work.token, heads.begin + head); };
  const auto [pivots, offsets] = call.tensors.lse.data != nullptr
                                     ? Normalisers{{}, per_head(given)}
                                     : find_normalisers(strip, heads, call.scale);
  while (strip.next_block()) {
    for (int32_t row = 0; row < strip.size(); ++row) {
      PerHead terms;
      for (int32_t vector = 0; vector < kVectors; ++vector) {
        terms.at[vector] =
            (load(strip.dots(row, vector)) - pivots.at[vector]) * call.scale - offsets.at[vector];
      }
      float& total = call.log_masses.of(work.token)[strip.entry(row)];
      const float log_mass = log_sum_exp(terms);
      total = heads.begin == 0 ? log_mass : log_add_exp<Math>(total, log_mass);
    }
  }
}

Strip index_strip(const LossWork& work, Range heads, KeyShare share = {}) {
  const LossTensors& tensors = work.call.tensors;
  return {work, tensors.index_q, tensors.index_k, kIndexChannels, heads, share};
}

PerHead read_weights(const LossWork& work, Range heads) {
  const float* weights = row_at<float>(work.call.tensors.index_weights, work.token) + heads.begin;
  return per_head([&](int32_t head) { return head < heads.size() ? weights[head] : 0; });
}

void add_logits(const LossWork& work, Range heads) {
  Strip strip = index_strip(work, heads);
  const PerHead weights = read_weights(work, heads);
  while (strip.next_block()) {
    for (int32_t row = 0; row < strip.size(); ++row) {
      const float logit = sum_lanes(weights.at[0] * relu(load(strip.dots(row, 0))) +
                                    weights.at[1] * relu(load(strip.dots(row, 1))));
      float& total = work.call.logits.of(work.token)[strip.entry(row)];
      total = heads.begin == 0 ? logit : total + logit;
    }
  }
}

// Replaces the block's dots by their gradients, and returns its terms of the weights' gradients.
PerHead differentiate_dots(const LossWork& work, const Strip& strip, const PerHead& weights) {
  const float d_loss = work.call.gradients.d_loss[work.token];
  const float* logit_gradients = work.call.logit_gradients.of(work.token);
  PerHead d_weights;
  for (int32_t row = 0; row < strip.size(); ++row) {
    const float d_logit = d_loss * logit_gradients[strip.entry(row)];
    for (int32_t vector = 0; vector < kVectors; ++vector) {
      const Floats dots = load(strip.dots(row, vector));
      d_weights.at[vector] += d_logit * relu(dots);
      store(strip.dots(row, vector), d_logit * (dots > 0 ? weights.at[vector] : Floats{}));
    }
  }
  return d_weights;
}

void write_query_gradients(const LossWork& work, Range heads) {
  Strip strip = index_strip(work, heads);
  const PerHead weights = read_weights(work, heads);
  const PerHead ones = per_head([](int32_t) { return 1.0F; });
  const Matrix sums{work.scratch.query_gradients, kWidth};
  std::fill(sums[0], sums[kIndexChannels], 0.0F);
  PerHead d_weights;
  while (strip.next_block()) {
    const PerHead terms = differentiate_dots(work, strip, weights);
    for (int32_t vector = 0; vector < kVectors; ++vector) d_weights.at[vector] += terms.at[vector];
    multiply_values<kWidth>(work.scratch.dots, strip.keys(), strip.size(), kIndexChannels, ones.at,
                            sums);
  }
  const LossGradients& gradients = work.call.gradients;
  with_element_type(work.dtype, [&]<class Element>(Element) {
    for (int32_t row = 0; row < heads.size(); ++row) {
      row_at<float>(gradients.d_index_weights, work.token)[heads.begin + row] = d_weights[row];
      auto* out = row_at<Element>(gradients.d_index_q, work.token, heads.begin + row);
      for (int32_t channel = 0; channel < kIndexChannels; ++channel) {
        out[channel] = from_float<Element>(sums[channel][row]);
      }
    }
  });
}

void add_key_gradients(const LossWork& work, Range heads, KeyShare share, Matrix sums) {
  Strip strip = index_strip(work, heads, share);
  const PerHead weights = read_weights(work, heads);
  const Matrix queries{work.scratch.query_rows, kIndexChannels};
  const Matrix terms{work.scratch.key_gradients, kIndexChannels};
  with_element_type(work.dtype, [&]<class Element>(Element) {
    for (int32_t row = 0; row < heads.size(); ++row) {
      widen(row_at<Element>(work.call.tensors.index_q, work.token, heads.begin + row),
            kIndexChannels, queries[row]);
    }
  });
  while (strip.next_block()) {
    differentiate_dots(work, strip, weights);
    std::fill(terms[0], terms[strip.padded_size()], 0.0F);
    multiply_rows<kWidth>(work.scratch.dots, strip.padded_size(), queries, heads.size(),
                          kIndexChannels, terms);
    for (int32_t row = 0; row < strip.size(); ++row) {
      float* total = sums[strip.key(row)];
      for (int32_t channel = 0; channel < kIndexChannels; channel += kLanes) {
        store(total + channel, load(total + channel) + load(terms[row] + channel));
      }
    }
  }
}

void score(const LossWork& work) {
  for_each_strip(work.call.heads, [&](Range heads) { add_masses(work, heads); });
  for_each_strip(work.call.index_heads, [&](Range heads) { add_logits(work, heads); });
}

void differentiate_queries(const LossWork& work) {
  for_each_strip(work.call.index_heads, [&](Range heads) { write_query_gradients(work, heads); });
}

void differentiate_keys(const LossWork& work, KeyShare share, float* sums) {
  for_each_strip(work.call.index_heads, [&](Range heads) {
    add_key_gradients(work, heads, share, {sums, kIndexChannels});
  });
}

}  // namespace

const LossKernels kLossKernels{score, differentiate_queries, differentiate_keys};

}  // namespace attentile::cpu::ATTENTILE_ISA
