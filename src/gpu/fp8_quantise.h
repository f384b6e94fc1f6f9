// The kernels that run before the 8-bit attention kernel, and make its images (fp8_images.h).
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "core/quantisation.h"
#include "core/schedule.h"
#include "core/score.h"
#include "core/sequence.h"
#include "core/status.h"
#include "gpu/fp8_images.h"
#include "gpu/fp8_params.h"
#include "ptx/host_types.h"

namespace attentile::gpu {

// One channel over some keys.
struct ChannelTally {
  ChannelSums sums;
  int32_t live_keys = 0;

  ATTENTILE_HOST_DEVICE void add(const ChannelTally& other) {
    sums.add(other.sums);
    live_keys += other.live_keys;
  }
};

// One side's tiles, and how many blocks of threads share them.
struct SideTiles {
  Schedule schedule;  // whose rows are that side's tokens
  int32_t blocks;
};

struct QuantiseParams {
  Images images;
  SideTiles queries;
  SideTiles keys;
  Lengths key_lengths;
  int32_t batch;
  int32_t head_dim;
  int32_t value_dim;
  attentile_dtype dtype;  // of q, k and v. FP8 is only rearranged
  attentile_input q;
  attentile_input k;
  attentile_input v;
  attentile_input q_scale;
  attentile_input k_scale;
  Score score;
  bool int8_dots;
  bool smooth_v;
  bool needs_lse_shift;
  ChannelTally* tallies;  // a width's for each key slot
  Relays relays;          // whose signals are cleared
};

// Two launches: the tallies of each block of keys, and from them images.channels.
Status launch_channel_scales(ptx::Launch launch, const QuantiseParams& params);

Status launch_images(ptx::Launch launch, const QuantiseParams& params);

}  // namespace attentile::gpu
