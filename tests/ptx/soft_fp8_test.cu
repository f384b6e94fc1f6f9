#include <bit>
#include <cmath>
#include <cstdint>

#include "harness.h"
#include "ptx/soft_fp8.h"

namespace attentile::test::soft_fp8_test {

TEST(SoftFp8, RoundsAtAndAroundEveryTie) {
  for (uint32_t code = 0; code < 126; ++code) {
    const float value = fp8_value(static_cast<int>(code));
    const float tie = (value + fp8_value(static_cast<int>(code) + 1)) / 2;
    EXPECT_EQ(ptx::soft_round_to_fp8(value), code);
    EXPECT_EQ(ptx::soft_round_to_fp8(-value), code + 128);
    EXPECT_EQ(ptx::soft_round_to_fp8(std::nextafter(tie, 0.0F)), code);
    EXPECT_EQ(ptx::soft_round_to_fp8(tie), code + code % 2);
    EXPECT_EQ(ptx::soft_round_to_fp8(std::nextafter(tie, kInfinity)), code + 1);
  }
}

TEST(SoftFp8, SaturatesAndKeepsNan) {
  EXPECT_EQ(ptx::soft_round_to_fp8(480), 126U);
  EXPECT_EQ(ptx::soft_round_to_fp8(-kInfinity), 254U);
  EXPECT_EQ(ptx::soft_round_to_fp8(NAN), 127U);
}

float fp16_value(uint32_t bits) {
  const int exponent = static_cast<int>(bits >> 10U & 31U);
  if (exponent == 31) return (bits & 0x3FFU) != 0 ? NAN : kInfinity;
  const auto whole = static_cast<float>((bits & 0x3FFU) + (exponent > 0 ? 1024 : 0));
  return std::ldexp((bits & 0x8000U) != 0 ? -whole : whole, greater(exponent, 1) - 25);
}

TEST(SoftFp8, WidensEveryPair) {
  for (uint32_t pair = 0; pair <= UINT16_MAX; ++pair) {
    for (uint32_t half = 0; half < 2; ++half) {
      const float wide = fp16_value(ptx::shrunk_fp16_pair(pair) >> 16 * half) *
                         fp16_value(ptx::kFp16Pair256 >> 16 * half);
      const float expected = fp8_value(static_cast<int>(pair >> 8 * half & 0xFFU));
      ASSERT_TRUE(wide == expected || (std::isnan(wide) && std::isnan(expected))) << pair;
    }
  }
}

}  // namespace attentile::test::soft_fp8_test
