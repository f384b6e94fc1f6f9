#include "core/band.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <initializer_list>
#include <random>

#include "core/validate.h"
#include "visibility.h"

namespace attentile::test {
namespace {

constexpr int64_t kFar = int64_t{1} << 60;
constexpr int64_t kLongest = kTokenLimit - 1;

// A mix of ordinary options and of the most extreme that validation lets through.
struct Case {
  Case(unsigned seed, std::initializer_list<int64_t> lengths) : random(seed) {
    given.dtype = ATTENTILE_DTYPE_FP32;
    given.cpu_threads = 1;
    given.k_heads = given.head_dim = given.value_dim = 1;
    given.causal = pick({0, 0, 1});
    given.align = static_cast<attentile_align>(pick({0, 1}));
    given.chunk = pick({0, 0, 0, 1, 3, 8, kLongest, kTokenLimit});
    given.q_offset = near({0, 0, kTokenLimit, -kTokenLimit, INT32_MAX, kFar - 4, 4 - kFar});
    given.k_offset = near(
        {0, given.q_offset / 2, clamped(given.q_offset, 4 - kFar, kFar - 4), kFar - 4, 4 - kFar});
    // A window as wide as the offsets' difference puts its edge among the keys.
    const int64_t apart = std::abs(given.q_offset - given.k_offset);
    given.window_left = near({-5, -5, 4, apart, kTokenLimit, INT64_MAX - 4});
    given.window_right = near({-5, -5, 4, apart, kTokenLimit, INT64_MAX - 4});
    const int32_t queries = pick(lengths);
    sequence = batched_sequence(0, queries, pick(lengths));

    AttentionProblem validated = given;
    EXPECT_TRUE(validate_problem(validated).ok());
    band = Band(validated);
    transposed_band = Band::transposed(validated);
  }

  int64_t pick(std::initializer_list<int64_t> choices) {
    return choices.begin()[random() % choices.size()];
  }

  int64_t near(std::initializer_list<int64_t> choices) {
    const int64_t centre = pick(choices);
    return centre + pick({-4, -1, 0, 0, 1, 4});
  }

  int64_t position(int32_t query) const {
    return query_position(given, sequence.queries, sequence.keys, query);
  }

  bool sees(int32_t query, int64_t key) const {
    return key >= 0 && key < sequence.keys &&
           is_visible(given, position(query), key + given.k_offset);
  }

