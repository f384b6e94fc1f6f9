// For a kernel that reads its call's inputs while the call's earlier kernels still run.
#pragma once

#include "ptx/thread.h"

namespace attentile::ptx {

// Declares that one of those has waited for the inputs before it let this one start. It is no
// instruction, but without it the emulator refuses copies before wait_for_previous_kernel.
ATTENTILE_DEVICE void trust_earlier_wait() {}

}  // namespace attentile::ptx
