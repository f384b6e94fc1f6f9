// Types that a kernel's row of kernels.cmake selects.
#pragma once

#include <type_traits>

#include "core/problem.h"

namespace attentile::gpu {

template <attentile_dtype kDtype>
using ElementOf = std::conditional_t<kDtype == ATTENTILE_DTYPE_BF16, Bf16, Fp16>;

struct Absent {};

template <bool kPresent, class T>
using Optional = std::conditional_t<kPresent, T, Absent>;

}  // namespace attentile::gpu
