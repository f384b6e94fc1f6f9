// The dropout pattern should pass for independent coin flips. Seeds are fixed, so nothing is flaky,
// and a fair source stays within five standard deviations in all but one check in a million.
#include "core/dropout.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <vector>

namespace attentile {
namespace {

constexpr int32_t kSide = 512;
constexpr double kLimit = 5;

// A square of one head's pattern. Each entry is 1 if dropped, scaled to mean 0 and variance 1.
class Flips {
 public:
  explicit Flips(float rate, uint64_t seed = 0, int32_t batch = 0, int32_t head = 0) {
    AttentionProblem problem{};
    AttentionTensors tensors{};
    problem.dropout = rate;
    tensors.dropout_seed = &seed;
    const Dropout dropout = make_dropout(problem, tensors);
    const DropoutPattern pattern = dropout.pattern(batch, head);
    const float deviation = std::sqrt(rate * (1 - rate));
    for (uint32_t query = 0; query < kSide; ++query) {
      for (uint32_t key = 0; key < kSide; ++key) {
        const uint32_t draw = DropoutPattern::draw(pattern.of_query(query), pattern.of_key(key));
        entries_.push_back(((draw < dropout.threshold ? 1 : 0) - rate) / deviation);
      }
    }
  }

  // Wraps round at the edges.
  double operator()(int32_t query, int32_t key) const {
    return entries_[query % kSide * kSide + key % kSide];
  }

 private:
  std::vector<float> entries_;
};

// How many standard deviations from 0 the sum of term(query, key) lies.
template <class Term>
double deviations(const Term& term) {
  double sum = 0;
  for (int32_t query = 0; query < kSide; ++query) {
    for (int32_t key = 0; key < kSide; ++key) sum += term(query, key);
  }
  return std::abs(sum) / kSide;
}

double correlation(const Flips& first, const Flips& second) {
  return deviations([&](int32_t i, int32_t j) { return first(i, j) * second(i, j); });
}

class Pattern : public testing::TestWithParam<float> {
 protected:
  const float rate = GetParam();
  const Flips flips{rate};
};

INSTANTIATE_TEST_SUITE_P(, Pattern, testing::Values(0.1F, 0.5F, 0.9F));

TEST_P(Pattern, DropsAtItsRate) { EXPECT_LT(deviations(flips), kLimit); }

TEST_P(Pattern, DropsAtItsRateInEachRowAndColumn) {
  for (int32_t line = 0; line < kSide; ++line) {
    double row = 0;
    double column = 0;
    for (int32_t at = 0; at < kSide; ++at) {
      row += flips(line, at);
      column += flips(at, line);
    }
    ASSERT_LT(greater(std::abs(row), std::abs(column)), kLimit * std::sqrt(kSide)) << line;
  }
}

TEST_P(Pattern, HasUnrelatedNeighbours) {
  for (const int32_t down : {0, 1, 2, 8, 64}) {
    for (const int32_t across : {0, 1, 2, 8, 64, kSide - 1}) {
      if (down == 0 && across == 0) continue;
      const auto pair = [&](int32_t i, int32_t j) {
        return flips(i, j) * flips(i + down, j + across);
      };
      EXPECT_LT(deviations(pair), kLimit) << down << " down, " << across << " across";
    }
  }
}

// The four words that enter the last round always cancel under exclusive or.
TEST_P(Pattern, HasUnrelatedCornersOfABlock) {
  for (const int32_t step : {1, 2, 8}) {
    const auto corners = [&](int32_t i, int32_t j) {
      return flips(i, j) * flips(i + step, j) * flips(i, j + step) * flips(i + step, j + step);
    };
    EXPECT_LT(deviations(corners), kLimit) << step;
  }
}

TEST_P(Pattern, IsUnrelatedToItsTranspose) {
  const auto mirrored = [&](int32_t i, int32_t j) {
    return i < j ? std::sqrt(2.0) * flips(i, j) * flips(j, i) : 0;
  };
  EXPECT_LT(deviations(mirrored), kLimit);
}

TEST_P(Pattern, IsUnrelatedBetweenHeadsBatchesAndSeeds) {
  for (const int32_t other : {1, 2, 64}) {
    EXPECT_LT(correlation(flips, Flips(rate, 0, 0, other)), kLimit) << "head " << other;
    EXPECT_LT(correlation(flips, Flips(rate, 0, other, 0)), kLimit) << "batch " << other;
  }
  for (const unsigned bit : {0, 1, 31, 32, 63}) {
    EXPECT_LT(correlation(flips, Flips(rate, uint64_t{1} << bit)), kLimit) << "seed bit " << bit;
  }
  EXPECT_LT(correlation(Flips(rate, 0, 0, 1), Flips(rate, 0, 1, 0)), kLimit);
  EXPECT_LT(correlation(Flips(rate, 0, 0, 1), Flips(rate, 1, 0, 0)), kLimit);
}

}  // namespace
}  // namespace attentile
