#pragma once

#include "core/pooling.h"
#include "core/status.h"
#include "ptx/host_types.h"

namespace attentile::gpu::portable {

// Takes `launch.blocks` as the multiprocessors.
Status launch_pooling(ptx::Launch launch, attentile_dtype dtype, const MeanPooling& pooling);

}  // namespace attentile::gpu::portable
