// One token's part in the gradients of sparse attention, with a head in each lane.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

#include "cpu/products.h"
#include "cpu/simd.h"
#include "cpu/sparse_backward.h"

namespace attentile::cpu::ATTENTILE_ISA {
namespace {

constexpr int32_t kWidth = 2 * kLanes;
constexpr int32_t kChannels = SparseBackwardScratch::kChannels;
static_assert(kWidth <= kSparseHeads && kSparseKeys % kProductStep<kWidth> == 0);

class Strip {
 public:
  Strip(const SparseBackwardCall& call, TokenPlace token, Range heads,
        SparseBackwardScratch& scratch)
      : call_(call), token_(token), heads_(heads), scratch_(scratch) {}

  void run(const TokenTerms& terms, int32_t position) {
    read_rows(call_.d_out, kLatentChannels, d_out_rows());
    lay_in_lanes(d_out_rows(), kLatentChannels, scratch_.d_outs);
    find_statistics(terms.count > 0, terms.d_sinks);
    if (call_.rotation.turns(position)) turn_d_out(position);
    read_rows(call_.q, call_.shape.head_dim, query_rows());
    lay_in_lanes(query_rows(), call_.shape.head_dim, scratch_.queries);
    std::fill_n(scratch_.d_queries, kChannels * kWidth, 0.0F);
    const Matrix all_terms{terms.terms, call_.shape.head_dim};
    for (int32_t first = 0; first < terms.count; first += kSparseKeys) {
      add_block(terms.slots + first, lesser(kSparseKeys, terms.count - first),
                all_terms.from(first));
    }
    write_d_q();
  }

 private:
  Matrix keys() const { return {scratch_.keys, kChannels}; }
  Matrix query_rows() const { return {scratch_.query_rows, kChannels}; }
  Matrix d_out_rows() const { return {scratch_.d_out_rows, kLatentChannels}; }

  void read_rows(const attentile_input& tensor, int32_t channels, Matrix rows) const {
    with_element_type(call_.shape.dtype, [&]<class Element>(Element) {
      for (int32_t row = 0; row < heads_.size(); ++row) {
        widen(token_.in<Element>(tensor, heads_.begin + row), channels, rows[row]);
      }
    });
  }

  void lay_in_lanes(Matrix rows, int32_t channels, float* lanes) const {
    for (int32_t channel = 0; channel < channels; ++channel) {
      for (int32_t row = 0; row < kWidth; ++row) {
        lanes[channel * kWidth + row] = row < heads_.size() ? rows[row][channel] : 0;
      }
    }
  }

  // Deltas are summed in the order that d_out · value is, so that the two cancel exactly in a row
  // whose weight lies on one key. The queries' memory is still free.
  void find_statistics(bool has_keys, float* d_sinks) {
    read_rows(call_.out, kLatentChannels, query_rows());
    lay_in_lanes(query_rows(), kLatentChannels, scratch_.queries);
    for (int32_t row = 0; row < kWidth; row += kLanes) {
      Floats sums{};
      for (int32_t at = row; at < kLatentChannels * kWidth; at += kWidth) {
        sums += load(scratch_.queries + at) * load(scratch_.d_outs + at);
      }
      store(deltas_ + row, has_keys ? sums : Floats{});  // padding's d_out may be NaN
    }
    std::fill_n(pivots_, kWidth, kInfinity);
    for (int32_t row = 0; row < heads_.size(); ++row) {
      const int32_t head = heads_.begin + row;
      const float lse = *token_.in<float>(call_.lse, head);
      if (call_.d_lse.data != nullptr) deltas_[row] -= *token_.in<float>(call_.d_lse, head);
      d_sinks[head] = 0;
      if (std::isinf(lse)) continue;
      pivots_[row] = lse;
      if (call_.sinks == nullptr) continue;
      d_sinks[head] = -std::exp(lesser(call_.sinks[head] - lse, 0.0F)) * deltas_[row];
    }
  }

