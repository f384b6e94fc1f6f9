// The emulated src/ptx/early_copy.h. Kernels run one after another, so this only lifts a check.
#pragma once

#include "ptx/thread.h"

namespace attentile::ptx {

inline void trust_earlier_wait() { wait_for_previous_kernel(); }

}  // namespace attentile::ptx
