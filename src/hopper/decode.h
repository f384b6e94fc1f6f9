#pragma once

#include "gpu/decode.h"

namespace attentile::gpu::hopper {

template <class Row>
using DecodeConfig = NarrowConfig<Row, true>;

}  // namespace attentile::gpu::hopper
