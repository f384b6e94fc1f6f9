// The loss's target: the logarithm of each key's probabilities, summed over the main heads.
//
// A block of 4 or 8 warps takes one token. Each warp keeps 16 heads' queries in registers, and
// multiplies every key by them, 32 keys a step. Keys are the rows, so a key's heads lie in one
// quad. The warps' sums meet in shared memory. Each byte read from there serves 16 heads, which
// bounds the kernel at about half the tensor cores' rate.
#pragma once

#include <cstdint>

#include "core/cache_formats.h"
#include "core/indexer_loss.h"
#include "portable/loss_walk.h"
#include "ptx/math.h"
#include "ptx/matrix.h"
#include "ptx/thread.h"
#include "tile/registers.h"
#include "tile/softmax.h"
#include "tile/warp_product.h"

namespace attentile::gpu::portable {

inline constexpr int kTargetWarps = 8;
inline constexpr int kTargetKeys = 32;
inline constexpr int kTargetWidth = kLatentChannels + kRopeChannels;
inline constexpr int kWarpHeads = 16;

ATTENTILE_HOST_DEVICE constexpr int target_warps(int32_t heads) {
  return heads > kLossWarps * kWarpHeads ? kTargetWarps : kLossWarps;
}

template <class Element>
struct TargetShared {
  KeyStages<Element, kTargetKeys, kTargetWidth> stages;
  float log_masses[kTargetWarps][kTargetKeys];
};

// A thread's part of a step's products: four keys by four heads.
struct TargetDots {
  static constexpr int kKeys = kTargetKeys / 8;
  static constexpr int kHeads = kWarpHeads / 4;

  tile::Accumulator<kWarpHeads> sixteens[kKeys / 2];

  ATTENTILE_DEVICE float& at(int key, int head) { return sixteens[key / 2].at(key % 2, head); }
};

template <class Element>
class TargetWarp {
 public:
  using Tile = tile::SharedTile<Element, kTargetKeys, kTargetWidth>;
  using Math = tile::FastMath;

  ATTENTILE_DEVICE TargetWarp(const LossCall& call, int32_t first_head)
      : call_(call), heads_{first_head, call.heads} {
    load_heads(queries_, call.tensors.q, block_token(call), heads_, call.head_dim);
  }

  ATTENTILE_DEVICE void read_normalisers() {
    ATTENTILE_UNROLL
    for (int head = 0; head < TargetDots::kHeads; ++head) {
      pivots_[head] = 0;
      offsets_[head] = call_.given_lse(block_token(call_), head_at(head));
    }
  }

  // Without a given LSE, a first walk over the keys finds their own.
  template <class Walk>
  ATTENTILE_DEVICE void find_normalisers(Walk walk) {
    float sums[TargetDots::kHeads] = {};
    const auto raise = [&](int head, float top) {
      sums[head] *= weight(pivots_[head], top);
      pivots_[head] = top;
    };
    ATTENTILE_UNROLL
    for (float& pivot : pivots_) pivot = -kInfinity;
    walk([&](Tile& keys, const int32_t* numbers, int32_t /*first*/) {
      TargetDots dots = multiply(keys);
      ATTENTILE_UNROLL
      for (int head = 0; head < TargetDots::kHeads; ++head) {
        float top = pivots_[head];
        ATTENTILE_UNROLL
        for (int key = 0; key < TargetDots::kKeys; ++key) {
          if (numbers[warp_row(key)] < 0) dots.at(key, head) = -kInfinity;
          top = ptx::max(top, dots.at(key, head));
        }
        raise(head, top);
        ATTENTILE_UNROLL
        for (int key = 0; key < TargetDots::kKeys; ++key) {
          sums[head] += weight(dots.at(key, head), top);
        }
      }
    });
    ATTENTILE_UNROLL
    for (int head = 0; head < TargetDots::kHeads; ++head) {
      raise(head, across_lanes(pivots_[head], 4, greater<float>));
      const float sum = across_lanes(sums[head], 4, [](float a, float b) { return a + b; });
      offsets_[head] = head_at(head) < heads_.end ? Math::log(sum) : kInfinity;
    }
  }

