// What the host knows of the backward kernels: their shapes, their parameters, and how to start
// one.
#pragma once

#include <cstdint>

#include "core/dropout.h"
#include "core/mask_summary.h"
#include "core/schedule.h"
#include "core/score.h"
#include "gpu/backward_support.h"
#include "gpu/device.h"
#include "gpu/mask_tiles.h"
#include "gpu/prepare.h"
#include "gpu/tile_choice.h"
#include "ptx/host_types.h"

namespace attentile::gpu {

// The gradients that one kernel makes.
enum class Makes : uint8_t { kQueries, kKeys, kValues, kKeysAndValues, kAll };

constexpr RowAxis row_axis(Makes makes) {
  return makes == Makes::kQueries ? RowAxis::kQueries : RowAxis::kKeys;
}

// One row of kernels.cmake.
struct BackwardShape {
  TileShape tile;
  int row_stages;
  int column_stages;
  Makes makes;

  // On Hopper, these load O with dO, which spares a pass over both. Wider heads have no room for
  // it.
  constexpr bool finds_statistics() const {
    return makes == Makes::kQueries && !tile.general && tile.value_dim == 64;
  }
};

// A side's two tensors: (Q, dO) or (K, V).
struct SideMaps {
  ptx::TensorMap scoring;  // head_dim wide; the two sides' product is the scores
  ptx::TensorMap mixing;   // value_dim wide; the two sides' product is the weights' gradient
};

// The same, for the portable kernels.
struct SideInputs {
  RowInput scoring;
  RowInput mixing;
};

struct BackwardParams {
  SideMaps rows;
  SideMaps columns;
  ptx::TensorMap out_map;  // like the rows', for a kernel that finds their statistics
  RowOutput d_scoring;     // dQ or dK
  RowOutput d_values;
  BackwardRows queries;
  int32_t group;  // query heads to a work's head, where the rows are keys
  Divisor parts;  // such heads to a key head
  Schedule schedule;
  Score score;
  Dropout dropout;
  MaskSummary mask_summary;
  CustomMask custom_mask;
  MaskTiles mask_tiles;
  SideInputs query_inputs;
  SideInputs key_inputs;
  attentile_output lse;
  attentile_input d_lse;
};

struct BackwardKernel {
  const char* name;
  BackwardShape shape;
  // Fills in the launch's threads and shared memory.
  Status (*launch)(ptx::Launch launch, const BackwardParams& params);
  Footprint footprint;
};

}  // namespace attentile::gpu
