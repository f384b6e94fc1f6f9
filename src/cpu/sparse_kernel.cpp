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

void read_584_bytes(const std::byte* key, const std::byte* scales, float* channels) {
  std::array<Bf16, kRopeChannels> rotated;
  std::memcpy(rotated.data(), key + V4Format::kRopeAt, sizeof(rotated));
  for (int32_t group = 0; group < V4Format::kScaleCount; ++group) {
    const float scale = from_ue8m0(std::to_integer<uint8_t>(scales[group]));
    widen(reinterpret_cast<const Fp8*>(key), V4Format::kGroupChannels, scale, channels);
    key += V4Format::kGroupChannels;
    channels += V4Format::kGroupChannels;
  }
  widen(rotated.data(), kRopeChannels, channels);
}

// Goes through the keys that a token sees.
class Gatherer {
 public:
  Gatherer(const SparseCall& call, TokenPlace token)
      : call_(call),
        token_(token),
        run_(call.keys.run_at(token)),
        own_key_(token.token + run_.key_shift),
        entries_(call.keys.entries(0, token, own_key_)) {}

  uint32_t errors() const { return run_.errors; }
  int32_t position() const { return own_key_ < 0 ? -1 : call_.keys.position(own_key_); }

  // Fills `block` with the next keys that count, and returns how many it found.
  int32_t gather(Matrix block) {
    int32_t count = 0;
    while (count < kSparseKeys) {
      if (!entries_.empty()) {
        if (const int32_t found = slot(entries_.begin++); found >= 0) read(found, block[count++]);
      } else if (segment_ + 1 < kSegments) {
        entries_ = call_.keys.entries(++segment_, token_, own_key_);
      } else {
        break;
      }
    }
    return count;
  }

 private:
  // -1 if the entry does not count.
  int32_t slot(int32_t entry) {
    const KeySegment& segment = call_.keys[segment_];
    int32_t key = entry;
    if (segment.is_listed) {
      key = segment.list.indices(token_)[entry];
      if (static_cast<uint32_t>(key) >= call_.keys.index_limit(segment_, own_key_)) return -1;
    }
    if (!segment.is_paged()) return run_.first_slots[segment_] + key;
    const auto* page = std::bit_cast<const int32_t*>(segment.page_address(run_.sequence, key));
    const int32_t found = segment.slot_in(*page, key);
    if (found < 0) run_.errors |= segment.bad_page;
    return found;
  }

  void read(int32_t slot, float* channels) const {
    const KeyList& list = call_.keys[segment_].list;
    const auto* key = std::bit_cast<const std::byte*>(list.key_address(slot));
    if (call_.problem.key_format == ATTENTILE_KEYS_656_BYTES) {
      read_656_bytes(key, channels);
    } else if (call_.problem.key_format == ATTENTILE_KEYS_584_BYTES) {
      read_584_bytes(key, key + list.bytes_to_scales(slot), channels);
    } else {
      with_element_type(call_.problem.dtype, [&]<class Element>(Element) {
        widen(reinterpret_cast<const Element*>(key), narrow(call_.problem.head_dim), channels);
      });
    }
  }

  const SparseCall& call_;
  TokenPlace token_;
  TokenRun run_;
  int32_t own_key_;
  int segment_ = 0;
  Range entries_;  // of that segment, yet to be read
};

template <int32_t kWidth>
class Strip {
 public:
  Strip(const SparseCall& call, TokenPlace token, Range heads, SparseScratch& scratch)
      : call_(call), token_(token), heads_(heads), scratch_(scratch) {}

  uint32_t run() {
    read_queries();
    std::fill_n(scratch_.outputs, kLatentChannels * kWidth, 0.0F);
    std::fill_n(highest_, kVectors, splat(-kInfinity));
    Gatherer gatherer(call_, token_);
    while (const int32_t count = gatherer.gather(keys())) add_block(count);
    if (call_.rotation.turns(gatherer.position())) turn_back(gatherer.position());
    for (int32_t row = 0; row < heads_.size(); ++row) write_row(row);
    return gatherer.errors();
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

  void turn_back(int32_t position) const {
    const OutputRotation& rotation = call_.rotation;
    std::array<float, kRopeChannels> angles;
    with_element_type(rotation.is_fp32() ? ATTENTILE_DTYPE_FP32 : call_.problem.dtype,
                      [&]<class Element>(Element) {
                        widen(rotation.row<Element>(position), kRopeChannels, angles.data());
                      });
    for (int32_t pair = 0; pair < OutputRotation::kPairs; ++pair) {
      const OutputRotation::Angle angle{angles[pair], angles[OutputRotation::kPairs + pair]};
      float* const even = scratch_.outputs + (OutputRotation::kFirstChannel + 2 * pair) * kWidth;
      float* const odd = even + kWidth;
      for (int32_t row = 0; row < kWidth; ++row) {
        const float first = even[row];
        even[row] = angle.even(first, odd[row]);
        odd[row] = angle.odd(odd[row], first);
      }
    }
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

uint32_t attend_sparse(const SparseCall& call, TokenPlace token, Range heads,
                       SparseScratch& scratch) {
  uint32_t errors = 0;
  for (int32_t first = heads.begin; first < heads.end; first += 2 * kLanes) {
    const Range strip{first, lesser(first + 2 * kLanes, heads.end)};
    if (strip.size() > kLanes) {
      errors |= Strip<2 * kLanes>(call, token, strip, scratch).run();
    } else {
      errors |= Strip<kLanes>(call, token, strip, scratch).run();
    }
  }
  return errors;
}

}  // namespace attentile::cpu::ATTENTILE_ISA
