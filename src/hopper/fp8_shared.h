// The 8-bit kernel's compile-time configuration and its shared memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/quantisation.h"
#include "core/sequence.h"
#include "gpu/block.h"
#include "gpu/fp8_images.h"
#include "gpu/fp8_params.h"
#include "gpu/fp8_work.h"
#include "gpu/work_queue.h"
#include "hopper/fp8_relay.h"
#include "hopper/tile_config.h"
#include "ptx/mbarrier.h"
#include "tile/bytes.h"
#include "tile/pipeline.h"
#include "tile/registers.h"
#include "tile/shared.h"

namespace attentile::gpu::hopper {

// `Row::kShape` is an Fp8Shape.
template <class Row>
struct Fp8Config : TileConfig<Row, true> {
  static constexpr ImageShape kImages = Row::kShape.images();
  static constexpr int kWidth = kImages.width;
  static constexpr int kKeys = kImages.keys;
  static constexpr bool kRepairs = kImages.repairs;
  static constexpr int kQStages = Row::kShape.q_stages;
  static constexpr int kKvStages = Row::kShape.kv_stages;
  // The words of weights after which a warp passes its turn, so that the next is already starting.
  // At head size 64 there is too little else to do for the exponentials to have one warp at a time.
  static constexpr int kWordsInTurn = kKeys / 8 * (kWidth == 64 ? 3 : 6) / 8;
  using Dot = std::conditional_t<Row::kShape.tile.dtype == ATTENTILE_DTYPE_INT8, int32_t, float>;
};

struct Fp8Work : ImageWork {
  Leg leg;
  int32_t relay;

  // A whole warp calls this.
  ATTENTILE_DEVICE bool is(Leg kind) const { return ptx::any_lane(leg == kind); }
};

template <class Config>
struct Fp8Shared {
  static constexpr int kWidth = Config::kWidth;
  static constexpr int kKeys = Config::kKeys;

  using Keys = KeyImage<kKeys, kWidth>;
  static_assert(offsetof(Keys, groups) == Config::kImages.key_groups_offset() &&
                offsetof(Keys, terms) == Config::kImages.key_terms_offset());
  static_assert(Config::kQStages + 3 <= kWorkSlots);

  struct Nothing {};
  using WideValues = tile::SharedTile<Bf16, kKeys, kWidth>[Config::kKvStages];

  [[no_unique_address]] std::conditional_t<Config::kRepairs, WideValues, Nothing> wide_v;
  tile::ByteTile<Config::kRows, kWidth> q[Config::kQStages];
  Keys k[Config::kKvStages];
  tile::ByteTile<kWidth + kRowsOfOnes, kKeys> v[Config::kKvStages];
  tile::FourSlots totals[Config::kConsumerWarps][kWidth / 8][tile::kWarpThreads];
  Fp8Work works[kWorkSlots];
  Block blocks[Config::kKvStages];

  tile::Pipeline<1> work_pipeline;
  tile::Pipeline<Config::kQStages> q_pipeline;
  tile::Pipeline<Config::kKvStages> k_pipeline;
  tile::Pipeline<Config::kKvStages> v_pipeline;

  ATTENTILE_DEVICE void init_barriers() {
    work_pipeline.init(2);
    q_pipeline.init(Config::kConsumerWarps);
    k_pipeline.init(Config::kConsumerWarps);
    v_pipeline.init(Config::kConsumerWarps, Config::kRepairs ? 2 : 1);
    ptx::fence_mbarrier_init();
  }
};

}  // namespace attentile::gpu::hopper