  std::minstd_rand random;
  AttentionProblem given{};
  Sequence sequence{};
  Band band;
  Band transposed_band;
};

TEST(Band, FollowsTheDefinition) {
  for (unsigned seed = 0; seed < 50'000; ++seed) {
    const Case c(seed, {0, 1, 2, 8, 13});
    for (int32_t query = 0; query < c.sequence.queries; ++query) {
      ASSERT_EQ(c.band.position(c.sequence, query), c.position(query) - c.given.k_offset);
      const Range keys = c.band.keys_of(c.sequence, query);
      for (int32_t key = -1; key <= c.sequence.keys; ++key) {
        ASSERT_EQ(keys.contains(key), c.sees(query, key)) << "seed " << seed;
      }
    }
  }
}

TEST(Band, FollowsTheDefinitionAtTheLongestLengths) {
  for (unsigned seed = 0; seed < 200'000; ++seed) {
    Case c(seed, {1, 9, kLongest / 2, kLongest});
    const int32_t query = c.pick({0, c.sequence.queries / 2, c.sequence.queries - 1});
    const Range keys = c.band.keys_of(c.sequence, query);
    for (const int32_t key : {0, keys.begin - 1, keys.begin, keys.end - 1, keys.end,
                              c.sequence.keys / 2, c.sequence.keys - 1}) {
      ASSERT_EQ(keys.contains(key), c.sees(query, key)) << "seed " << seed << ", key " << key;
    }
  }
}

TEST(Band, BoundsTheKeysOfARangeOfQueries) {
  for (unsigned seed = 0; seed < 50'000; ++seed) {
    Case c(seed, {4, 8, 13});
    const auto begin = static_cast<int32_t>(c.pick({0, 1, 3}));
    const Range queries{begin, static_cast<int32_t>(c.pick({begin + 1, c.sequence.queries}))};
    const Range any = c.band.keys_of_any(c.sequence, queries);
    const Range all = c.band.keys_of_all(c.sequence, queries);
    for (int32_t key = 0; key < c.sequence.keys; ++key) {
      int32_t viewers = 0;
      for (int32_t query = queries.begin; query < queries.end; ++query)
        viewers += c.sees(query, key);
      ASSERT_TRUE(viewers == 0 || any.contains(key)) << "seed " << seed;
      ASSERT_EQ(all.contains(key), viewers == queries.size()) << "seed " << seed;
    }
  }
}

TEST(TransposedBand, GivesTheQueriesThatSeeAKey) {
  for (unsigned seed = 0; seed < 50'000; ++seed) {
    const Case c(seed, {0, 1, 2, 8, 13});
    for (int32_t key = 0; key < c.sequence.keys; ++key) {
      const Range queries = c.transposed_band.keys_of(transposed(c.sequence), key);
      ASSERT_TRUE((Range{0, c.sequence.queries}.covers(queries))) << "seed " << seed;
      for (int32_t query = 0; query < c.sequence.queries; ++query) {
        ASSERT_EQ(queries.contains(query), c.band.keys_of(c.sequence, query).contains(key))
            << "seed " << seed;
        ASSERT_EQ(c.transposed_band.position(transposed(c.sequence), key) - query,
                  key - c.band.position(c.sequence, query))
            << "seed " << seed;
      }
    }
  }
}

TEST(TransposedBand, AgreesWithTheBandAtTheLongestLengths) {
  for (unsigned seed = 0; seed < 200'000; ++seed) {
    Case c(seed, {1, 9, kLongest / 2, kLongest});
    const int32_t key = c.pick({0, c.sequence.keys / 2, c.sequence.keys - 1});
    const Range queries = c.transposed_band.keys_of(transposed(c.sequence), key);
    for (const int32_t query : {0, queries.begin - 1, queries.begin, queries.end - 1, queries.end,
                                c.sequence.queries / 2, c.sequence.queries - 1}) {
      const bool sees = Range{0, c.sequence.queries}.contains(query) &&
                        c.band.keys_of(c.sequence, query).contains(key);
      ASSERT_EQ(queries.contains(query), sees) << "seed " << seed << ", query " << query;
    }
  }
}

TEST(TransposedBand, BoundsTheQueriesOfARangeOfKeys) {
  for (unsigned seed = 0; seed < 50'000; ++seed) {
    Case c(seed, {4, 8, 13});
    const auto begin = static_cast<int32_t>(c.pick({0, 1, 3}));
    const Range keys{begin, static_cast<int32_t>(c.pick({begin + 1, c.sequence.keys}))};
    const Range any = c.transposed_band.keys_of_any(transposed(c.sequence), keys);
    const Range all = c.transposed_band.keys_of_all(transposed(c.sequence), keys);
    for (int32_t query = 0; query < c.sequence.queries; ++query) {
      const int32_t seen = c.band.keys_of(c.sequence, query).intersect(keys).size();
      ASSERT_TRUE(seen == 0 || any.contains(query)) << "seed " << seed;
      ASSERT_EQ(all.contains(query), seen == keys.size()) << "seed " << seed;
    }
  }
}

TEST(CompressedBand, ShowsAnEntryFromItsLastTokenOnBothSides) {
  std::minstd_rand random(1);  // NOLINT(*-random-generator-seed): failures must repeat
  const auto below = [&](int32_t limit) { return static_cast<int32_t>(random() % limit); };
  for (int round = 0; round < 20'000; ++round) {
    AttentionProblem problem{};
    problem.causal = 1;
    problem.window_left = problem.window_right = -1;
    problem.compression_length = 1 + below(7);
    problem.compression_stride = 1 + below(5);
    problem.q_offset = below(21) - 10;
    const int32_t tokens = below(40);
    const int32_t entries = below(2) == 0 ? 60 : below(9);
    const bool has_tokens = entries == 60;
    problem.optional_inputs = has_tokens ? ATTENTILE_INPUT_SEQLENS_K : 0;
    const Lengths keys{
        nullptr, has_tokens ? &tokens : nullptr, entries, entries, 1, entry_rule(problem)};
    const Sequence sequence = make_sequence(0, {0, 12, 12, 0, 12}, keys.extent(0));
    for (int32_t query = 0; query < sequence.queries; ++query) {
      const int64_t token = query + problem.q_offset + (has_tokens ? tokens - sequence.queries : 0);
      for (int32_t key = 0; key < entries; ++key) {
        const int64_t last = key * problem.compression_stride + problem.compression_length - 1;
        const bool exists = !has_tokens || last < tokens;
        ASSERT_EQ(key < sequence.keys, exists);
        if (!exists) continue;
        ASSERT_EQ(Band(problem).keys_of(sequence, query).contains(key), last <= token);
        ASSERT_EQ(Band::transposed(problem).keys_of(transposed(sequence), key).contains(query),
                  last <= token);
      }
    }
  }
}

}  // namespace
}  // namespace attentile::test
