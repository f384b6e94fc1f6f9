// What is particular to the CPU back end: its instruction sets, threads and strips.
#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <new>
#include <random>
#include <vector>

#include "support.h"

namespace {
std::atomic<int64_t> allocations = 0;
}

// These replace the allocator in the library too.
[[gnu::noinline]] void* operator new(size_t size) {
  ++allocations;
  if (void* memory = std::malloc(size)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t) noexcept { std::free(memory); }

namespace attentile::test {
namespace {

class InstructionSet : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (Plan(problem).describe().find("isa=" + GetParam()) == std::string::npos) {
      ASSERT_NE(GetParam(), "baseline");
      GTEST_SKIP() << "this processor lacks " << GetParam();
    }
  }

  ScopedVariable cap{"ATTENTILE_CPU_ISA", GetParam().c_str()};
  Problem problem = small_problem();
};

INSTANTIATE_TEST_SUITE_P(, InstructionSet, testing::Values("baseline", "avx2", "avx512"),
                         [](const auto& test) { return test.param; });

TEST_P(InstructionSet, TakesEveryHeadSize) {
  problem.batch = problem.q_heads = 1;
  problem.k_tokens = 19;
  for (problem.head_dim = 1; problem.head_dim <= 256; ++problem.head_dim) {
    problem.value_dim = 257 - problem.head_dim;
    problem.dtype = static_cast<attentile_dtype>(1 + problem.head_dim % 3);
    for (const int64_t queries : {1, 2, 4, 9}) {
      problem.q_tokens = queries;
      Call call(problem);
      ASSERT_TRUE(matches_reference(call)) << problem.head_dim << " by " << queries;
    }
  }
}

// Row counts are chosen to reach every width of strip, and more than one tile.
TEST_P(InstructionSet, TakesRandomMixesOfOptions) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    const auto pick = [&](std::initializer_list<int64_t> choices) {
      return choices.begin()[random() % choices.size()];
    };
    const auto sometimes = [&] { return random() % 3 == 0; };
    problem = small_problem();
    problem.dtype = sometimes() ? static_cast<attentile_dtype>(pick({1, 2})) : ATTENTILE_DTYPE_FP32;
    problem.q_tokens = pick({1, 1, 2, 3, 5, 8, 13, 24, 33, 50, 200});
    problem.k_tokens = pick({1, 15, 64, 65, 140});
    problem.k_heads = pick({1, 2});
    problem.q_heads = problem.k_heads * pick({1, 1, 2, 5});
    problem.head_dim = pick({3, 16});
    problem.value_dim = pick({5, 24});
    problem.causal = sometimes();
    problem.align = static_cast<attentile_align>(sometimes());
    problem.window_left = pick({-1, -1, -1, 0, 9, 70});
    problem.window_right = pick({-1, -1, -1, 0, 9, 70});
    problem.chunk = pick({0, 0, 0, 7, 90});
    problem.q_offset = pick({0, -5, 11});
    problem.k_offset = pick({0, -3, 8});
    problem.softcap = pick({0, 0, 1, 50});
    Call call(problem);

    const auto add = [&](uint32_t input) {
      if (sometimes()) call.problem.optional_inputs |= input;
      return has_input(call.problem, input);
    };
    const std::vector<int32_t> queries{static_cast<int32_t>(problem.q_tokens / 2), 1};
    const std::vector<int32_t> keys{1, static_cast<int32_t>(problem.k_tokens - 1)};
    std::vector<float> per_head(2 * problem.q_heads);
    for (float& value : per_head) value = pick({1, 3, 7}) / 100.0F;
    std::vector<float> bias(2 * problem.k_tokens);
    for (float& value : bias) value = random() % 8 == 0 ? -kInfinity : pick({-1, 0, 2});
    Bytes visible(2 * problem.q_tokens * problem.q_heads * problem.k_tokens);
    const int64_t percent = pick({0, 2, 70, 100});
    for (uint8_t& value : visible) value = static_cast<int64_t>(random() % 100) < percent ? 255 : 0;

    Tensors& tensors = call.tensors;
    const attentile_strides per_key{problem.k_tokens, 0, 0};
    if (add(ATTENTILE_INPUT_SEQLENS_Q)) tensors.seqlens_q = queries.data();
    if (add(ATTENTILE_INPUT_SEQLENS_K)) tensors.seqlens_k = keys.data();
    if (add(ATTENTILE_INPUT_SINKS)) tensors.sinks = per_head.data();
    if (add(ATTENTILE_INPUT_ALIBI_SLOPES)) {
      tensors.alibi_slopes = {per_head.data(), {pick({0, problem.q_heads}), 0, 0}};
    }
    if (add(ATTENTILE_INPUT_KEY_BIAS)) tensors.key_bias = {bias.data(), per_key};
    if (add(ATTENTILE_INPUT_KEY_MASK)) tensors.key_mask = {visible.data(), per_key};

    Tensor added(problem.dtype, 2, problem.q_tokens, problem.q_heads, problem.k_tokens);
    if (sometimes()) {
      added.randomise(seed);
      for (int64_t i = 0; i < added.size; ++i) {
        if (visible[i] == 0) added.set(i, -kInfinity);
      }
      const bool is_boolean = pick({0, 1}) != 0;
      call.problem.mask_dtype = is_boolean ? ATTENTILE_DTYPE_BOOL : problem.dtype;
      call.problem.mask_batch = pick({1, 2});
      call.problem.mask_tokens = pick({1, problem.q_tokens});
      call.problem.mask_heads = pick({1, problem.q_heads});
      tensors.mask = {is_boolean ? visible.data() : added.memory.data(), added.strides};
    }
    ASSERT_TRUE(matches_reference(call)) << "seed " << seed;
  }
}

