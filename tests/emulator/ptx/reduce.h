// The emulated src/ptx/reduce.h.
#pragma once

#include <cstdint>

#include "ptx/thread.h"

namespace attentile::ptx {

int32_t warp_sum(int32_t value);

inline float max_or_nan(float a, float b) { return a < b || __builtin_isnan(b) != 0 ? b : a; }

}  // namespace attentile::ptx
