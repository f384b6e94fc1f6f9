// The two-segment kernel's shared memory, and how its two consumers divide a step.
#pragma once

#include <cstdint>

#include "hopper/two_segment_params.h"
#include "ptx/mbarrier.h"
#include "tile/pipeline.h"
#include "tile/registers.h"
#include "tile/shared.h"

namespace attentile::gpu::hopper {

// Consumer c scores the keys of panels 2 c and 2 c + 1 of a step, and sums the channels of every
// second panel from panel c.
template <class Element>
struct TwoSegmentShared {
  static constexpr int kConsumers = 2;
  static constexpr int kStages = 2;
  static constexpr int kStagePanels = kSegmentStepKeys / kSegmentPanel;
  static constexpr int kOwnKeys = kSegmentStepKeys / kConsumers;
  static constexpr int kOwnKeyPanels = kOwnKeys / kSegmentPanel;
  static constexpr int kOwnChannelPanels = kMaxTwoSegmentDim / kSegmentPanel / kConsumers;

  using Stage = tile::SharedTile<Element, kSegmentPanel, kSegmentStepKeys>;

  // A consumer's ring of stages, which at the end holds its sums instead.
  union Ring {
    Stage stages[kStages];
    uint32_t totals[kOwnChannelPanels][2][kSegmentPanel][tile::kWarpThreads];
  };

  Ring rings[kConsumers];
  tile::SharedTile<Element, kSegmentPanel, kMaxTwoSegmentDim> queries;
  Stage weights;
  float step_highest[kConsumers][kSegmentPanel];
  uint32_t row_highest[kSegmentPanel];
  uint32_t row_sums[kConsumers][kSegmentPanel];
  tile::Pipeline<kStages> pipelines[kConsumers];

  ATTENTILE_DEVICE void init_barriers() {
    for (auto& pipeline : pipelines) pipeline.init(4, tile::kWarpThreads);
    ptx::fence_mbarrier_init();
  }

  // The FP32 sum for channel 2 pair + odd of a panel. Neither the accumulators' layout nor a warp
  // that reads along a row meets a bank twice.
  ATTENTILE_DEVICE uint32_t& total(int consumer, int own_panel, int row, int pair, int odd) {
    return rings[consumer].totals[own_panel][odd][row][pair ^ row % 8 * 4];
  }
};

// A row of a transposed V, from a step's first key.
template <class Element>
ATTENTILE_DEVICE uintptr_t value_row(const TwoSegmentParams& params, int32_t batch, int channel,
                                     int32_t first_key) {
  return reinterpret_cast<uintptr_t>(params.v.data) +
         sizeof(Element) *
             (batch * params.v.strides.batch + channel * params.v.strides.head + first_key);
}

}  // namespace attentile::gpu::hopper
