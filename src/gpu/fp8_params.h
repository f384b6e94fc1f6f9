// What the host knows of the 8-bit kernels: their shapes, their parameters, and how to start one.
#pragma once

#include <cstdint>

#include "core/fp8.h"
#include "core/problem.h"
#include "core/schedule.h"
#include "core/score.h"
#include "gpu/device.h"
#include "gpu/fp8_images.h"
#include "gpu/mask_tiles.h"
#include "gpu/tile_choice.h"
#include "ptx/host_types.h"

namespace attentile::gpu {

// One row of kernels.cmake.
struct Fp8Shape {
  TileShape tile;  // its type is that of the stored Q and K
  int q_stages;
  int kv_stages;
  bool repairs;

  constexpr ImageShape images() const { return {tile.head_dim, tile.rows, tile.columns, repairs}; }
};

// The schedule's last works, which two blocks share (fp8_relay.h).
struct Relays {
  int32_t count;
  uint32_t* signals;  // for each, how many warps have stored their part of its baton
  float* batons;

  // Of a consumer thread: its totals, and four more for their state.
  static constexpr int baton_floats(int width) { return width / 2 + 4; }
};

struct Fp8Params {
  Images images;
  Schedule schedule;
  Relays relays;
  uint32_t key_bytes;     // of a key image: its terms are left out if there are none
  Divisor blocks_in_sum;  // whose products the tensor cores add up on their own
  WeightRange range;
  bool bit_exp;
  bool diagonal_first;
  float repair_tau;
  Score score;  // for its sinks
  attentile_input v_scale;
  attentile_input out_scale;
  attentile_output out;
  attentile_output lse;
  attentile_dtype out_dtype;
  int32_t value_dim;
  CustomMask custom_mask;
  MaskTiles mask_tiles;
};

struct Fp8Kernel {
  const char* name;
  Fp8Shape shape;
  // Fills in the launch's threads and shared memory.
  Status (*launch)(ptx::Launch launch, const Fp8Params& params);
  Footprint footprint;
};

}  // namespace attentile::gpu
