// The decode kernel's compile-time configuration and its shared memory.
#pragma once

#include <cstdint>

#include "gpu/decode_keys.h"
#include "gpu/decode_params.h"
#include "gpu/decode_results.h"
#include "gpu/shape_types.h"
#include "gpu/warp_outputs.h"
#include "gpu/work_ring.h"
#include "tile/pipeline.h"
#include "tile/shared.h"
#include "tile/warp_product.h"

namespace attentile::gpu {

// `Row::kShape` is a DecodeShape.
template <class Row, bool kOnHopper>
struct NarrowConfig {
  static constexpr bool kHopper = kOnHopper;
  using Element = ElementOf<Row::kShape.dtype>;
  static constexpr bool kFp8 = Row::kShape.fp8;
  static constexpr int kWidth = Row::kShape.width;
  static constexpr int kKeys = Row::kShape.keys;
  static constexpr int kWarps = Row::kShape.rows / tile::kWarpRows;  // that consume
  static constexpr int kStepKeys = kKeys / kWarps;
  static constexpr int kStages = 3;
  static constexpr int kWords = kKeys / 32;  // of live bits
  // Without TMA, three cannot issue the copies fast enough. More than the ring's words could lap a
  // barrier.
  static constexpr int kLoaders = lesser(kHopper ? 3 : 4, (kStages * kWords));
  static constexpr int kFirstConsumer = 1 + kLoaders;
  static constexpr int kThreads = (kFirstConsumer + kWarps) * tile::kWarpThreads;
  static_assert(kStepKeys == 16 || kStepKeys == 32);
};

template <class Config>
struct DecodeShared {
  using Tile = tile::SharedTile<typename Config::Element, Config::kKeys,
                                Config::kFp8 ? Config::kWidth / 2 : Config::kWidth>;

  union Stage {
    Tile tiles[2];  // K and V
    WarpOutputs<Config::kWidth> outputs[Config::kWarps];
  };

  Stage stages[Config::kStages];
  LoadedKeys keys[Config::kStages][Config::kWords];
  RowSums sums[Config::kWarps][tile::kWarpRows];
  WorkRing ring;
  tile::Pipeline<Config::kStages> pipeline;
};

}  // namespace attentile::gpu
