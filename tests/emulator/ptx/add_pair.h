// The emulated src/ptx/add_pair.h.
#pragma once

#include <cmath>
#include <limits>

#include "ptx/global.h"

namespace attentile::ptx {

inline void add_pair(float* target, float first, float second) {
  const auto flush = [](float x) {
    return std::abs(x) < std::numeric_limits<float>::min() ? 0 : x;
  };
  store_if(true, target, flush(target[0] + flush(first)), flush(target[1] + flush(second)));
}

inline void add_four(float* target, float a, float b, float c, float d) {
  add_pair(target, a, b);
  add_pair(target + 2, c, d);
}

}  // namespace attentile::ptx
