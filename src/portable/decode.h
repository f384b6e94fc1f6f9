#pragma once

#include "gpu/decode.h"
#include "gpu/device.h"

namespace attentile::gpu::portable {

template <class Row>
struct DecodeConfig : NarrowConfig<Row, false> {
  static constexpr Footprint footprint() {
    static_assert(sizeof(DecodeShared<DecodeConfig>) <= kLeastSharedBytes);
    return {sizeof(DecodeShared<DecodeConfig>)};
  }
};

}  // namespace attentile::gpu::portable
