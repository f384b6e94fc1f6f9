// What every back end promises, on each one that takes host memory.
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <cfloat>
#include <cmath>
#include <cstring>
#include <thread>
#include <vector>

#include "support.h"
#include "targets.h"

namespace attentile::test {
namespace {

INSTANTIATE_TEST_SUITE_P(, Backend, testing::ValuesIn(built_targets()),
                         testing::PrintToStringParamName());

TEST_P(Backend, MatchesTheReference) {
  for (const int causal : {0, 1}) {
    problem.causal = causal;
    Call call(problem);
    EXPECT_TRUE(matches_reference(call)) << "causal " << causal;
  }
}

TEST_P(Backend, DescribesItself) {
  const bool is_cpu = problem.backend == ATTENTILE_BACKEND_CPU;
  const std::string text = Plan(problem).describe();
  EXPECT_TRUE(text.starts_with(is_cpu ? "backend=cpu kernel=" : "backend=emulated-")) << text;
}

TEST_P(Backend, IgnoresWhatTheWorkspaceHolds) {
  problem.causal = 1;
  const Plan plan(problem);
  Call call(problem);
  EXPECT_EQ(call.run(plan, 0xFF), call.run(plan, 0));
}

TEST_P(Backend, RunsWithoutAnLse) {
  Call with(problem);
  Call without(problem);
  without.tensors.lse = {};
  with.run();
  without.run();
  EXPECT_EQ(with.out.memory.contents(), without.out.memory.contents());
}

TEST_P(Backend, SharesAPlanBetweenThreads) {
  const Plan plan(problem);
  Call first(problem);
  Call second(problem);
  second.v.randomise(4);
  const auto repeat = [&](Call& call, const Bytes& expected) {
    for (int round = 0; round < 5; ++round) EXPECT_EQ(call.run(plan), expected);
  };
  const Bytes first_alone = first.run(plan);
  const Bytes second_alone = second.run(plan);
  const std::jthread other([&] { repeat(first, first_alone); });
  repeat(second, second_alone);
}

TEST_P(Backend, LeavesGapsBetweenOutputRowsAlone) {
  Call call(problem);
  call.run();
  Tensor wide(problem.dtype, problem.batch, problem.q_tokens, problem.q_heads, 72);
  wide.fill(7);
  call.tensors.out = {wide.memory.data(), wide.strides};
  ASSERT_EQ(try_run(problem, call.tensors), ATTENTILE_SUCCESS);
  for (int64_t i = 0; i < wide.size; ++i) {
    ASSERT_EQ(wide.get(i), i % 72 < 64 ? call.out.get(i / 72 * 64 + i % 72) : 7) << i;
  }
}

TEST_P(Backend, NeverReadsBeyondALength) {
  const std::vector<int32_t> queries{1, 37, 0, 20};
  const std::vector<int32_t> keys{32, 64, 96, 48};
  problem.batch = 4;
  problem.k_tokens = 128;
  problem.optional_inputs = ATTENTILE_INPUT_SEQLENS_Q | ATTENTILE_INPUT_SEQLENS_K;
  Call call(problem);
  call.tensors.seqlens_q = queries.data();
  call.tensors.seqlens_k = keys.data();
  const auto run_with_dead = [&](float value) {
    for (int64_t batch = 0; batch < problem.batch; ++batch) {
      for (int64_t i = queries[batch]; i < problem.q_tokens; ++i)
        call.q.fill_token(batch, i, value);
      for (int64_t j = keys[batch]; j < problem.k_tokens; ++j) {
        call.k.fill_token(batch, j, value);
        call.v.fill_token(batch, j, value);
      }
    }
    return call.run();
  };
  const Bytes with_zeros = run_with_dead(0);
  EXPECT_EQ(run_with_dead(NAN), with_zeros);
  EXPECT_TRUE(matches_reference(call));
}

TEST_P(Backend, NeverReadsUnderTheKeyMask) {
  problem.optional_inputs = ATTENTILE_INPUT_KEY_MASK | ATTENTILE_INPUT_KEY_BIAS;
  Call call(problem);
  Bytes visible(problem.batch * problem.k_tokens);
  std::vector<float> bias(visible.size(), 0.5F);
  for (size_t key = 70; key < visible.size(); ++key) visible[key] = key % 3;
  call.tensors.key_mask = {visible.data(), {problem.k_tokens, 0, 0}};
  call.tensors.key_bias = {bias.data(), {problem.k_tokens, 0, 0}};
  const auto run_with_dead = [&](float value) {
    for (int64_t key = 0; key < std::ssize(visible); ++key) {
      if (visible[key] != 0) continue;
      call.k.fill_token(0, key, value);
      call.v.fill_token(0, key, value);
      bias[key] = value;
    }
    return call.run();
  };
  const Bytes with_zeros = run_with_dead(0);
  EXPECT_EQ(run_with_dead(NAN), with_zeros);
  EXPECT_TRUE(matches_reference(call));
}

TEST_P(Backend, WritesPackedRowsThatNoSequenceOwns) {
  const std::vector<int32_t> queries{3, 3, 20, 30, 35};
  const std::vector<int32_t> keys{0, 40, 40, 45, 149};
  const std::vector<float> sinks{0.5F, -1};
  problem.batch = 4;
  problem.causal = 1;
  problem.optional_inputs =
      ATTENTILE_INPUT_CU_SEQLENS_Q | ATTENTILE_INPUT_CU_SEQLENS_K | ATTENTILE_INPUT_SINKS;
  Call call(problem);
  call.tensors.cu_seqlens_q = queries.data();
  call.tensors.cu_seqlens_k = keys.data();
  call.tensors.sinks = sinks.data();
  EXPECT_TRUE(matches_reference(call));
}

TEST_P(Backend, TakesEmptyTensors) {
  for (const auto size :
       {&Problem::batch, &Problem::q_tokens, &Problem::k_tokens, &Problem::q_heads}) {
    Problem empty = problem;
    empty.*size = 0;
    Call call(empty);
    if (call.q.size == 0) call.tensors.q.data = call.tensors.out.data = nullptr;
    if (call.k.size == 0) call.tensors.k.data = call.tensors.v.data = nullptr;
    EXPECT_TRUE(matches_reference(call));
  }
}

TEST_P(Backend, AveragesUnderHugeEqualScores) {
  constexpr float kHuge = 133120;
  for (const int64_t queries : {1, 37}) {
    problem.q_tokens = queries;
    problem.has_scale = 1;
    problem.scale = 0.0883F;  // not a power of two, so that scaling rounds
    Call call(problem);
    for (Tensor* tensor : {&call.q, &call.k, &call.v}) tensor->fill(kHuge);
    call.run();
    for (int64_t i = 0; i < call.out.size; ++i) ASSERT_EQ(call.out.get(i), kHuge) << i;
  }
}

TEST_P(Backend, TakesNegativeAndZeroScales) {
  problem.causal = problem.has_scale = 1;
  for (const float scale : {-0.125F, 0.0F}) {
    problem.scale = scale;
    Call call(problem);
    EXPECT_TRUE(matches_reference(call)) << "scale " << scale;
  }
}

// The scale over such a cap is too large for FP32.
TEST_P(Backend, TakesZeroScoresUnderATinySoftcap) {
  problem.softcap = 1e-40F;
  Call call(problem);
  call.q.fill(0);
  EXPECT_TRUE(matches_reference(call));
}

TEST_P(Backend, DropsThePatternsWeightsAndLeavesTheLseAlone) {
  problem.causal = 1;
  problem.dropout = 0.3F;
  for (const int64_t queries : {1, 3, 37, 200}) {
    problem.q_tokens = queries;
    Call call(problem);
    EXPECT_TRUE(matches_reference(call)) << queries << " queries";
  }
}

TEST_P(Backend, ReadsTheDropoutSeedOnEachRun) {
  problem.dropout = 0.3F;
  const Plan plan(problem);
  Call call(problem);
  const Bytes first = call.run(plan);
  EXPECT_EQ(call.run(plan), first);
  call.dropout_seed ^= uint64_t{1} << 63U;
  EXPECT_NE(call.run(plan), first);
}

TEST_P(Backend, TakesMasksOfMinusInfinityAndOfTheLowestFloat) {
  problem.mask_dtype = ATTENTILE_DTYPE_FP32;
  problem.mask_tokens = problem.q_tokens;
  for (const float hidden : {-kInfinity, -FLT_MAX}) {
    // Row 0 is wholly hidden, and every other row at its start.
    std::vector<float> mask(problem.q_tokens * problem.k_tokens, hidden);
    for (int64_t row = 1; row < problem.q_tokens; ++row) {
      std::fill_n(mask.begin() + (row + 1) * problem.k_tokens - row, row, 0.0F);
    }
    Call call(problem);
    call.tensors.mask = {mask.data(), {0, problem.k_tokens, 0}};
    EXPECT_TRUE(matches_reference(call)) << "hidden by " << hidden;
  }
}

TEST_P(Backend, PassesOnNanInLiveInput) {
  for (const auto input : {&Call::q, &Call::k, &Call::v}) {
    Call call(problem);
    (call.*input).set(0, NAN);
    call.run();
    EXPECT_TRUE(std::isnan(call.out.get(0)));
    EXPECT_EQ(std::isnan(call.lse.get(0)), input != &Call::v);
    EXPECT_FALSE(std::isnan(call.out.get(call.out.strides.batch)));
  }
}

TEST_P(Backend, ReportsBadLengths) {
  const std::vector<int32_t> keys{150, 151};
  problem.optional_inputs = ATTENTILE_INPUT_SEQLENS_K;
  Call call(problem);
  uint32_t flag = 0;
  call.tensors.seqlens_k = keys.data();
  call.tensors.error_flag = &flag;
  attentile_status status = try_run(problem, call.tensors);
  if (problem.backend != ATTENTILE_BACKEND_CPU) {
    EXPECT_EQ(status, ATTENTILE_SUCCESS);
    EXPECT_EQ(call.out.get(call.out.size - 1), 0);
    status = attentile_check_error_flag(flag);
  }
  EXPECT_TRUE(is_invalid(status, "seqlens_k is negative, or exceeds"));
}

TEST_P(Backend, ReachesBeyond32BitOffsets) {
  Call call(problem);
  call.run();

  // Only the pages in use take memory. Each tensor's second sequence is 2^32 elements on.
  constexpr int64_t kStride = int64_t{1} << 32;
  constexpr int64_t kSlotBytes = 1 << 20;
  constexpr size_t kBytes = 2 * kStride + 4 * kSlotBytes;
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) GTEST_SKIP() << "the system refuses 8 GiB of address space";
  auto* slot = static_cast<uint8_t*>(memory);
  Tensors far = call.tensors;
  for (const auto& [input, tensor] :
       {std::pair{&far.q, &call.q}, {&far.k, &call.k}, {&far.v, &call.v}}) {
    const int64_t bytes = 2 * tensor->strides.batch;
    std::memcpy(slot, tensor->memory.data(), bytes);
    std::memcpy(slot + 2 * kStride, tensor->memory.data() + bytes, bytes);
    input->data = slot;
    input->strides.batch = kStride;
    slot += kSlotBytes;
  }
  far.out.data = slot;
  far.out.strides.batch = kStride;
  EXPECT_EQ(try_run(problem, far), ATTENTILE_SUCCESS);
  const int64_t bytes = 2 * call.out.strides.batch;
  EXPECT_EQ(std::memcmp(slot, call.out.memory.data(), bytes), 0);
  EXPECT_EQ(std::memcmp(slot + 2 * kStride, call.out.memory.data() + bytes, bytes), 0);
  munmap(memory, kBytes);
}

// Runs bad offsets, and expects the results of sound ones that keep only the first sequence.
void expect_only_first_sequence(const std::vector<int32_t>& offsets, int64_t tokens) {
  Problem problem = small_problem(ATTENTILE_BACKEND_EMULATED_HOPPER);
  problem.batch = std::ssize(offsets) - 1;
  problem.q_tokens = tokens;
  problem.k_tokens = 5;
  problem.optional_inputs = ATTENTILE_INPUT_CU_SEQLENS_Q;
  std::vector<int32_t> sound(offsets.size(), offsets[1]);
  sound[0] = offsets[0];
  Call call(problem);
  uint32_t flag = 0;
  call.tensors.error_flag = &flag;
  call.tensors.cu_seqlens_q = sound.data();
  ASSERT_TRUE(matches_reference(call));
  const Bytes expected = call.run();
  ASSERT_EQ(flag, 0);
  call.tensors.cu_seqlens_q = offsets.data();
  EXPECT_EQ(call.run(), expected);
  EXPECT_EQ(flag, ATTENTILE_BAD_CU_SEQLENS_Q);
}

TEST(Hopper, LeavesOutASequenceThatLiesOverAnEarlierOne) {
  if (!is_built("emulated-hopper")) GTEST_SKIP() << "this build lacks the emulator";
  expect_only_first_sequence({0, 100, 50, 150}, 150);
}

// Together these sequences have far more rows than q.
TEST(Hopper, ComputesZigzagOffsetsOnce) {
  if (!is_built("emulated-hopper")) GTEST_SKIP() << "this build lacks the emulator";
  std::vector<int32_t> offsets(600);
  for (size_t index = 1; index < offsets.size(); index += 2) offsets[index] = 300;
  expect_only_first_sequence(offsets, 300);
}

}  // namespace
}  // namespace attentile::test
