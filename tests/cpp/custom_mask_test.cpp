// Custom masks through the C API. The reference gets the same mask, written out.
#include <gtest/gtest.h>

#include <cstdint>
#include <random>
#include <vector>

#include "support.h"
#include "targets.h"

namespace attentile::test {
namespace {

constexpr int32_t kQueries = 150;
constexpr int32_t kKeys = 460;
constexpr int32_t kSize = 64;
constexpr int32_t kDown = 3;
constexpr int32_t kAcross = 8;
constexpr int32_t kPatterns = 2;

// Each sequence has its own two ranges for each query, and its own blocks.
struct Masks {
  explicit Masks(unsigned seed) {
    std::mt19937 random(seed);
    for (int32_t& end : ranges) end = static_cast<int32_t>(random() % (kKeys + 100)) - 50;
    for (int32_t& block : blocks) block = static_cast<int32_t>(random() % (kPatterns + 4)) - 1;
    for (uint32_t& word : patterns) word = random();
    for (int32_t row = 0; row < 2 * kQueries; ++row) {
      for (int32_t key = 0; key < kKeys; ++key) {
        written_out.push_back(static_cast<uint8_t>(in_ranges(row, key) && in_blocks(row, key)));
      }
    }
  }

  bool in_ranges(int32_t row, int32_t key) const {
    const auto in = [&](int32_t at) { return ranges[at] <= key && key < ranges[at + 1]; };
    return in(4 * row) || in(4 * row + 2);
  }

  bool in_blocks(int32_t row, int32_t key) const {
    const int32_t query = row % kQueries;
    const int32_t block = blocks[(row / kQueries * kDown + query / kSize) * kAcross + key / kSize];
    if (block < 2 || block >= 2 + kPatterns) return block == 1;
    const int32_t word = ((block - 2) * kSize + query % kSize) * 2 + key % kSize / 32;
    return (patterns[word] >> key % 32 & 1U) != 0;
  }

  void give_to(Call& call) const {
    call.problem.key_range_count = 2;
    call.problem.mask_block_size = kSize;
    call.problem.custom_per_sequence = 1;
    call.tensors.key_ranges = {ranges.data(), contiguous_strides(kQueries, 1, 4)};
    call.tensors.block_mask = {blocks.data(), contiguous_strides(kDown, 1, kAcross)};
    call.tensors.block_patterns = patterns.data();
    call.tensors.block_pattern_count = kPatterns;
  }

  void write_out_for(Call& call) const {
    call.problem.mask_dtype = ATTENTILE_DTYPE_BOOL;
    call.problem.mask_batch = 2;
    call.problem.mask_tokens = kQueries;
    call.tensors.mask = {written_out.data(), contiguous_strides(kQueries, 1, kKeys)};
  }

  std::vector<int32_t> ranges = std::vector<int32_t>(size_t{2} * kQueries * 4);
  std::vector<int32_t> blocks = std::vector<int32_t>(size_t{2} * kDown * kAcross);
  std::vector<uint32_t> patterns = std::vector<uint32_t>(size_t{kPatterns} * kSize * 2);
  Bytes written_out;
};

class CustomMask : public Backend {
 protected:
  Problem sized() {
    problem.q_tokens = kQueries;
    problem.k_tokens = kKeys;
    return problem;
  }
};

INSTANTIATE_TEST_SUITE_P(, CustomMask, testing::ValuesIn(built_targets()),
                         testing::PrintToStringParamName());

TEST_P(CustomMask, BothPassesMatchTheReference) {
  for (const int deterministic : {0, 1}) {
    const Masks masks(deterministic);
    problem.deterministic = deterministic;
    Call call(sized());
    masks.give_to(call);
    EXPECT_EQ(has_fused_backward(call.problem),
              problem.backend == ATTENTILE_BACKEND_EMULATED_HOPPER && deterministic == 0);
    EXPECT_EQ(call.run(Plan(call.problem), 0), call.run());
    Backward backward(call);
    backward.run();
    masks.write_out_for(call);
    EXPECT_TRUE(results_match_reference(call));
    EXPECT_TRUE(results_match_reference(backward));
  }
}

TEST_P(CustomMask, BadSizesAndMissingTensorsAreRefused) {
  EXPECT_TRUE(is_invalid(plan_with(&Problem::key_range_count, 9), "key_range_count"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::mask_block_size, 32), "mask_block_size"));
  const Masks masks(0);
  Call call(sized());
  masks.give_to(call);
  Tensors tensors = call.tensors;
  tensors.key_ranges.data = nullptr;
  EXPECT_TRUE(is_invalid(try_run(call.problem, tensors), "key_ranges"));
  tensors = call.tensors;
  tensors.block_patterns = nullptr;
  EXPECT_TRUE(is_invalid(try_run(call.problem, tensors), "block_patterns"));
  EXPECT_TRUE(is_invalid(try_run(sized(), call.tensors), "key_ranges"));
}

}  // namespace
}  // namespace attentile::test
