// The gradients of the indexer's keys, to which every token's block adds.
//
// They are FP32 sums, or in the deterministic mode 64-bit integers, whose order of addition cannot
// show. Their unit comes from a bound on any token's terms, so that no sum can overflow.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "core/cache_formats.h"
#include "core/indexer_loss.h"
#include "portable/grid.h"
#include "portable/loss_walk.h"
#include "ptx/add_pair.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/registers.h"
#include "tile/shared.h"

namespace attentile::gpu::portable {

// The power of two at or below a magnitude, limited so that its inverse is a normal number too.
struct Binade {
  float power;
  float inverse;

  ATTENTILE_DEVICE static Binade of(float magnitude) {
    const uint32_t exponent = clamped(ptx::bits_of(magnitude) >> 23U, 1U, 253U);
    return {ptx::float_of(exponent << 23U), ptx::float_of((254 - exponent) << 23U)};
  }
};

class KeySumMemory {
 public:
  KeySumMemory(const LossProblem& problem, void* memory)
      : memory_(memory),
        keys_(problem.k_tokens),
        is_exact_(problem.deterministic != 0),
        // A token's logit gradients have magnitudes that sum to at most 2, and the bound is under
        // twice its binade. That leaves a bit for rounding, and one for the sign.
        units_in_binade_(0x1p60F / static_cast<float>(std::bit_ceil<uint64_t>(problem.tokens))) {}

  // Of 16 bytes. All start as zeros.
  ATTENTILE_HOST_DEVICE int64_t chunks() const {
    const int64_t words = is_exact_ ? keys_ * (2 * kIndexChannels + 1) + 1 : keys_ * kIndexChannels;
    return ceil_div<int64_t>(words, 4);
  }

  ATTENTILE_DEVICE void clear(int64_t chunk) const {
    static_cast<tile::Chunk*>(memory_)[chunk] = {};
  }

  // Finite magnitudes are ordered as their bits are.
  ATTENTILE_DEVICE void raise_bound(float magnitude) const {
    ptx::atomic_max(&bound(), ptx::bits_of(magnitude));
  }

  // A quad adds one row of `terms`, times `factor`.
  ATTENTILE_DEVICE void add(int32_t key, tile::Accumulator<kIndexChannels>& terms, int row,
                            float factor) const {
    if (!is_exact_) {
      float* sums = floats(key) + tile::first_column();
      ATTENTILE_UNROLL
      for (int slot = 0; slot < terms.kSlots; slot += 2) {
        ptx::add_pair(sums + tile::slot_offset(slot), terms.at(row, slot) * factor,
                      terms.at(row, slot + 1) * factor);
      }
      return;
    }
    const float inverse = binade().inverse;
    bool spoils = false;
    ATTENTILE_UNROLL
    for (int slot = 0; slot < terms.kSlots; ++slot) {
      const float units = terms.at(row, slot) * factor * inverse * units_in_binade_;
      const bool fits = ptx::abs(units) < 0x1p62F;
      spoils |= !fits;
      ptx::atomic_add(integers(key) + 4 * slot + tile::lane_in_quad(),
                      static_cast<uint64_t>(static_cast<int64_t>(fits ? units : 0)));
    }
    if (spoils) ptx::atomic_or(&spoiled(key), 1);
  }

  ATTENTILE_DEVICE float total(int32_t key, int channel) const {
    if (!is_exact_) return floats(key)[channel];
    if (spoiled(key) != 0) return std::numeric_limits<float>::quiet_NaN();
    const int slot = channel / 8 * 2 + channel % 2;
    const auto units = static_cast<int64_t>(integers(key)[4 * slot + channel % 8 / 2]);
    return static_cast<float>(units) * Binade::of(units_in_binade_).inverse * binade().power;
  }

 private:
  ATTENTILE_DEVICE float* floats(int64_t key) const {
    return static_cast<float*>(memory_) + key * kIndexChannels;
  }
  // Each slot has a quad's lanes side by side, so that one addition of theirs fills a sector.
  ATTENTILE_DEVICE uint64_t* integers(int64_t key) const {
    return static_cast<uint64_t*>(memory_) + key * kIndexChannels;
  }
  // Whether the key has had a term that is not finite.
  ATTENTILE_DEVICE uint32_t& spoiled(int64_t key) const {
    return reinterpret_cast<uint32_t*>(integers(keys_))[key];
  }
  ATTENTILE_DEVICE uint32_t& bound() const { return spoiled(keys_); }
  ATTENTILE_DEVICE Binade binade() const { return Binade::of(ptx::float_of(bound())); }

  void* memory_;
  int64_t keys_;
  bool is_exact_;
  float units_in_binade_;
};

struct KeySumCall {
  LossCall call;
  KeySumMemory sums;
};

// A block takes one token, and a thread one channel.
template <class Element>
ATTENTILE_KERNEL(kIndexChannels)
void bound_key_terms(const ATTENTILE_GRID_CONSTANT KeySumCall params) {
  const LossCall& call = params.call;
  const int32_t token = block_token(call);
  if (trimmed(call.keys(token)).entries == 0) return;
  const float* weights = row_at<float>(call.tensors.index_weights, token);
  float sum = 0;
  for (int32_t head = 0; head < call.index_heads; ++head) {
    const Element query = row_at<Element>(call.tensors.index_q, token, head)[ptx::thread_index()];
    sum += ptx::abs(weights[head] * ptx::to_float(query));
  }
  const float bound = sum * ptx::abs(call.gradients.d_loss[token]);
  const float largest = across_lanes(bound < kInfinity ? bound : 0, 1, greater<float>);
  if (ptx::lane_index() == 0) params.sums.raise_bound(largest);
}

template <class Element>
ATTENTILE_KERNEL(kThreads)
void round_key_sums(const ATTENTILE_GRID_CONSTANT KeySumCall params) {
  constexpr int kPairs = kIndexChannels / 2;
  const int64_t pairs = int64_t{params.call.ranges.keys} * kPairs;
  ptx::wait_for_previous_kernel();
  for (int64_t pair = grid_thread(); pair < pairs; pair += grid_threads()) {
    const auto key = static_cast<int32_t>(pair / kPairs);
    const int channel = static_cast<int>(pair % kPairs) * 2;
    *reinterpret_cast<uint32_t*>(row_at<Element>(params.call.gradients.d_index_k, key) + channel) =
        ptx::pack<Element>(params.sums.total(key, channel), params.sums.total(key, channel + 1));
  }
}

}  // namespace attentile::gpu::portable
