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
  static constexpr int kProducerRegisters = kConsumers == 3 ? 32 : (kGeneral ? 40 : 24);
  static constexpr int kConsumerRegisters = kConsumers == 3 ? 160 : (kGeneral ? 232 : 240);
};

// What the key loader tells the consumers about the block in a stage.
struct alignas(8) KeyBlock {
  static constexpr uint32_t kLast = 1;         // of its work
  static constexpr uint32_t kMasked = 2;       // the explicit mask changes some score
  static constexpr uint32_t kHasDeadKeys = 4;  // the key mask hides some key

  int32_t first_key;
  uint32_t flags;

  ATTENTILE_DEVICE bool has(uint32_t flag) const { return (flags & flag) != 0; }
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
  Work works[kWorkSlots];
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
