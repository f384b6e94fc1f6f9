// What the CPU's indexer plan hands to its kernel.
#pragma once

#include <cstdint>

#include "core/indexer.h"

namespace attentile::cpu {

// Writes one row's logits for `keys`, from `logits` on. Returns error bits.
using IndexerKernel = uint32_t(const LogitsCall& call, RowPlace at, Range keys, float* logits);

namespace baseline {
IndexerKernel score_keys;
}
namespace avx2 {
IndexerKernel score_keys;
}
namespace avx512 {
IndexerKernel score_keys;
}

}  // namespace attentile::cpu
