// Eight neighbouring lanes, which hold 64 channels between them: a rotary part, or half of an
// indexer's head. Each lane has four of RoPE's pairs, so a rotation needs no shuffle.
#pragma once

#include <cinttypes>
#include <cstdint>
#include <type_traits>

#include "core/append.h"
#include "core/preparation.h"
#include "portable/chunk.h"
#include "ptx/early_load.h"
#include "ptx/math.h"
#include "ptx/thread.h"

namespace attentile::gpu::portable {

inline constexpr int kWarpLanes = 32;
inline constexpr int kOctetLanes = 8;
inline constexpr int kWarpOctets = kWarpLanes / kOctetLanes;
inline constexpr int kLanePairs = kWideChunk / 2;

using Values = Floats<kWideChunk>;

// Eight channels as memory holds them. As words, they are converted with the fewest instructions.
template <class Element>
struct Share {
  static constexpr int kWords = kWideChunk * sizeof(Element) / 4;
  Chunk<uint32_t, kWords> words;
};

ATTENTILE_DEVICE int lane_in_warp() { return ptx::thread_index() & (kWarpLanes - 1); }
ATTENTILE_DEVICE int lane_in_octet() { return ptx::thread_index() & (kOctetLanes - 1); }
ATTENTILE_DEVICE int octet_in_warp() { return lane_in_warp() / kOctetLanes; }

// A lane's share is two runs of four channels, which are neighbours if pairs are interleaved.
template <bool kInterleaved>
ATTENTILE_DEVICE int first_channel(int run) {
  return kInterleaved ? kWideChunk * lane_in_octet() + kLanePairs * run
                      : kLanePairs * lane_in_octet() + kRopePairs * run;
}

// Fills the share in pieces of kWords words, which start `step` channels apart.
template <int kWords, class Element>
ATTENTILE_DEVICE Share<Element> load_pieces(const Element* source, int step) {
  Share<Element> share;
  ATTENTILE_UNROLL
  for (int piece = 0; piece < Share<Element>::kWords / kWords; ++piece) {
    uint32_t words[kWords];
    ptx::load_early(source + piece * step, words);
    ATTENTILE_UNROLL
    for (int i = 0; i < kWords; ++i) share.words.at[kWords * piece + i] = words[i];
  }
  return share;
}

template <class Element>
ATTENTILE_DEVICE Share<Element> load_eight(const void* data, int64_t offset) {
  return load_pieces<4>(static_cast<const Element*>(data) + offset, kAccessBytes / sizeof(Element));
}

template <class Stored>
ATTENTILE_DEVICE void store_eight(void* data, int64_t offset, const Share<Stored>& share) {
  store_chunk(static_cast<Stored*>(data) + offset, 0, share.words);
}

template <class Element, bool kInterleaved = true>
ATTENTILE_DEVICE Share<Element> load_share(const void* data, int64_t row = 0) {
  if constexpr (kInterleaved) return load_eight<Element>(data, row + first_channel<true>(0));
  const Element* source = static_cast<const Element*>(data) + row + first_channel<false>(0);
  return load_pieces<Share<Element>::kWords / 2>(source, kRopePairs);
}

// Needs the alignment of only one word.
template <bool kInterleaved>
ATTENTILE_DEVICE void store_runs(void* data, int64_t row, const Share<Fp8>& codes) {
  ATTENTILE_UNROLL
  for (int run = 0; run < 2; ++run) {
    Fp8* target = static_cast<Fp8*>(data) + row + first_channel<kInterleaved>(run);
    *reinterpret_cast<uint32_t*>(target) = codes.words.at[run];
  }
}

template <bool kInterleaved = true, class Stored>
ATTENTILE_DEVICE void store_share(void* data, int64_t row, const Share<Stored>& share) {
  if constexpr (kInterleaved) {
    store_eight(data, row + first_channel<true>(0), share);
  } else {
    store_runs<false>(data, row, share);
  }
}

template <class Element>
ATTENTILE_DEVICE Values values_of(const Share<Element>& share) {
  Values values;
  ATTENTILE_UNROLL
  for (int i = 0; i < kWideChunk; ++i) {
    const uint32_t word = share.words.at[i * sizeof(Element) / 4];
    if constexpr (std::is_same_v<Element, Fp16>) {
      values.at[i] = ptx::to_float(Fp16{static_cast<uint16_t>(word >> 16 * (i % 2))});
    } else if constexpr (std::is_same_v<Element, Bf16>) {
      values.at[i] = ptx::float_of(i % 2 == 0 ? word << 16U : word & 0xFFFF0000U);
    } else {
      values.at[i] = ptx::float_of(word);
    }
  }
  return values;
}

template <class Stored>
ATTENTILE_DEVICE Share<Stored> share_of(const Values& values) {
  Share<Stored> share;
  ATTENTILE_UNROLL
  for (int i = 0; i < Share<Stored>::kWords; ++i) {
    const float* first = &values.at[i * 4 / sizeof(Stored)];
    if constexpr (std::is_same_v<Stored, Fp8>) {
      share.words.at[i] = ptx::pack_fp8(first[0], first[1], first[2], first[3]);
    } else {
      share.words.at[i] = ptx::pack<Stored>(first[0], first[1]);
    }
  }
  return share;
}

// A share of a table or of gains, which are FP32 or else of the kernel's type. It is converted when
// it is used, since waiting for it would hold up the loads that follow.
template <class Element>
class Constants {
 public:
  template <bool kInterleaved>
  ATTENTILE_DEVICE void load(const void* data, bool is_fp32, int64_t row = 0) {
    is_fp32_ = is_fp32;
    if (is_fp32) {
      bits_ = load_share<float, kInterleaved>(data, row);
      return;
    }
    const Share<Element> narrow = load_share<Element, kInterleaved>(data, row);
    ATTENTILE_UNROLL
    for (int i = 0; i < Share<Element>::kWords; ++i) bits_.words.at[i] = narrow.words.at[i];
  }

