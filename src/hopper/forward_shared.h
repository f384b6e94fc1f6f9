// The forward kernel's compile-time configuration and its shared memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/schedule.h"
#include "hopper/forward_params.h"
#include "ptx/mbarrier.h"
#include "tile/pipeline.h"
#include "tile/registers.h"
#include "tile/shared.h"

namespace attentile::hopper {

// `Row::kShape` is a ForwardShape.
template <class Row>
struct ForwardConfig {
  using Element = std::conditional_t<Row::kShape.dtype == ATTENTILE_DTYPE_BF16, Bf16, Fp16>;
  static constexpr int kHeadDim = Row::kShape.head_dim;
  static constexpr int kValueDim = Row::kShape.value_dim;
  static constexpr int kRows = Row::kShape.rows;
  static constexpr int kKeys = Row::kShape.keys;
  static constexpr int kQStages = Row::kShape.q_stages;
  static constexpr int kKvStages = Row::kShape.kv_stages;
  static constexpr bool kQInRegisters = Row::kShape.q_in_registers;
  static constexpr bool kGeneral = Row::kShape.general;

  static constexpr int kConsumers = kRows / tile::kWarpgroupRows;
  static constexpr int kThreads = (1 + kConsumers) * tile::kWarpgroupThreads;
  static_assert(kConsumers == 2 || kConsumers == 3);
  static constexpr int kProducerRegisters = kConsumers > 2 ? 32 : (kGeneral ? 40 : 24);
  // The block starts with all of the 65536 registers that its threads can share in eights.
  static constexpr int kConsumerRegisters =
      (65536 / kThreads / 8 * 8 * (1 + kConsumers) - kProducerRegisters) / kConsumers / 8 * 8;

  // A short P·V has ended once the maxima are known. Waiting for it then frees the weights'
  // registers, so that rounding runs in the shadow of the exponentials.
  static constexpr bool kShortOutputProduct = kKeys * kValueDim <= 128 * 96;
};

// What the key loader tells the consumers about the block in a stage.
struct alignas(8) KeyBlock {
  static constexpr uint32_t kLast = 1;         // of its work
  static constexpr uint32_t kPartial = 2;      // the band hides some key from some row
  static constexpr uint32_t kMasked = 4;       // the explicit mask changes some score
  static constexpr uint32_t kHasDeadKeys = 8;  // the key mask hides some key

  int32_t first_key;
  uint32_t flags;

  ATTENTILE_DEVICE bool has(uint32_t flag) const { return (flags & flag) != 0; }
};

struct alignas(16) PostedWork : Work {
  int64_t out_offset;  // of row 0
};

// Where a row lies, from row 0 of any tile.
struct alignas(16) PlacedRow : RowIndex {
  int64_t out_offset;
};

template <class Config>
struct ForwardShared {
  using Element = typename Config::Element;
  using QTile = tile::SharedTile<Element, Config::kRows, Config::kHeadDim>;

  // Works need no release: the Q pipeline keeps the scheduler within kQStages + 2 of the oldest one
  // that a consumer still reads.
  static constexpr int kWorkSlots = 8;
  static_assert(Config::kQStages + 3 <= kWorkSlots);

  QTile q[Config::kQStages];
  tile::SharedTile<Element, Config::kKeys, Config::kHeadDim> k[Config::kKvStages];
  tile::SharedTile<Element, Config::kKeys, Config::kValueDim> v[Config::kKvStages];
  PlacedRow rows[Config::kRows];
  PostedWork works[kWorkSlots];
  KeyBlock blocks[Config::kKvStages];
  // The compiler would hold these parameters in registers throughout. Read from here, it cannot.
  Score score;

  tile::Pipeline<1> work_pipeline;
  tile::Pipeline<Config::kQStages> q_pipeline;
  tile::Pipeline<Config::kKvStages> k_pipeline;
  tile::Pipeline<Config::kKvStages> v_pipeline;
  ptx::Mbarrier v_landed;  // for blocks whose dead keys are zeroed before the consumers see them

  ATTENTILE_DEVICE void init_barriers() {
    constexpr int kLoaderWarps = 2;
    constexpr int kConsumerWarps = 4 * Config::kConsumers;
    work_pipeline.init(kLoaderWarps);
    q_pipeline.init(kConsumerWarps);
    k_pipeline.init(kConsumerWarps);
    v_pipeline.init(kConsumerWarps);
    ptx::mbarrier_init(v_landed, 1);
    ptx::fence_mbarrier_init();
  }
};

}  // namespace attentile::hopper
