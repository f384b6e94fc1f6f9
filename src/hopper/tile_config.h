// How a persistent block divides into one producer warpgroup and a consumer for each 64 rows.
#pragma once

#include "core/numeric.h"
#include "gpu/shape_types.h"
#include "gpu/tile_choice.h"
#include "tile/registers.h"

namespace attentile::gpu::hopper {

// `Row::kShape.tile` is a TileShape.
template <class Row, bool kBusyProducer = Row::kShape.tile.general>
struct TileConfig {
  using Element = ElementOf<Row::kShape.tile.dtype>;
  static constexpr int kHeadDim = Row::kShape.tile.head_dim;
  static constexpr int kValueDim = Row::kShape.tile.value_dim;
  static constexpr int kRows = Row::kShape.tile.rows;
  static constexpr int kColumns = Row::kShape.tile.columns;
  static constexpr bool kGeneral = Row::kShape.tile.general;
  static constexpr bool kCustom = Row::kShape.tile.custom;
  static constexpr bool kMayBeCustom = kCustom || kGeneral;

  static constexpr int kConsumers = greater(kRows / tile::kWarpgroupRows, 2);  // 64 rows are shared
  static constexpr int kConsumerWarps = 4 * kConsumers;
  static constexpr int kThreads = (1 + kConsumers) * tile::kWarpgroupThreads;
  static_assert(kConsumers == 2 || kConsumers == 3);
  static constexpr int kProducerRegisters = kConsumers > 2 ? 32 : (kBusyProducer ? 40 : 24);
  // The block starts with all of the 65536 registers that its threads can share in eights.
  static constexpr int kConsumerRegisters =
      (65536 / kThreads / 8 * 8 * (1 + kConsumers) - kProducerRegisters) / kConsumers / 8 * 8;
};

}  // namespace attentile::gpu::hopper
