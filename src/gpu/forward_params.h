// What the host knows of the forward kernels: their shapes, their parameters, and how to start one.
#pragma once

#include <cstdint>

#include "core/dropout.h"
#include "core/key_source.h"
#include "core/mask_summary.h"
#include "core/problem.h"
#include "core/schedule.h"
#include "core/score.h"
#include "gpu/device.h"
#include "gpu/mask_tiles.h"
#include "gpu/prepare.h"
#include "gpu/tile_choice.h"
#include "ptx/host_types.h"

namespace attentile::gpu {

// One row of kernels.cmake.
struct ForwardShape {
  TileShape tile;
  int q_stages;
  int kv_stages;
  bool q_in_registers;
  bool gathers;  // K and V come row by row, from pages or in FP8, and not by TMA
};

// K and V, for the kernels that do not use TMA.
struct GatheredCache {
  attentile_input k;
  attentile_input v;
  attentile_input k_scale;
  attentile_input v_scale;
  PageTable pages;
  int32_t k_row_bytes;
  int32_t v_row_bytes;
  bool is_fp8;  // only in general kernels
  uint32_t* error_flag;
};

struct ForwardParams {
  ptx::TensorMap q;
  ptx::TensorMap k;
  ptx::TensorMap v;
  attentile_output out;
  attentile_output lse;
  int32_t value_dim;
  Schedule schedule;
  SoftmaxScale softmax_scale;
  Score score;
  Dropout dropout;
  MaskSummary mask_summary;
  GatheredCache cache;
  CustomMask custom_mask;
  MaskTiles mask_tiles;
  RowInput queries;  // in place of the map, for the portable kernels
};

struct ForwardKernel {
  const char* name;
  ForwardShape shape;
  // Fills in the launch's threads and shared memory.
  Status (*launch)(ptx::Launch launch, const ForwardParams& params);
  Footprint footprint;
};

}  // namespace attentile::gpu
