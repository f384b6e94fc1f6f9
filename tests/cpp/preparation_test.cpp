// prepare_query and write_cache, through the C API.
#include "attentile/preparation.hpp"

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <cstring>

#include "support.h"
#include "targets.h"

namespace attentile::test {
namespace {

class Preparation : public Backend {};

INSTANTIATE_TEST_SUITE_P(, Preparation, testing::ValuesIn(built_targets()),
                         testing::PrintToStringParamName());

constexpr attentile_dtype kBf16 = ATTENTILE_DTYPE_BF16;
constexpr attentile_dtype kFp32 = ATTENTILE_DTYPE_FP32;
constexpr attentile_dtype kFp8 = ATTENTILE_DTYPE_FP8_E4M3;

Tensor filled(attentile_dtype dtype, int64_t tokens, int64_t heads, int64_t width, float value) {
  Tensor tensor(dtype, 1, tokens, heads, width);
  tensor.fill(value);
  return tensor;
}

// Position 0 does not turn, and position 1 is a quarter turn.
Tensor quarter_turns() {
  Tensor table = filled(kFp32, 2, 1, 64, 0);
  for (int pair = 0; pair < 32; ++pair) {
    table.set(pair, 1);
    table.set(64 + 32 + pair, 1);
  }
  return table;
}

attentile_status outcome(attentile_status status, uint32_t flag) {
  return status == ATTENTILE_SUCCESS ? attentile_check_error_flag(flag) : status;
}

TEST_P(Preparation, TurnsPacksAndQuantisesQueries) {
  auto problem = prepare_query_problem();
  problem.backend = GetParam().backend;
  problem.dtype = kBf16;
  problem.out_dtype = kFp8;
  problem.rotary_dtype = problem.index_rotary_dtype = kFp32;
  problem.tokens = problem.rotary_tokens = problem.index_rotary_tokens = 2;
  problem.heads = problem.index_heads = 3;
  problem.latent_dim = 512;
  const Tensor table = quarter_turns();
  const Tensor q_rope = filled(kBf16, 2, 3, 64, 3);
  const Tensor q_latent = filled(kBf16, 2, 3, 512, 5);
  const Tensor index_q = filled(kBf16, 2, 3, 128, 7);
  const Tensor weights = filled(kBf16, 2, 3, 1, 2);
  Tensor out(kFp8, 1, 2, 3, 576);
  Tensor index_q_out(kFp8, 1, 2, 3, 128);
  Tensor weights_out(kFp32, 1, 2, 3, 1);
  std::array<int32_t, 2> positions{0, 1};
  const float scale = 0.5F;
  uint32_t flag = 0;
  auto tensors = prepare_query_tensors();
  tensors.positions = positions.data();
  tensors.q_rope = q_rope.input();
  tensors.q_latent = q_latent.input();
  tensors.rotary_table = tensors.index_rotary_table = table.input();
  tensors.q_scale = &scale;
  tensors.out = out.output();
  tensors.index_q = index_q.input();
  tensors.index_weights = weights.input();
  tensors.index_q_out = index_q_out.output();
  tensors.index_weights_out = weights_out.output();
  tensors.error_flag = &flag;

  const PrepareQueryPlan plan(problem);
  plan.run(tensors);
  for (int i = 0; i < out.size; ++i) {
    const bool negated = i >= out.strides.token && i % 2 == 0;
    ASSERT_EQ(out.get(i), i % 576 < 512 ? 10 : (negated ? -6 : 6)) << i;
  }
  for (int i = 0; i < index_q_out.size; ++i) {
    ASSERT_EQ(index_q_out.get(i), i >= index_q_out.strides.token && i % 128 < 32 ? -448 : 448) << i;
  }
  for (int i = 0; i < weights_out.size; ++i) EXPECT_EQ(weights_out.get(i), 2.0F / 64);
  for (const Tensor* written : {&out, &index_q_out, &weights_out}) {
    EXPECT_TRUE(written->memory.guards_intact());
  }

  positions[1] = 2;
  const attentile_status status = attentile_prepare_query_run(plan.get(), &tensors, nullptr);
  EXPECT_TRUE(is_invalid(outcome(status, flag), "rotary position"));
  tensors.index_q_out.data = nullptr;
  EXPECT_TRUE(is_invalid(attentile_prepare_query_run(plan.get(), &tensors, nullptr),
                         "index_q_out is null"));
}

TEST_P(Preparation, WritesOneSlotOfEachFormat) {
  struct Format {
    attentile_write_format name;
    uint16_t channels, token_bytes;
    int first_code, first_scale;  // of the last slot of two pages of three
  };
  for (const auto& [name, channels, token_bytes, first_code, first_scale] :
       {Format{ATTENTILE_WRITE_SPARSE_MLA, 512, 656, 5 * 656, 5 * 656 + 512},
        Format{ATTENTILE_WRITE_INDEXER, 128, 132, 3 * 132 + 2 * 128, 6 * 132 - 4}}) {
    auto problem = write_cache_problem();
    problem.backend = GetParam().backend;
    problem.format = name;
    problem.dtype = kBf16;
    problem.rotary_dtype = kFp32;
    problem.int64_slots = 1;
    problem.tokens = problem.pages = problem.rotary_tokens = 2;
    problem.page_size = 3;
    const Tensor table = quarter_turns();
    const Tensor k = filled(kBf16, 2, 1, channels, 7);
    const Tensor k_rope = filled(kBf16, 2, 1, 64, 1);
    Tensor cache(kFp8, 2, 3, 1, token_bytes);
    std::array<int64_t, 2> slots{-1, 5};
    const std::array<int32_t, 2> positions{9, 0};
    uint32_t flag = 0;
    auto tensors = write_cache_tensors();
    tensors.cache = cache.output();
    tensors.slots = slots.data();
    tensors.positions = positions.data();
    tensors.k = k.input();
    if (name != ATTENTILE_WRITE_INDEXER) tensors.k_rope = k_rope.input();
    tensors.rotary_table = table.input();
    tensors.error_flag = &flag;

    const WriteCachePlan plan(problem);
    plan.run(tensors);
    EXPECT_EQ(flag, 0);
    const Bytes written = cache.memory.contents();
    EXPECT_EQ(std::ranges::count(written, 0xFF), 5 * token_bytes);
    for (int i = 0; i < channels; ++i) ASSERT_EQ(cache.get(first_code + i), 448) << i;
    float scale = 0;
    std::memcpy(&scale, &written[first_scale], sizeof(scale));
    EXPECT_EQ(scale, 1.0F / 64);

    slots = {6, -1};
    const attentile_status status = attentile_write_cache_run(plan.get(), &tensors, nullptr);
    EXPECT_TRUE(is_invalid(outcome(status, flag), "slot past the end"));
    EXPECT_EQ(cache.memory.contents(), written);
    EXPECT_TRUE(cache.memory.guards_intact());
  }
}

TEST(PreparationProblems, HaveDefaultsAndAreChecked) {
  attentile_plan* plan = nullptr;
  auto prepare = prepare_query_problem();
  prepare.dtype = kBf16;
  prepare.latent_dim = 448;
  EXPECT_TRUE(is_invalid(attentile_prepare_query_plan(&prepare, &plan), "latent_dim is 448"));

  auto write = write_cache_problem();
  EXPECT_EQ(write.norm_eps, 1e-6F);
  write.dtype = kBf16;
  write.pages = write.page_size = 1 << 16;
  EXPECT_TRUE(is_invalid(attentile_write_cache_plan(&write, &plan), "pages * page_size"));
  write.format = static_cast<attentile_write_format>(6);
  EXPECT_TRUE(is_invalid(attentile_write_cache_plan(&write, &plan), "format is 6"));
  EXPECT_EQ(plan, nullptr);
}

}  // namespace
}  // namespace attentile::test
