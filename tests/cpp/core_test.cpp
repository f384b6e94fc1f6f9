#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <tuple>
#include <vector>

#include "core/numeric.h"
#include "core/rows.h"
#include "core/schedule.h"
#include "core/score.h"
#include "core/sequence.h"

namespace attentile {
namespace {

TEST(Divisor, DividesExactlyAroundMultiples) {
  std::vector<int32_t> values{INT32_MAX - 1, INT32_MAX};
  for (int32_t value = 1; value < 5000; ++value) values.push_back(value);
  for (int32_t shift = 12; shift <= 30; ++shift) {
    for (const int32_t step : {-1, 0, 1}) values.push_back((1 << shift) + step);
  }
  for (const int32_t value : values) {
    const Divisor divisor(value);
    const int32_t last_multiple = INT32_MAX / value * value;
    for (const int32_t dividend :
         {0, value - 1, value, last_multiple - 1, last_multiple, INT32_MAX}) {
      ASSERT_EQ(divisor.quotient(dividend), dividend / value) << dividend << " / " << value;
      ASSERT_EQ(divisor.remainder(dividend), dividend % value) << dividend << " % " << value;
    }
  }
  EXPECT_EQ(Divisor().quotient(INT32_MAX), INT32_MAX);
}

TEST(Divisor, TakesFloorRemaindersOfEitherSign) {
  for (const int32_t value : {1, 2, 3, 7, 64, 4999, kTokenLimit - 1, kTokenLimit, INT32_MAX}) {
    for (const int32_t dividend : {INT32_MIN, INT32_MIN + 1, -value - 1, -value, 1 - value, -1, 0,
                                   1, value - 1, value, INT32_MAX}) {
      const int64_t expected = (int64_t{dividend} % value + value) % value;
      ASSERT_EQ(Divisor(value).floor_remainder(dividend), expected) << dividend << " mod " << value;
    }
  }
}

TEST(RowTiling, CoversEveryRowOnce) {
  for (const int32_t group : {1, 2, 3, 7, 8, 71, 128, 131, 256}) {
    for (const int32_t queries : {0, 1, 17, 128, 300}) {
      const RowTiling tiling = choose_row_tiling(128, group, queries, queries % 2 == 0);
      const int32_t heads = tiling.heads.value();
      const int32_t rows = heads * tiling.tokens.value();
      ASSERT_EQ(group % heads, 0);
      ASSERT_LE(rows, 128);
      std::vector<int> visits(queries * heads);
      for (int32_t tile = 0; tile < tiling.tile_count(queries); ++tile) {
        const Range tokens = tiling.tile_tokens(queries, tile);
        ASSERT_GT(tokens.end, 0);
        for (int32_t row = 0; row < rows; ++row) {
          const auto [token, head] = tiling.row(row);
          if (tokens.begin + token >= 0) ++visits.at((tokens.begin + token) * heads + head);
        }
      }
      EXPECT_EQ(visits, std::vector<int>(visits.size(), 1)) << group << " by " << queries;
    }
  }
}

TEST(RowTiling, PacksHeadsUnlessThatCostsTiles) {
  EXPECT_EQ(choose_row_tiling(128, 8, 1, false).heads.value(), 8);
  EXPECT_EQ(choose_row_tiling(128, 4, 4096, false).heads.value(), 4);
  EXPECT_EQ(choose_row_tiling(128, 71, 4096, true).heads.value(), 1);
}

TEST(Schedule, CoversVisibleKeysWithoutPassingTheLast) {
  constexpr int32_t kBlock = 4;
  for (int32_t keys = 0; keys <= 13; ++keys) {
    for (int32_t begin = 0; begin <= keys; ++begin) {
      for (int32_t end = 0; end <= keys; ++end) {
        const Range visible{begin, end};
        const KeyBlocks blocks = cover_keys(visible, keys, kBlock);
        const Range covered{blocks.first_key, blocks.first_key + blocks.count * kBlock};
        ASSERT_EQ(blocks.count, greater(ceil_div(visible.size(), kBlock), 1));
        ASSERT_LE(covered.end, keys);
        ASSERT_TRUE(visible.empty() || covered.covers(visible));
      }
    }
  }
}

TEST(Schedule, PlacesEveryTileOnce) {
  for (const int32_t units : {1, 6, 7}) {
    for (const int32_t tiles : {1, 5}) {
      for (int32_t section_units = 1; section_units <= units; ++section_units) {
        for (const int32_t last_section_units : {1, 3, 9}) {
          const SectionOrder order(units, tiles, section_units, last_section_units);
          std::vector<int32_t> next_tile(units);
          for (int32_t index = 0; index < units * tiles; ++index) {
            const TilePlace place = order.place(index);
            ASSERT_EQ(place.tile, next_tile.at(place.unit)++);
          }
          EXPECT_EQ(next_tile, std::vector<int32_t>(units, tiles));
        }
      }
    }
  }
}

constexpr uint32_t kStartsError = ATTENTILE_BAD_CU_SEQLENS_K;

auto fields(Extent extent) {
  return std::tuple(extent.slab, extent.length, extent.owned, static_cast<int>(extent.errors));
}

TEST(Lengths, OfBatchedSequences) {
  const int32_t used[] = {0, 8, -1, 11, 9};
  EXPECT_EQ(fields(Lengths{nullptr, nullptr, 10, 10, kStartsError}.extent(3)),
            std::tuple(3, 10, 10, 0));
  const Lengths lengths{nullptr, used, 10, 8, kStartsError};
  EXPECT_EQ(fields(lengths.extent(0)), std::tuple(0, 0, 10, 0));
  EXPECT_EQ(fields(lengths.extent(1)), std::tuple(1, 8, 10, 0));
  EXPECT_EQ(fields(lengths.extent(2)), std::tuple(2, 0, 10, ATTENTILE_BAD_SEQLENS_K));
  EXPECT_EQ(fields(lengths.extent(3)), std::tuple(3, 0, 10, ATTENTILE_BAD_SEQLENS_K));
  EXPECT_EQ(fields(lengths.extent(4)), std::tuple(4, 0, 10, ATTENTILE_BAD_MAX_SEQLEN_K));
}

TEST(Lengths, OfPackedSequences) {
  const int32_t starts[] = {2, 2, 7, 9};
  const int32_t used[] = {0, 4, 3};
  const Lengths whole{starts, nullptr, 10, 10, kStartsError};
  EXPECT_EQ(fields(whole.extent(0)), std::tuple(2, 0, 0, 0));
  EXPECT_EQ(fields(whole.extent(2)), std::tuple(7, 2, 2, 0));
  EXPECT_EQ(whole.packed_span(3).begin, 2);
  EXPECT_EQ(whole.packed_span(3).end, 9);
  const Lengths partly{starts, used, 10, 10, kStartsError};
  EXPECT_EQ(fields(partly.extent(1)), std::tuple(2, 4, 5, 0));
  EXPECT_EQ(fields(partly.extent(2)), std::tuple(7, 0, 2, ATTENTILE_BAD_SEQLENS_K));
}

TEST(Lengths, NeverLeaveTheTensor) {
  const std::vector<int32_t> bounds{INT32_MIN, -1, 0, 4, 10, 11, INT32_MAX};
  for (const int32_t begin : bounds) {
    for (const int32_t end : bounds) {
      const int32_t starts[] = {begin, end};
      const Lengths lengths{starts, nullptr, 10, 10, kStartsError};
      const bool is_valid = 0 <= begin && begin <= end && end <= 10;
      const Extent expected = is_valid ? Extent{begin, end - begin, end - begin, 0, end - begin}
                                       : Extent{0, 0, 0, kStartsError, 0};
      EXPECT_EQ(fields(lengths.extent(0)), fields(expected));
      EXPECT_TRUE((Range{0, 10}.covers(lengths.packed_span(1))));
    }
  }
}

struct Math {
  static float exp(float x) { return std::exp(x); }
  static float log(float x) { return std::log(x); }
  static float reciprocal(float x) { return 1 / x; }
};

TEST(FinishRow, CountsTheSinkOnce) {
  for (const float sink : {-kInfinity, -200.0F, 0.5F, 4.0F, 200.0F}) {
    const double total = 3 * std::exp(2.0) + std::exp(double{sink});
    const RowResult result = finish_row<Math>(2, 3, sink);
    EXPECT_NEAR(result.output_scale, std::exp(2.0) / total, 1e-7) << sink;
    EXPECT_FLOAT_EQ(result.lse, std::log(total)) << sink;
  }
}

TEST(FinishRow, GivesAnEmptyRowTheSinkAsItsLse) {
  for (const float sink : {-kInfinity, -1e30F, 1.5F}) {
    const RowResult result = finish_row<Math>(-kInfinity, 0, sink);
    EXPECT_EQ(result.output_scale, 0);
    EXPECT_EQ(result.lse, sink);
  }
}

TEST(FinishRow, TakesHugeLogitsAndPassesOnNan) {
  EXPECT_EQ(finish_row<Math>(3e38F, 4, 0).output_scale, 0.25F);
  EXPECT_EQ(finish_row<Math>(-3e38F, 4, -kInfinity).output_scale, 0.25F);
  EXPECT_TRUE(std::isnan(finish_row<Math>(-kInfinity, NAN, 0).output_scale));
  EXPECT_TRUE(std::isnan(finish_row<Math>(1, 1, NAN).lse));
}

}  // namespace
}  // namespace attentile
