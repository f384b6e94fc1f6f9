// How a block pools V4's entries, forward and backward. A warp holds one strip of one entry.
//
//   ratio 4    A warp takes all eight members, and a block has every strip of its entries.
//   ratio 128  A warp takes a slice of the members, and a block has one strip of its entries. The
//              blocks of a cluster have the other strips, so that a lone entry is not left to one
//              multiprocessor. Without clusters, it is as for ratio 4.
//
// The order of the arithmetic is fixed by the members' numbers alone.
#pragma once

#include <cfloat>
#include <cstdint>

#include "core/compress.h"
#include "gpu/device.h"
#include "portable/octet.h"
#include "portable/strip.h"
#include "ptx/math.h"
#include "ptx/remote.h"
#include "ptx/thread.h"

namespace attentile::gpu::portable {

inline constexpr int kPoolWarps = 8;
inline constexpr int kPoolThreads = kPoolWarps * kWarpLanes;
// A warp asks for this many members at once. They are tokens of one group.
inline constexpr int kRoundMembers = kOverlappingRatio;

struct PoolTiling {
  int32_t strips;
  int32_t slices;
  int32_t slice_members;
  Divisor entry_warps;
  Divisor cluster_blocks;

  PoolTiling(const Pooling& pooling, int heavy_slices, attentile_backend backend)
      : strips(pooling.head_dim / kStripChannels),
        slices(pooling.overlaps() || !is_hopper(backend) ? 1 : heavy_slices),
        slice_members(pooling.members() / slices),
        entry_warps(slices == 1 ? strips : slices),
        cluster_blocks(slices == 1 ? 1 : strips) {}

  int32_t tile_entries() const { return kPoolWarps / entry_warps.value(); }
};

// What a warp does in each tile of its cluster.
struct PoolRole {
  int warp;
  int cluster;
  int entry;       // within the tile
  int first_warp;  // of that entry
  int strip;
  Range members;

  ATTENTILE_DEVICE explicit PoolRole(const PoolTiling& tiling)
      : warp(ptx::shuffle(ptx::thread_index() / kWarpLanes, 0)),
        cluster(tiling.cluster_blocks.quotient(ptx::block_index())),
        entry(tiling.entry_warps.quotient(warp)),
        first_warp(entry * tiling.entry_warps.value()),
        strip(tiling.slices == 1 ? warp - first_warp
                                 : tiling.cluster_blocks.remainder(ptx::block_index())),
        members{tiling.slices == 1 ? 0 : (warp - first_warp) * tiling.slice_members, 0} {
    members.end = members.begin + tiling.slice_members;
  }
};

// What a round's members hold in the lane's channels.
template <class Element>
class Round {
 public:
  ATTENTILE_DEVICE Round(const CompressMap& map, const NewTokens& tokens, int32_t entry,
                         int first_member, int strip, Reads reads) {
    const Pooling& pooling = map.pooling();
    const CompressTensors& tensors = map.tensors();
    const int32_t position = pooling.position(entry, first_member);
    const int column = pooling.column(first_member) + quad_channel(strip);
    if (position >= tokens.positions.begin) {
      const auto [content, gate] = map.new_rows<Element>(tokens, position);
      ATTENTILE_UNROLL
      for (int i = 0; i < kRoundMembers; ++i) {
        gate_[i].load(gate + column + i * tensors.gate.strides.token, reads);
        content_[i].load(content + column + i * tensors.content.strides.token, reads);
      }
    } else {
      ATTENTILE_UNROLL
      for (int i = 0; i < kRoundMembers; ++i) {
        const auto [content, gate] = map.rows<Element>(tokens, position + i);
        gate_[i].load(gate + column);
        content_[i].load(content + column);
      }
    }
    const float* bias = tensors.position_bias + pooling.bias_offset(first_member);
    ATTENTILE_UNROLL
    for (int i = 0; i < kRoundMembers; ++i) {
      bias_[i].load(bias + quad_channel(strip) + i * pooling.width());
    }
  }

  ATTENTILE_DEVICE float content(int member, int i) const {
    return content_[member].values().at[i];
  }
  ATTENTILE_DEVICE float logit(int member, int i) const {
    return gate_[member].values().at[i] + bias_[member].values().at[i];
  }

 private:
  LoadedQuad<Element> content_[kRoundMembers];
  LoadedQuad<Element> gate_[kRoundMembers];
  LoadedQuad<float> bias_[kRoundMembers];
};

// Subtracting first keeps huge logits exact.
ATTENTILE_DEVICE float weight_under(float largest, float logit) {
  return ptx::exp2((logit - largest) * kLog2E);
}

// A running softmax for each of the lane's channels.
struct Pool {
  // Not minus infinity, so that gates of minus infinity weigh nothing even if all are.
  Quad largest{-FLT_MAX, -FLT_MAX, -FLT_MAX, -FLT_MAX};
  Quad sum{};
  Quad weighted{};

