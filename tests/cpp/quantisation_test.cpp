// The scales and the blocks of fp8_attention.
#include "core/quantisation.h"

#include <gtest/gtest.h>

#include <array>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <tuple>

#include "core/fp8.h"

namespace attentile {
namespace {

// Of a channel that holds these numbers in both K and V.
ChannelScale scale_of(std::initializer_list<float> values, bool smooth_v = true) {
  ChannelSums sums;
  for (const float value : values) sums.add(ChannelSums::of(value, value));
  return sums.scale(static_cast<int32_t>(values.size()), smooth_v);
}

std::tuple<float, float, float> fields(ChannelScale scale) {
  return {scale.k_mean, scale.v_centre, scale.v_step};
}

TEST(Quantisation, AStepTakesTheLargestNumberToTheTop) {
  EXPECT_EQ(quantisation_step(896, kLargestE4m3), 2);
  EXPECT_EQ(quantisation_step(63.5F, kLargestInt8), 0.5F);
}

TEST(Quantisation, BoundsKeepFiniteInputFinite) {
  EXPECT_EQ(quantisation_step(0, kLargestE4m3), 1e-12F / 448);
  EXPECT_EQ(quantisation_step(kInfinity, kLargestInt8), FLT_MAX / 127);
  EXPECT_EQ(query_factor(-FLT_MAX), -FLT_MAX);
  EXPECT_EQ(logit_factor(3, 5), 15);
  const float largest_dot = kMaxFp8Dim * kLargestE4m3 * kLargestE4m3;
  EXPECT_LT(logit_factor(FLT_MAX, FLT_MAX) * largest_dot, 0x1p126F);
}

TEST(Quantisation, BoundsKeepNan) {
  EXPECT_TRUE(std::isnan(quantisation_step(NAN, kLargestInt8)));
  EXPECT_TRUE(std::isnan(logit_factor(NAN, 1)));
  EXPECT_TRUE(std::isnan(scale_of({1, NAN, 2}).k_mean));
}

TEST(Quantisation, KeysFallIntoGroupsByPairs) {
  for (int key = 0; const int group : {0, 0, 1, 1, 2, 2, 3, 3, 0, 0, 1}) {
    EXPECT_EQ(key_group(key++), group);
  }
}

TEST(Quantisation, AKeysTermIsItsBiasToBaseTwoUnlessItIsDead) {
  const std::array<uint8_t, 6> mask{1, 0, 1, 1, 255, 1};
  const std::array<float, 6> bias{2, NAN, -1e8F, -0x1p26F, FLT_MAX, -kInfinity};
  const Sequence sequence = batched_sequence(0, 1, 6);
  Score score{};
  EXPECT_EQ(key_term(score, sequence, 1), 0);
  score.key_mask.data = mask.data();
  EXPECT_EQ(key_term(score, sequence, 0), 0);
  score.key_bias.data = bias.data();
  for (int32_t key = 0; const float term : {2 * kLog2E, -kInfinity, -kInfinity, -0x1p26F * kLog2E,
                                            0x1p126F, -kInfinity}) {
    EXPECT_EQ(key_term(score, sequence, key++), term);
  }
}

TEST(ChannelSums, CentreVOnlyWhereItIsLopsided) {
  EXPECT_EQ(fields(scale_of({-1, 7})), std::tuple(3, 3, 4.0F / 448));  // 0.75 deviations
  EXPECT_EQ(fields(scale_of({-1, 5})), std::tuple(2, 0, 5.0F / 448));  // 0.67
  EXPECT_EQ(fields(scale_of({1, -7})), std::tuple(-3, -3, 4.0F / 448));
  EXPECT_EQ(fields(scale_of({1, -7}, /*smooth_v=*/false)), std::tuple(-3, 0, 7.0F / 448));
}

TEST(ChannelSums, TakeConstantAndEmptyChannels) {
  EXPECT_EQ(fields(scale_of({5, 5, 5})), std::tuple(5, 5, 1e-12F / 448));
  EXPECT_EQ(fields(scale_of({0, 0})), std::tuple(0, 0, 1e-12F / 448));
  EXPECT_EQ(fields(scale_of({})), std::tuple(0, 0, 0));
}

TEST(ChannelSums, DoNotOverflow) {
  EXPECT_EQ(fields(scale_of({FLT_MAX, FLT_MAX})), std::tuple(FLT_MAX, 0, FLT_MAX / 448));
  EXPECT_EQ(fields(scale_of({FLT_MAX, -FLT_MAX})), std::tuple(0, 0, FLT_MAX / 448));
}

TEST(Fp8Blocks, HaveASizeForEachWidthAndMethod) {
  const auto keys = [](int64_t head_dim, int64_t value_dim, attentile_dtype dots, float tau = -1) {
    Fp8Problem problem{};
    problem.head_dim = head_dim;
    problem.value_dim = value_dim;
    problem.method.qk_dtype = dots;
    problem.method.repair_tau = tau;
    return fp8_block_keys(problem);
  };
  EXPECT_EQ(keys(64, 64, ATTENTILE_DTYPE_INT8), 128);
  EXPECT_EQ(keys(64, 72, ATTENTILE_DTYPE_INT8), 96);
  EXPECT_EQ(keys(128, 128, ATTENTILE_DTYPE_FP8_E4M3), 128);
  EXPECT_EQ(keys(136, 64, ATTENTILE_DTYPE_FP8_E4M3), 64);
  EXPECT_EQ(keys(64, 64, ATTENTILE_DTYPE_INT8, 0), 64);
}

TEST(Fp8Blocks, EachSpanOfQueriesHasItsDiagonal) {
  EXPECT_EQ(diagonal_block(127, 300, 10), 0);
  EXPECT_EQ(diagonal_block(128, 300, 10), 3);
  EXPECT_EQ(diagonal_block(299, 300, 10), 6);
  EXPECT_EQ(diagonal_block(kTokenLimit - 2, kTokenLimit - 1, 1 << 24), (1 << 24) - 2);
}

TEST(WeightRange, StaysWithinE4m3) {
  for (const int32_t lazy : {0, 1}) {
    Fp8Method method{};
    method.lazy_rescale = lazy;
    const auto [peak, headroom] = WeightRange::of(method);
    EXPECT_LE(std::exp2(peak + headroom), kLargestE4m3);
  }
}

}  // namespace
}  // namespace attentile
