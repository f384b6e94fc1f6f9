// A place in the ring of a kernel whose keys have up to 576 columns.
#pragma once

#include <cstdint>

#include "ptx/thread.h"
#include "tile/pipeline.h"

namespace attentile::gpu::hopper {

// A tile of Q, K or V takes two halves from one ring and its extra columns from another. Those need
// no barrier: they come with the first half, whose place is free only when their own is.
class WideCursor {
 public:
  static constexpr int kHalves = 5;
  static constexpr int kExtras = 3;

  ATTENTILE_DEVICE tile::Cursor<kHalves> half(int index) const {
    tile::Cursor<kHalves> at = first_;
    if (index == 1) at.advance();
    return at;
  }

  ATTENTILE_DEVICE uint32_t extra() const { return extra_.stage(); }

  ATTENTILE_DEVICE void advance() {
    first_.advance();
    first_.advance();
    extra_.advance();
  }

 private:
  tile::Cursor<kHalves> first_;
  tile::Cursor<kExtras> extra_;
};

}  // namespace attentile::gpu::hopper