  // Of this warp's heads.
  ATTENTILE_DEVICE void write_log_masses(Tile& keys, float* log_masses) {
    TargetDots dots = multiply(keys);
    ATTENTILE_UNROLL
    for (int key = 0; key < TargetDots::kKeys; ++key) {
      float top = -kInfinity;
      ATTENTILE_UNROLL
      for (int head = 0; head < TargetDots::kHeads; ++head) {
        float& term = dots.at(key, head);
        term = (term - pivots_[head]) * call_.scale - offsets_[head];
        top = ptx::max(top, term);
      }
      const float pivot = pivot_of(tile::quad_max(top));
      float sum = 0;
      ATTENTILE_UNROLL
      for (int head = 0; head < TargetDots::kHeads; ++head) {
        sum += Math::exp(dots.at(key, head) - pivot);
      }
      const float log_mass = pivot + Math::log(tile::quad_sum(sum));
      if (tile::lane_in_quad() == 0) log_masses[warp_row(key)] = log_mass;
    }
  }

 private:
  ATTENTILE_DEVICE int32_t head_at(int slot) const {
    return heads_.begin + tile::first_column() + tile::slot_offset(slot);
  }

  ATTENTILE_DEVICE float weight(float dot, float top) const {
    return Math::exp((dot - pivot_of(top)) * call_.scale);
  }

  template <int kBegin, int kEnd>
  ATTENTILE_DEVICE void add_channels(TargetDots& dots, Tile& keys) const {
    const int lane = ptx::lane_index();
    ATTENTILE_UNROLL
    for (int step = kBegin / 16; step < kEnd / 16; ++step) {
      const uint32_t (&heads)[4] = queries_.words[step];
      ATTENTILE_UNROLL
      for (int i = 0; i < kTargetKeys / 16; ++i) {
        uint32_t rows[4];
        ptx::load_matrices(rows, keys.chunk(lane % 16, 2 * step + lane / 16) + 8 * 16 * i);
        tile::add_product<Element>(dots.sixteens[i], 0, rows, heads[0], heads[2]);
        tile::add_product<Element>(dots.sixteens[i], 1, rows, heads[1], heads[3]);
      }
    }
  }

  ATTENTILE_DEVICE TargetDots multiply(Tile& keys) const {
    TargetDots dots{};
    if (heads_.empty()) return dots;
    add_channels<0, kLatentChannels>(dots, keys);
    if (call_.head_dim == kTargetWidth) add_channels<kLatentChannels, kTargetWidth>(dots, keys);
    return dots;
  }

  const LossCall& call_;
  Range heads_;  // the first 16 are this warp's
  tile::Operand<Element, kTargetWidth> queries_;
  // A head's log probability of a key is (dot - pivot) * scale - offset.
  float pivots_[TargetDots::kHeads];
  float offsets_[TargetDots::kHeads];
};

// Adds the warps' masses of one key to those of earlier heads.
ATTENTILE_DEVICE float join_masses(float earlier, const float (*log_masses)[kTargetKeys], int warps,
                                   int key) {
  float terms[kTargetWarps];
  float top = earlier;
  ATTENTILE_UNROLL
  for (int warp = 0; warp < kTargetWarps; ++warp) {
    terms[warp] = warp < warps ? log_masses[warp][key] : -kInfinity;
    top = ptx::max(top, terms[warp]);
  }
  const float pivot = pivot_of(top);
  float sum = tile::FastMath::exp(earlier - pivot);
  ATTENTILE_UNROLL
  for (const float term : terms) sum += tile::FastMath::exp(term - pivot);
  return pivot + tile::FastMath::log(sum);
}

template <class Element>
ATTENTILE_KERNEL(kTargetWarps* tile::kWarpThreads)
void find_log_masses(const ATTENTILE_GRID_CONSTANT LossCall call) {
  auto& shared = ptx::shared_storage<TargetShared<Element>>();
  const TokenKeys keys = trimmed(call.keys(block_token(call)));
  if (keys.entries == 0) return;
  const int warps = target_warps(call.heads);
  const int warp = tile::warp_index();
  const auto walk = [&](auto visit) {
    shared.stages.walk(keys, call.tensors.k, call.head_dim, visit);
  };
  ATTENTILE_NO_UNROLL
  for (int32_t first_head = 0; first_head < call.heads; first_head += warps * kWarpHeads) {
    TargetWarp<Element> own(call, first_head + warp * kWarpHeads);
    if (call.tensors.lse.data != nullptr) {
      own.read_normalisers();
    } else {
      own.find_normalisers(walk);
    }
    walk([&](auto& tile, const int32_t* /*numbers*/, int32_t first) {
      own.write_log_masses(tile, shared.log_masses[warp]);
      ptx::sync_block();
      const int key = ptx::lane_index();
      if (warp != warps - 1 || first + key >= keys.entries) return;
      float& total = call.log_masses.of(block_token(call))[first + key];
      total = join_masses(first_head == 0 ? -kInfinity : total, shared.log_masses, warps, key);
    });
  }
}

}  // namespace attentile::gpu::portable