TEST_P(InstructionSet, StaysAccurateOverManyKeys) {
  problem.dtype = ATTENTILE_DTYPE_FP32;
  problem.batch = 1;
  problem.q_tokens = 5;
  problem.k_tokens = 100'000;
  problem.head_dim = problem.value_dim = 4;
  Call call(problem);
  call.v.fill(0.7F);
  EXPECT_TRUE(matches_reference(call));
}

TEST_P(InstructionSet, PassesOnNanThroughTheSoftcap) {
  problem.softcap = 30;
  Call call(problem);
  call.k.set(0, NAN);
  call.run();
  EXPECT_TRUE(std::isnan(call.out.get(0)));
}

TEST(Cpu, RefusesAnUnknownInstructionSet) {
  const ScopedVariable cap("ATTENTILE_CPU_ISA", "mmx");
  EXPECT_TRUE(is_invalid(try_plan(small_problem()), "ATTENTILE_CPU_ISA is 'mmx'; it must be"));
}

TEST(Cpu, SplitsAGroupOfMoreHeadsThanATileHasRows) {
  Problem problem = small_problem();
  problem.q_tokens = 2;
  problem.q_heads = 250;
  problem.k_tokens = 9;
  Call call(problem);
  EXPECT_TRUE(matches_reference(call));
}

TEST(Cpu, GivesTheSameBitsOnAnyNumberOfThreads) {
  Problem problem = small_problem();
  problem.dtype = ATTENTILE_DTYPE_FP32;
  problem.q_tokens = problem.k_tokens = 400;
  problem.causal = 1;
  Call call(problem);
  const Bytes alone = call.run();
  for (const int32_t threads : {2, 3, 64}) {
    call.problem.cpu_threads = threads;
    EXPECT_EQ(call.run(), alone) << threads << " threads";
  }
}

TEST(Cpu, KeepsToItsThreadsAndAllocatesNothing) {
  Problem problem = small_problem();
  problem.q_tokens = 400;
  problem.cpu_threads = 3;
  Call call(problem);
  int64_t before = allocations;
  const Plan plan(problem);
  ASSERT_GT(allocations, before) << "the count must include the library's allocations";
  Buffer workspace(plan.workspace_bytes());

  int32_t tasks = 0;
  const auto backwards = [](void* seen, int32_t count, void (*task)(void*, int32_t),
                            void* argument) {
    *static_cast<int32_t*>(seen) = count;
    while (count > 0) task(argument, --count);
  };
  before = allocations;
  plan.run(call.tensors, workspace.data(), plan.workspace_bytes(),
           {nullptr, backwards, &tasks, {}});
  EXPECT_EQ(allocations, before);
  EXPECT_EQ(tasks, 3);
}

TEST(Cpu, NeedsNoMoreWorkspaceForLongerSequences) {
  Problem problem = small_problem();
  problem.q_tokens = problem.k_tokens = 1000;
  const size_t bytes = Plan(problem).workspace_bytes();
  problem.q_tokens = problem.k_tokens = 1'000'000'000;
  EXPECT_EQ(Plan(problem).workspace_bytes(), bytes);
}

// Multiplying the hidden values by zero would spread their NaN.
TEST(Cpu, SkipsBlocksThatTheMaskWhollyHides) {
  Problem problem = small_problem();
  problem.mask_dtype = ATTENTILE_DTYPE_BOOL;
  Call call(problem);
  Bytes visible(problem.k_tokens, 1);
  for (int64_t key = 64; key < 128; ++key) {
    visible[key] = 0;
    call.v.fill_token(0, key, NAN);
  }
  call.tensors.mask.data = visible.data();
  EXPECT_TRUE(matches_reference(call));
}

}  // namespace
}  // namespace attentile::test