  void turn_d_out(int32_t position) const {
    const OutputRotation& rotation = call_.rotation;
    std::array<float, kRopeChannels> angles{};
    with_element_type(rotation.is_fp32() ? ATTENTILE_DTYPE_FP32 : call_.shape.dtype,
                      [&]<class Element>(Element) {
                        widen(rotation.row<Element>(position), kRopeChannels, angles.data());
                      });
    for (int32_t row = 0; row < heads_.size(); ++row) {
      float* even = d_out_rows()[row] + OutputRotation::kFirstChannel;
      for (int32_t pair = 0; pair < OutputRotation::kPairs; ++pair, even += 2) {
        const OutputRotation::Angle angle{angles[pair], -angles[OutputRotation::kPairs + pair]};
        const float first = even[0];
        even[0] = angle.even(first, even[1]);
        even[1] = angle.odd(even[1], first);
      }
    }
    lay_in_lanes(d_out_rows(), kLatentChannels, scratch_.d_outs);
  }

  void add_block(const int32_t* slots, int32_t count, Matrix terms) {
    const int32_t channels = call_.shape.head_dim;
    const int32_t padded = round_up(count, kProductStep<kWidth>);
    with_element_type(call_.shape.dtype, [&]<class Element>(Element) {
      for (int32_t key = 0; key < count; ++key) {
        widen(std::bit_cast<const Element*>(call_.keys.address(slots[key])), channels, keys()[key]);
      }
    });
    std::fill(keys()[count], keys()[padded], 0.0F);
    float* const weights = scratch_.weights;
    float* const d_scores = scratch_.d_scores;
    multiply_keys<kWidth>({scratch_.queries, kWidth}, keys(), padded, channels, weights);
    multiply_keys<kWidth>({scratch_.d_outs, kWidth}, keys(), padded, kLatentChannels, d_scores);
    for (int32_t at = 0; at < count * kWidth; at += kLanes) {
      const int32_t row = at % kWidth;
      const Floats exponent = load(weights + at) * call_.shape.scale - load(pivots_ + row);
      const Floats weight = Math::exp(minimum(Floats{}, exponent));
      store(weights + at, weight);
      store(d_scores + at,
            weight * (load(d_scores + at) - load(deltas_ + row)) * call_.shape.scale);
    }
    const Floats no_decay[] = {splat(1), splat(1)};
    multiply_values<kWidth>(d_scores, keys(), count, channels, no_decay,
                            {scratch_.d_queries, kWidth});
    multiply_rows<kWidth>(d_scores, padded, query_rows(), heads_.size(), channels, terms);
    multiply_rows<kWidth>(weights, padded, d_out_rows(), heads_.size(), kLatentChannels, terms);
  }

  void write_d_q() const {
    with_element_type(call_.shape.dtype, [&]<class Element>(Element) {
      for (int32_t row = 0; row < heads_.size(); ++row) {
        auto* d_q = token_.in<Element>(call_.d_q, heads_.begin + row);
        for (int32_t channel = 0; channel < call_.shape.head_dim; ++channel) {
          d_q[channel] = from_float<Element>(scratch_.d_queries[channel * kWidth + row]);
        }
      }
    });
  }

  const SparseBackwardCall& call_;
  TokenPlace token_;
  Range heads_;
  SparseBackwardScratch& scratch_;
  float pivots_[kWidth]{};  // the LSE; infinite for a spare row, or one without weights
  float deltas_[kWidth]{};
};

}  // namespace

void differentiate_sparse(const SparseBackwardCall& call, TokenPlace token, TokenTerms& terms,
                          SparseBackwardScratch& scratch) {
  terms.count = 0;
  const TokenSlots slots(call.segments, token);
  for (int32_t entry = 0; entry < slots.entries(); ++entry) {
    if (const int32_t slot = slots[entry]; slot != TokenSlots::kNone)
      terms.slots[terms.count++] = slot;
  }
  std::fill_n(terms.terms, int64_t{round_up(terms.count, kSparseKeys)} * call.shape.head_dim, 0.0F);
  for (int32_t first = 0; first < call.shape.heads; first += kWidth) {
    const Range heads{first, lesser(first + kWidth, call.shape.heads)};
    Strip(call, token, heads, scratch).run(terms, slots.position());
  }
}

}  // namespace attentile::cpu::ATTENTILE_ISA