  ATTENTILE_DEVICE Values values() const {
    if (is_fp32_) return values_of(bits_);
    Share<Element> narrow;
    ATTENTILE_UNROLL
    for (int i = 0; i < Share<Element>::kWords; ++i) narrow.words.at[i] = bits_.words.at[i];
    return values_of(narrow);
  }

 private:
  Share<float> bits_{};
  bool is_fp32_ = true;
};

struct RotaryTable {
  const char* data;
  int64_t stride_bytes;
  bool is_fp32;

  RotaryTable(const attentile_input& table, attentile_dtype dtype)
      : data(static_cast<const char*>(table.data)),
        stride_bytes(table.strides.token * element_bytes(dtype)),
        is_fp32(dtype == ATTENTILE_DTYPE_FP32) {}

  ATTENTILE_DEVICE const char* row(int32_t position) const {
    return data + position * stride_bytes;
  }

  // The cosines of the lane's pairs, and then their sines.
  template <class Element>
  ATTENTILE_DEVICE void load_angles(int32_t position, Constants<Element>& angles) const {
    angles.template load<false>(row(position), is_fp32);
  }
};

template <bool kInterleaved = true>
ATTENTILE_DEVICE Values turned(const Values& share, const Values& angles) {
  Values result;
  ATTENTILE_UNROLL
  for (int pair = 0; pair < kLanePairs; ++pair) {
    const int first = kInterleaved ? 2 * pair : pair;
    const int second = kInterleaved ? first + 1 : first + kLanePairs;
    const float cos = angles.at[pair];
    const float sin = angles.at[kLanePairs + pair];
    result.at[first] = rotated(share.at[first], share.at[second], true, cos, sin);
    result.at[second] = rotated(share.at[second], share.at[first], false, cos, sin);
  }
  return result;
}

ATTENTILE_DEVICE Values times(Values share, float factor) {
  ATTENTILE_UNROLL
  for (float& value : share.at) value *= factor;
  return share;
}

ATTENTILE_DEVICE float sum_over_warp(float value) {
  ATTENTILE_UNROLL
  for (int mask = 1; mask < kWarpLanes; mask *= 2) value += ptx::shuffle_xor(value, mask);
  return value;
}

// Of the octet's 128 channels, NaNs aside.
ATTENTILE_DEVICE float largest_magnitude(const Values& first, const Values& second) {
  float largest = 0;
  ATTENTILE_UNROLL
  for (int i = 0; i < kWideChunk; ++i) {
    largest = ptx::max(largest, ptx::max(ptx::abs(first.at[i]), ptx::abs(second.at[i])));
  }
  ATTENTILE_UNROLL
  for (int mask = 1; mask < kOctetLanes; mask *= 2) {
    largest = ptx::max(largest, ptx::shuffle_xor(largest, mask));
  }
  return largest;
}

template <class Tensor>
Status check_row_alignment(const char* name, const Tensor& tensor, attentile_dtype dtype) {
  const Strides& strides = tensor.strides;
  const int64_t stride_bits = (strides.batch | strides.token | strides.head) * element_bytes(dtype);
  if ((reinterpret_cast<intptr_t>(tensor.data) | stride_bits) % kAccessBytes == 0) return {};
  return unsupported("%s is at %p, with strides (%" PRId64 ", %" PRId64 ", %" PRId64
                     "); this back end needs each row aligned to %d bytes",
                     name, tensor.data, strides.batch, strides.token, strides.head, kAccessBytes);
}

}  // namespace attentile::gpu::portable
