// What the host knows of the backward kernels: their shapes, their parameters, and how to start
// one.
#pragma once

#include <cstdint>
#include <span>

#include "core/dropout.h"
#include "core/mask_summary.h"
#include "core/schedule.h"
#include "core/score.h"
#include "hopper/backward_support.h"
#include "hopper/mask_tiles.h"
#include "hopper/prepare.h"
#include "hopper/tile_choice.h"
#include "ptx/host_types.h"

namespace attentile::hopper {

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
};

// A side's two tensors: (Q, dO) or (K, V).
struct SideMaps {
  ptx::TensorMap scoring;  // head_dim wide; the two sides' product is the scores
  ptx::TensorMap mixing;   // value_dim wide; the two sides' product is the weights' gradient
};

struct BackwardParams {
  SideMaps rows;
  SideMaps columns;
  RowOutput d_scoring;  // dQ or dK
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
};

struct BackwardKernel {
  const char* name;
  BackwardShape shape;
  // Fills in the launch's threads and shared memory.
  Status (*launch)(ptx::Launch launch, const BackwardParams& params);
};

// The kernels in this build.
std::span<const BackwardKernel* const> backward_kernels();

}  // namespace attentile::hopper
