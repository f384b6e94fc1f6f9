#pragma once

#include "gpu/decode.h"

namespace attentile::gpu::portable {

template <class Row>
struct DecodeConfig : NarrowConfig<Row, false> {
  static constexpr Footprint footprint() { return {sizeof(DecodeShared<DecodeConfig>)}; }
};

}  // namespace attentile::gpu::portable
