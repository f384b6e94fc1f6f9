// How a persistent block divides into one producer warpgroup and a consumer for each 64 rows.
#pragma once

#include <type_traits>

#include "core/numeric.h"
#include "hopper/tile_choice.h"
#include "tile/registers.h"

namespace attentile::hopper {

// `Row::kShape.tile` is a TileShape.
template <class Row, bool kBusyProducer = Row::kShape.tile.general>
struct TileConfig {
  using Element = std::conditional_t<Row::kShape.tile.dtype == ATTENTILE_DTYPE_BF16, Bf16, Fp16>;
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

struct Absent {};

template <bool kPresent, class T>
using Optional = std::conditional_t<kPresent, T, Absent>;

inline constexpr size_t kMostSharedBytes = size_t{227} * 1024;

}  // namespace attentile::hopper