  template <class Element>
  ATTENTILE_DEVICE void add(const Round<Element>& round) {
    ATTENTILE_UNROLL
    for (int i = 0; i < kQuadChannels; ++i) {
      float top = largest.at[i];
      ATTENTILE_UNROLL
      for (int member = 0; member < kRoundMembers; ++member) {
        top = ptx::max(top, round.logit(member, i));
      }
      raise(i, top);
      ATTENTILE_UNROLL
      for (int member = 0; member < kRoundMembers; ++member) {
        const float weight = weight_under(top, round.logit(member, i));
        sum.at[i] += weight;
        weighted.at[i] = ptx::fma(weight, round.content(member, i), weighted.at[i]);
      }
    }
  }

  ATTENTILE_DEVICE void add(const Pool& other) {
    ATTENTILE_UNROLL
    for (int i = 0; i < kQuadChannels; ++i) {
      raise(i, ptx::max(largest.at[i], other.largest.at[i]));
      const float weight = weight_under(largest.at[i], other.largest.at[i]);
      sum.at[i] = ptx::fma(weight, other.sum.at[i], sum.at[i]);
      weighted.at[i] = ptx::fma(weight, other.weighted.at[i], weighted.at[i]);
    }
  }

  // A sum is at least 1, unless nothing has any weight.
  ATTENTILE_DEVICE Quad inverse_sums() const {
    return quad_of([&](int i) { return ptx::reciprocal(ptx::max(sum.at[i], 1)); });
  }

  ATTENTILE_DEVICE Quad means() const {
    const Quad inverses = inverse_sums();
    return quad_of([&](int i) { return weighted.at[i] * inverses.at[i]; });
  }

 private:
  ATTENTILE_DEVICE void raise(int i, float top) {
    const float factor = weight_under(top, largest.at[i]);
    largest.at[i] = top;
    sum.at[i] *= factor;
    weighted.at[i] *= factor;
  }
};

// The warp's own members of the entry.
template <class Element>
ATTENTILE_DEVICE Pool pool_members(const CompressMap& map, const PoolRole& role,
                                   const NewTokens& tokens, int32_t entry, Reads reads) {
  Pool pool;
  ATTENTILE_NO_UNROLL
  for (int member = greater(role.members.begin, map.pooling().first_member(entry));
       member < role.members.end; member += kRoundMembers) {
    pool.add(Round<Element>(map, tokens, entry, member, role.strip, reads));
  }
  return pool;
}

// Shared memory through which an entry's warps meet. All of a cluster's threads call each function,
// and a sync_block lies between two calls of the same one.
class PoolExchange {
 public:
  ATTENTILE_DEVICE Pool merge_slices(const PoolTiling& tiling, const PoolRole& role,
                                     const Pool& own) {
    if (tiling.slices == 1) return own;
    pools_[role.warp][lane_in_warp()] = own;
    ptx::sync_block();
    Pool all = pools_[role.first_warp][lane_in_warp()];
    ATTENTILE_NO_UNROLL
    for (int slice = 1; slice < tiling.slices; ++slice) {
      all.add(pools_[role.first_warp + slice][lane_in_warp()]);
    }
    return all;
  }

  template <int kCount>
  ATTENTILE_DEVICE void add_strips(const PoolTiling& tiling, const PoolRole& role,
                                   float (&sums)[kCount]) {
    if (tiling.strips == 1) return;
    const bool is_clustered = tiling.slices > 1;
    ATTENTILE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (lane_in_warp() == 0) sums_[i][role.warp] = ptx::bits_of(sums[i]);
    }
    is_clustered ? ptx::share_with_cluster() : ptx::sync_block();
    ATTENTILE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      sums[i] = 0;
      ATTENTILE_UNROLL
      for (int strip = 0; strip < kMostStrips; ++strip) {
        sums[i] += ptx::float_of(is_clustered ? ptx::load_remote(sums_[i][role.warp], strip)
                                              : sums_[i][role.first_warp + strip]);
      }
    }
    // No block leaves, or writes again, while another still reads it.
    if (is_clustered) ptx::sync_cluster();
  }

 private:
  Pool pools_[kPoolWarps][kWarpLanes];
  uint32_t sums_[2][kPoolWarps];
};

ATTENTILE_DEVICE void report(const CompressMap& map, uint32_t errors) {
  uint32_t* flag = map.tensors().error_flag;
  if (errors != 0 && flag != nullptr) ptx::atomic_or(flag, errors);
}

inline Status check_input_layouts(const CompressProblem& problem, const CompressTensors& tensors) {
  const attentile_dtype dtype = problem.dtype;
  ATTENTILE_TRY(check_row_alignment("content", tensors.content, dtype));
  ATTENTILE_TRY(check_row_alignment("gate", tensors.gate, dtype));
  ATTENTILE_TRY(
      check_row_alignment("position_bias", attentile_input{tensors.position_bias, {}}, dtype));
  ATTENTILE_TRY(
      check_row_alignment("norm_weight", attentile_input{tensors.norm_weight, {}}, dtype));
  return check_row_alignment("rotary_table", tensors.rotary_table, problem.rotary_dtype);
}

}  // namespace attentile::gpu::portable
