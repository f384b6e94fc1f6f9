// DeepSeek's quantised caches: where a token's bytes lie, and how its scales are chosen.
// A stored number is its E4M3 code times its group's scale.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "core/numeric.h"

namespace attentile {

inline constexpr int kLatentChannels = 512;
inline constexpr int kRopeChannels = 64;
inline constexpr int kIndexChannels = 128;
inline constexpr int kScaleGroupChannels = 128;

// A slot is page * page_size + token.
struct SlotPlace {
  int32_t page;
  int32_t token;
};

// Offsets are in bytes, from the start of the cache.
struct CachePages {
  Divisor page_size;
  int64_t page_stride;  // at least a page's bytes, since pages may be padded

  // `slot` is not negative.
  ATTENTILE_HOST_DEVICE constexpr SlotPlace place(int32_t slot) const {
    const int32_t page = page_size.quotient(slot);
    return {page, slot - page * page_size.value()};
  }
  ATTENTILE_HOST_DEVICE constexpr int64_t offset(SlotPlace at, int32_t token_bytes) const {
    return at.page * page_stride + int64_t{at.token} * token_bytes;
  }
};

// 656 bytes to a token: the latent's codes, an FP32 scale for each 128 of them, and the rotated
// key in BF16. Other writers' scales need not be powers of two.
struct SparseFormat {
  static constexpr int kScaleCount = kLatentChannels / kScaleGroupChannels;
  static constexpr int kScalesAt = kLatentChannels;
  static constexpr int kRopeAt = kScalesAt + 4 * kScaleCount;
  static constexpr int kTokenBytes = kRopeAt + 2 * kRopeChannels;

  ATTENTILE_HOST_DEVICE static constexpr int64_t codes(const CachePages& pages, SlotPlace at) {
    return pages.offset(at, kTokenBytes);
  }
};

// 132 bytes to a token, but not side by side: a page holds all its codes, then an FP32 scale for
// each token.
struct IndexFormat {
  static constexpr int kTokenBytes = kIndexChannels + 4;

  ATTENTILE_HOST_DEVICE static constexpr int64_t codes(const CachePages& pages, SlotPlace at) {
    return pages.offset(at, kIndexChannels);
  }
  ATTENTILE_HOST_DEVICE static constexpr int64_t scale(const CachePages& pages, SlotPlace at) {
    return pages.offset(at, 4) + int64_t{pages.page_size.value()} * kIndexChannels;
  }
};

// DeepSeek-V4's 584 bytes to a token, not side by side either. A page holds each token's 448 codes
// and 64 rotated channels in BF16. Then come eight bytes for each token: a UE8M0 scale for each 64
// codes, and one of padding.
struct V4Format {
  static constexpr int kChannels = 512;
  static constexpr int kCodedChannels = kChannels - kRopeChannels;
  static constexpr int kGroupChannels = 64;
  static constexpr int kScaleCount = kCodedChannels / kGroupChannels;
  static constexpr int kRopeAt = kCodedChannels;
  static constexpr int kDataBytes = kRopeAt + 2 * kRopeChannels;
  static constexpr int kScaleBytes = kScaleCount + 1;
  static constexpr int kTokenBytes = kDataBytes + kScaleBytes;

  ATTENTILE_HOST_DEVICE static constexpr int64_t codes(const CachePages& pages, SlotPlace at) {
    return pages.offset(at, kDataBytes);
  }
  ATTENTILE_HOST_DEVICE static constexpr int64_t scales(const CachePages& pages, SlotPlace at) {
    return pages.offset(at, kScaleBytes) + int64_t{pages.page_size.value()} * kDataBytes;
  }
};

// UE8M0 is the exponent field of an FP32 power of two. The byte 0, which no writer gives, reads as
// zero, and 255 as infinity.
ATTENTILE_HOST_DEVICE uint8_t to_ue8m0(float power_of_two) {
  uint32_t bits = 0;
  memcpy(&bits, &power_of_two, sizeof bits);
  return static_cast<uint8_t>(bits >> 23U);
}

ATTENTILE_HOST_DEVICE float from_ue8m0(uint8_t exponent) {
  const uint32_t bits = uint32_t{exponent} << 23U;
  float power_of_two = 0;
  memcpy(&power_of_two, &bits, sizeof bits);
  return power_of_two;
}

inline constexpr float kInverseLargestE4m3 = 1.0F / 448;

struct PowerOfTwoScale {
  float scale;
  float inverse;  // exact, so multiplying by it is dividing by the scale
};

// The least power of two that brings a group within E4M3's range, and at least 2^-22. Leave NaNs
// out of `largest_magnitude`: their codes are NaN anyway. An infinity gets 2^120, and so is read
// back as one.
ATTENTILE_HOST_DEVICE PowerOfTwoScale power_of_two_scale(float largest_magnitude) {
  constexpr uint32_t kMantissa = 0x007FFFFF;
  constexpr uint32_t kTwiceTheBias = 254U << 23U;
  const float least = fminf(fmaxf(largest_magnitude, 1e-4F), FLT_MAX) * kInverseLargestE4m3;
  uint32_t bits = 0;
  memcpy(&bits, &least, sizeof bits);
  bits = (bits + kMantissa) & ~kMantissa;
  const uint32_t inverse_bits = kTwiceTheBias - bits;
  PowerOfTwoScale result{};
  memcpy(&result.scale, &bits, sizeof bits);
  memcpy(&result.inverse, &inverse_bits, sizeof bits);
  return result;
}

// vLLM's scale for the 656-byte format, which takes the largest magnitude to 448.
ATTENTILE_HOST_DEVICE float tight_scale(float largest_magnitude) {
  return fmaxf(fminf(largest_magnitude, FLT_MAX) * kInverseLargestE4m3, FLT_MIN);
}

}  // namespace attentile
