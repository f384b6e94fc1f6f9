// The neighbouring channels of a row that one thread of an elementwise kernel moves.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/numeric.h"
#include "core/problem.h"
#include "ptx/global.h"
#include "ptx/math.h"
#include "ptx/thread.h"

namespace attentile::gpu::portable {

// A chunk has this many channels where every tensor's layout allows it, and otherwise one.
inline constexpr int kWideChunk = 8;
inline constexpr int kAccessBytes = 16;

// Whether each row of the tensor starts a wide chunk.
template <class Tensor>
bool allows_wide_chunks(const Tensor& tensor, attentile_dtype dtype, int64_t further_stride = 0) {
  const int alignment = lesser(kAccessBytes, kWideChunk * element_bytes(dtype));
  const Strides& strides = tensor.strides;
  const int64_t all = strides.batch | strides.token | strides.head | further_stride;
  return tensor.data == nullptr || (reinterpret_cast<uintptr_t>(tensor.data) % alignment == 0 &&
                                    all % (alignment / element_bytes(dtype)) == 0);
}

template <class Element, int kChannels>
struct alignas(lesser<int>(kAccessBytes, kChannels * sizeof(Element))) Chunk {
  Element at[kChannels];
};

template <int kChannels>
using Floats = Chunk<float, kChannels>;

template <class Element, int kChannels>
ATTENTILE_DEVICE Chunk<Element, kChannels> load_chunk(const void* data, int64_t offset) {
  return *reinterpret_cast<const Chunk<Element, kChannels>*>(static_cast<const Element*>(data) +
                                                             offset);
}

template <class Element, int kChannels>
ATTENTILE_DEVICE void store_chunk(void* data, int64_t offset,
                                  const Chunk<Element, kChannels>& chunk) {
  Element* target = static_cast<Element*>(data) + offset;
  if constexpr (sizeof(chunk) == kAccessBytes) {
    // The compiler would break a plain store up where branches join.
    uint32_t words[kAccessBytes / sizeof(uint32_t)];
    std::memcpy(words, &chunk, sizeof(words));
    ptx::store_if(true, target, words);
  } else {
    *reinterpret_cast<Chunk<Element, kChannels>*>(target) = chunk;
  }
}

template <class Element, int kChannels>
ATTENTILE_DEVICE Floats<kChannels> widened(const Chunk<Element, kChannels>& chunk) {
  Floats<kChannels> wide;
  ATTENTILE_UNROLL
  for (int i = 0; i < kChannels; ++i) wide.at[i] = ptx::to_float(chunk.at[i]);
  return wide;
}

template <class Element, int kChannels>
ATTENTILE_DEVICE Chunk<Element, kChannels> rounded(const Floats<kChannels>& wide) {
  if constexpr (std::is_same_v<Element, float>) {
    return wide;
  } else {
    using Bits = decltype(Element::bits);
    Chunk<Element, kChannels> chunk;
    ATTENTILE_UNROLL
    for (int low = 0; low < kChannels; low += 2) {
      const int high = lesser(low + 1, kChannels - 1);
      uint32_t pair = 0;
      if constexpr (std::is_same_v<Element, Fp8>) {
        pair = ptx::pack_fp8(wide.at[low], wide.at[high]);
      } else {
        pair = ptx::pack<Element>(wide.at[low], wide.at[high]);
      }
      chunk.at[high] = {static_cast<Bits>(pair >> 8 * sizeof(Bits))};
      chunk.at[low] = {static_cast<Bits>(pair)};
    }
    return chunk;
  }
}

}  // namespace attentile::gpu::portable
