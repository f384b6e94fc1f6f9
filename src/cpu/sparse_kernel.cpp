// Sparse attention for some heads of one token, with a head in each lane.
#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "cpu/products.h"
#include "cpu/simd.h"
#include "cpu/sparse.h"

namespace attentile::cpu::ATTENTILE_ISA {
namespace {

constexpr int32_t kChannels = SparseScratch::kChannels;

// The cache may lie at any address.
void read_656_bytes(const std::byte* key, float* channels) {
  std::array<float, SparseFormat::kScaleCount> scales;
  std::array<Bf16, kRopeChannels> rotated;
  std::memcpy(scales.data(), key + SparseFormat::kScalesAt, sizeof(scales));
  std::memcpy(rotated.data(), key + SparseFormat::kRopeAt, sizeof(rotated));
  for (const float scale : scales) {
    widen(reinterpret_cast<const Fp8*>(key), kScaleGroupChannels, scale, channels);
    key += kScaleGroupChannels;
    channels += kScaleGroupChannels;
  }
  widen(rotated.data(), kRopeChannels, channels);
}

// Fills `block` with the next keys that count, from `entry` on, and returns how many it found.
int32_t gather(const SparseCall& call, TokenPlace token, int32_t& entry, Matrix block) {
  const int32_t length = lesser(call.keys.given_length(token), call.keys.entries());
  const int32_t* indices = call.keys.indices(token);
  int32_t count = 0;
  for (; entry < length && count < kSparseKeys; ++entry) {
    const int32_t slot = indices[entry];
    if (!call.keys.holds(slot)) continue;
    const auto* key = std::bit_cast<const std::byte*>(call.keys.key_address(slot));
    float* channels = block[count++];
    if (call.problem.key_format == ATTENTILE_KEYS_656_BYTES) {
      read_656_bytes(key, channels);
    } else {
      with_element_type(call.problem.dtype, [&]<class Element>(Element) {
        widen(reinterpret_cast<const Element*>(key), narrow(call.problem.head_dim), channels);
      });
    }
  }
  return count;
}

template <int32_t kWidth>
class Strip {
 public:
  Strip(const SparseCall& call, TokenPlace token, Range heads, SparseScratch& scratch)
      : call_(call), token_(token), heads_(heads), scratch_(scratch) {}

  void run() {
    read_queries();
    std::fill_n(scratch_.outputs, kLatentChannels * kWidth, 0.0F);
    std::fill_n(highest_, kVectors, splat(-kInfinity));
    int32_t entry = 0;
    while (const int32_t count = gather(call_, token_, entry, keys())) add_block(count);
    for (int32_t row = 0; row < heads_.size(); ++row) write_row(row);
  }

 private:
  static constexpr int32_t kVectors = kWidth / kLanes;
  static_assert(kWidth <= kSparseHeads && kSparseKeys % kProductStep<kWidth> == 0);

  Matrix keys() const { return {scratch_.keys, kChannels}; }

  void read_queries() {
    std::fill_n(scratch_.queries, kChannels * kWidth, 0.0F);
    with_element_type(call_.problem.dtype, [&]<class Element>(Element) {
      for (int32_t row = 0; row < heads_.size(); ++row) {
        const auto* q = token_.in<Element>(call_.q, heads_.begin + row);
        for (int32_t channel = 0; channel < call_.problem.head_dim; ++channel) {
          scratch_.queries[channel * kWidth + row] = to_float(q[channel]);
        }
      }
    });
  }

  void add_block(int32_t count) {
    const int32_t padded = round_up(count, kProductStep<kWidth>);
    std::fill(keys()[count], keys()[padded], 0.0F);
    multiply_keys<kWidth>({scratch_.queries, kWidth}, keys(), padded,
                          narrow(call_.problem.head_dim), scratch_.weights);
    const float scale = call_.problem.scale;
    Floats decay[kVectors];
    for (int32_t vector = 0; vector < kVectors; ++vector) {
      const Matrix scores{scratch_.weights + vector * kLanes, kWidth};
      Floats top = highest_[vector];
      for (int32_t key = 0; key < count; ++key) top = maximum(load(scores[key]), top);
      const Floats pivot = top == -kInfinity ? Floats{} : top;
      Floats sum{};
      for (int32_t key = 0; key < count; ++key) {
        const Floats weight = Math::exp((load(scores[key]) - pivot) * scale);
        store(scores[key], weight);
        sum += weight;
      }
      decay[vector] = Math::exp((highest_[vector] - pivot) * scale);
      sums_[vector] = sums_[vector] * decay[vector] + sum;
      highest_[vector] = top;
    }
    multiply_values<kWidth>(scratch_.weights, keys(), count, kLatentChannels, decay,
                            {scratch_.outputs, kWidth});
  }

  void write_row(int32_t row) const {
    const int32_t head = heads_.begin + row;
    const float largest = highest_[row / kLanes][row % kLanes] * call_.problem.scale;
    const KeySums sums{largest, sums_[row / kLanes][row % kLanes], largest};
    const float factor = call_.results.finish<Math>(token_, head, sums, true);
    with_element_type(call_.problem.dtype, [&]<class Element>(Element) {
      auto* out = call_.results.output<Element>(token_, head);
      for (int32_t channel = 0; channel < kLatentChannels; ++channel) {
        out[channel] = from_float<Element>(scratch_.outputs[channel * kWidth + row] * factor);
      }
    });
  }

  const SparseCall& call_;
  TokenPlace token_;
  Range heads_;
  SparseScratch& scratch_;
  Floats highest_[kVectors]{};  // of q·k
  Floats sums_[kVectors]{};
};

}  // namespace

void attend_sparse(const SparseCall& call, TokenPlace token, Range heads, SparseScratch& scratch) {
  for (int32_t first = heads.begin; first < heads.end; first += 2 * kLanes) {
    const Range strip{first, lesser(first + 2 * kLanes, heads.end)};
    if (strip.size() > kLanes) {
      Strip<2 * kLanes>(call, token, strip, scratch).run();
    } else {
      Strip<kLanes>(call, token, strip, scratch).run();
    }
  }
}

}  // namespace attentile::cpu::ATTENTILE_ISA
