// What the host knows of the decode kernels: their shapes, their parameters, and how to start one.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/key_source.h"
#include "core/problem.h"
#include "core/score.h"
#include "core/splitting.h"
#include "core/tree_mask.h"
#include "gpu/device.h"
#include "gpu/prepare.h"
#include "ptx/host_types.h"

namespace attentile::gpu {

// One row of kernels.cmake.
struct DecodeShape {
  attentile_dtype dtype;
  int width;  // of the values, and of the keys less a wide kernel's extra columns
  int rows;
  int keys;
  bool fp8;
};

// A wide kernel's keys have this many columns beyond its width.
inline constexpr int kExtraColumns = 64;

// Up to this many sequences, each block works the schedule out as fast as it could read one.
inline constexpr int kSelfScheduledBatch = 32;

// One thread reads this many parts at once, and a cluster has at most this many blocks.
inline constexpr int kReadsInFlight = 8;

// Rows of a tensor, or some of their columns. All of it counts bytes.
struct RowSource {
  const std::byte* data;
  Strides strides;
  int32_t row_bytes;

  ATTENTILE_HOST_DEVICE const std::byte* row(uint32_t slab, uint32_t token, uint32_t head) const {
    return data + offset_of(strides, slab, token, head);
  }
};

// The softmax of some of a row's keys: `sum` adds exp(logit - reference).
struct alignas(8) RowSums {
  float reference;
  float sum;
};

// Where finished rows go, and those of a part.
struct DecodeResults {
  attentile_output out;
  attentile_output lse;
  int32_t value_dim;
  Divisor row_fours;  // a row's groups of four columns
  attentile_input v_scale;
  const float* sinks;
  RowSums* part_sums;
  float* part_values;  // the weighted sums, value_dim for each row

  // Of a unit's groups of four columns, those that one of `count` tasks merges.
  ATTENTILE_HOST_DEVICE Range fraction(const Unit& unit, int32_t index, int32_t count) const {
    const int32_t all = unit.rows.size() * row_fours.value();
    const int32_t each = 2 * static_cast<int32_t>(ceil_div<uint32_t>(all / 2, count));
    return {index * each, lesser(index * each + each, all)};
  }
};

// A unit that the ends of shares have cut. The holder of each part leaves one, for a block that
// then merges as large a fraction of the unit.
struct alignas(16) CutUnit {
  Unit unit;
  PartRows parts;  // none: there is nothing to merge
  Range fours;
};

struct DecodeParams {
  ptx::TensorMap k_map;
  ptx::TensorMap second_map;  // of v, or of the extra columns where the values are the keys
  int32_t run_keys;           // of a box of those maps; 0: the pages are too small for TMA
  int32_t extra_column;       // where the extra columns start in their map
  ptx::Eviction eviction = ptx::Eviction::kNormal;
  Splitting splitting;
  const int32_t* schedule;  // where each sequence ends on the line; null for a small batch
  CutUnit* cut_units;  // for each block, the unit that it starts in, then the one that it ends in
  int32_t part_rows;   // of the workspace, for each of those
  uint32_t* error_flag;
  PageTable pages;
  RowSource q;
  RowSource k;
  RowSource v;
  RowSource q_extra;
  RowSource k_extra;
  bool values_are_keys;
  int32_t cluster_parts;  // above 1, each unit has a cluster of this size, which merges it too
  bool has_score_terms;
  bool scales_scores;  // or the softmax does, for nothing
  SoftmaxScale softmax_scale;
  attentile_input k_scale;
  TreeMask tree;
  Score score;
  DecodeResults results;
};

struct DecodeKernel {
  const char* name;
  DecodeShape shape;
  // Fills in the launch's threads and shared memory.
  Status (*launch)(ptx::Launch launch, const DecodeParams& params);
  Footprint footprint;
};

Status launch_line_schedule(ptx::Launch launch, const Splitting& splitting, int32_t* schedule);

struct MergeParams {
  Splitting splitting;
  const CutUnit* cut_units;  // null with fixed parts, whose units follow from the lengths
  int32_t task_rows;         // above 0, each fraction also has a part, with this many rows
  int32_t tasks;             // one for each of those, or `fractions` for each unit that may be cut
  Divisor fractions;
  Divisor sequence_units;
  bool clears_unused_rows;
  const int32_t* schedule;
  int32_t team_sequences;  // above 0, equal lengths would give each team this many whole ones
  DecodeResults results;
};

Status launch_merge_parts(ptx::Launch launch, attentile_dtype dtype, const MergeParams& params);

}  // namespace attentile::gpu
