// How a sparse kernel reads the angles that turn its output back.
#pragma once

#include <cstdint>

#include "core/key_segments.h"
#include "ptx/math.h"
#include "ptx/thread.h"

namespace attentile::gpu {

// Those of pair `first`, `first` + `step` and so on.
template <class Element, int kCount>
ATTENTILE_DEVICE void load_angles(const OutputRotation& rotation, int32_t position, int first,
                                  int step, OutputRotation::Angle (&angles)[kCount]) {
  const auto load = [&](const auto* row) {
    ATTENTILE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const auto* cosine = row + first + i * step;
      angles[i] = {ptx::to_float(*cosine), ptx::to_float(cosine[OutputRotation::kPairs])};
    }
  };
  if (rotation.is_fp32()) {
    load(rotation.row<float>(position));
  } else {
    load(rotation.row<Element>(position));
  }
}

}  // namespace attentile::gpu
