// The wide kernel's compile-time configuration and its shared memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/decode_keys.h"
#include "gpu/decode_params.h"
#include "gpu/work_ring.h"
#include "hopper/wide_cursor.h"
#include "ptx/mbarrier.h"
#include "tile/pipeline.h"
#include "tile/registers.h"
#include "tile/shared.h"

namespace attentile::gpu::hopper {

// `Row::kShape` is a DecodeShape.
template <class Row>
struct WideConfig {
  using Element = std::conditional_t<Row::kShape.dtype == ATTENTILE_DTYPE_BF16, Bf16, Fp16>;
  static constexpr bool kFp8 = Row::kShape.fp8;
  static constexpr int kHalf = Row::kShape.width / 2;
  static constexpr int kRows = Row::kShape.rows;
  static constexpr int kKeys = Row::kShape.keys;
  static_assert(kRows == tile::kWarpgroupRows && kKeys == kRows && kKeys == kExtraColumns);

  static constexpr int kLoaders = kKeys / tile::kWarpThreads;
  static constexpr int kScorerWarps = 4;
  static constexpr int kOutputWarps = 8;
  static constexpr int kThreads = 4 * tile::kWarpgroupThreads;
};

template <class Config>
struct WideShared {
  using Half = tile::SharedTile<typename Config::Element, Config::kRows, Config::kHalf>;
  using Extra = tile::SharedTile<typename Config::Element, Config::kRows, kExtraColumns>;
  static constexpr int kExtras = WideCursor::kExtras;

  Half halves[WideCursor::kHalves];
  Extra extras[kExtras];  // and then the weights, in the tile of their values
  Half first_queries;
  alignas(16) LoadedKeys keys[kExtras][Config::kLoaders];
  float owed_factors[kExtras][Config::kRows];   // to the output, before these weights
  float output_scales[kExtras][Config::kRows];  // after them, if they are the work's last
  WorkRing ring;
  tile::Pipeline<WideCursor::kHalves> pipeline;
  ptx::Mbarrier weighted[kExtras];  // a ring of its own, with a turn for each block of keys

  ATTENTILE_DEVICE Half& half(const WideCursor& at, int index) {
    return halves[at.half(index).stage()];
  }

  ATTENTILE_DEVICE void init_barriers() {
    constexpr int kConsumerWarps = Config::kScorerWarps + Config::kOutputWarps;
    ring.init(Config::kLoaders + kConsumerWarps);
    pipeline.init(kConsumerWarps, Config::kLoaders * kLoaderArrivals);
    for (ptx::Mbarrier& barrier : weighted) ptx::mbarrier_init(barrier, Config::kScorerWarps);
    ptx::fence_mbarrier_init();
  }

  ATTENTILE_DEVICE void release(const WideCursor& at, int warps = 1) {
    pipeline.release(at.half(0), warps);
    pipeline.release(at.half(1), warps);
  }

  ATTENTILE_DEVICE void wait_for(const WideCursor& at) {
    pipeline.wait_full(at.half(0));
    pipeline.wait_full(at.half(1));
  }
};

}  // namespace attentile::gpu::hopper
