// The forward kernel's compile-time configuration and its shared memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/schedule.h"
#include "gpu/block.h"
#include "gpu/forward_params.h"
#include "gpu/work_queue.h"
#include "hopper/tile_config.h"
#include "ptx/mbarrier.h"
#include "tile/pipeline.h"
#include "tile/registers.h"
#include "tile/shared.h"

namespace attentile::gpu::hopper {

// `Row::kShape` is a ForwardShape.
template <class Row>
struct ForwardConfig
    : TileConfig<Row, Row::kShape.tile.general || Row::kShape.tile.custom || Row::kShape.gathers> {
  static constexpr int kKeys = Row::kShape.tile.columns;
  static constexpr int kQStages = Row::kShape.q_stages;
  static constexpr int kKvStages = Row::kShape.kv_stages;
  static constexpr bool kQInRegisters = Row::kShape.q_in_registers;
  static_assert(!kQInRegisters || kKeys != Row::kShape.tile.head_dim,
                "ptxas 13.0 can give two register operands of one shape the same registers");

  static constexpr bool kGathers = Row::kShape.gathers;
  static constexpr bool kMayBeCustom = TileConfig<Row>::kMayBeCustom && !kGathers;
  static constexpr int kLoaderWarps = kGathers ? 3 : 2;
  // Of a block, the keys that one warp gathers. The last warp may have fewer.
  static constexpr int kLoaderKeys = round_up(ceil_div(kKeys, kLoaderWarps), 8);

  // A short P·V ends soon after Q·Kᵀ. Waiting for it frees the weights' registers, so that rounding
  // runs in the shadow of the exponentials, and the scores outlive both: see OnlineSoftmax::weigh.
  static constexpr bool kShortOutputProduct = kKeys * Row::kShape.tile.value_dim <= 128 * 96;
};

struct alignas(16) PostedWork : Work {
  int64_t out_offset;  // of row 0
};

struct GatheredWork : PostedWork {
  Range seen_keys;  // by any row; the others' pages may have been freed
  float k_scale;
  float v_scale;
};

// Where a row lies, from row 0 of any tile.
struct alignas(16) PlacedRow : RowIndex {
  int64_t out_offset;
};

template <class Config>
struct ForwardShared {
  using Element = typename Config::Element;
  using QTile = tile::SharedTile<Element, Config::kRows, Config::kHeadDim>;
  using Posted = std::conditional_t<Config::kGathers, GatheredWork, PostedWork>;

  static_assert(Config::kQStages + 3 <= kWorkSlots);

  QTile q[Config::kQStages];
  tile::SharedTile<Element, Config::kKeys, Config::kHeadDim> k[Config::kKvStages];
  tile::SharedTile<Element, Config::kKeys, Config::kValueDim> v[Config::kKvStages];
  PlacedRow rows[Config::kRows];
  Posted works[kWorkSlots];
  Block blocks[Config::kKvStages];
  // The compiler would hold these parameters in registers throughout. Read from here, it cannot.
  [[no_unique_address]] Optional<Config::kGeneral, Score> score;
  [[no_unique_address]] Optional<Config::kGeneral, Dropout> dropout;

  tile::Pipeline<1> work_pipeline;
  tile::Pipeline<Config::kQStages> q_pipeline;
  tile::Pipeline<Config::kKvStages> k_pipeline;
  tile::Pipeline<Config::kKvStages> v_pipeline;
  ptx::Mbarrier v_landed;  // for blocks whose dead keys are zeroed before the consumers see them
  // A bit for each gathered key whose page is outside the pool.
  uint32_t lost_keys[Config::kKvStages][Config::kLoaderWarps];

  ATTENTILE_DEVICE void init_barriers() {
    // Every thread that gathers arrives, and on K each such warp once more.
    constexpr int kLoaders = Config::kLoaderWarps * tile::kWarpThreads;
    work_pipeline.init(Config::kLoaderWarps);
    q_pipeline.init(Config::kConsumerWarps);
    k_pipeline.init(Config::kConsumerWarps, Config::kGathers ? kLoaders + Config::kLoaderWarps : 1);
    v_pipeline.init(Config::kConsumerWarps, Config::kGathers ? kLoaders : 1);
    ptx::mbarrier_init(v_landed, 1);
    ptx::fence_mbarrier_init();
  }
};

}  // namespace attentile::gpu::hopper
