// What every back end promises of gradients. Each run starts from gradients of NaN and a workspace
// of 0xFF, all between guard bytes.
#include <gtest/gtest.h>

#include <cfloat>
#include <cmath>
#include <utility>
#include <vector>

#include "random_mix.h"
#include "support.h"
#include "targets.h"

namespace attentile::test {
namespace {

class Gradient : public Backend {};

INSTANTIATE_TEST_SUITE_P(, Gradient, testing::ValuesIn(built_targets()),
                         testing::PrintToStringParamName());

testing::AssertionResult both_passes_match(Call& call) {
  Backward backward(call);
  backward.gradients.d_lse = backward.d_lse.input();
  const testing::AssertionResult forward = matches_reference(call);
  return forward ? matches_reference(backward) : forward;
}

TEST_P(Gradient, MatchesTheReference) {
  for (const int causal : {0, 1}) {
    problem.causal = causal;
    Call call(problem);
    Backward backward(call);
    call.run();
    EXPECT_TRUE(matches_reference(backward)) << "causal " << causal;
  }
}

TEST_P(Gradient, SumsOverSeveralTilesOfEachSide) {
  problem.batch = problem.causal = 1;
  problem.q_tokens = 290;
  problem.k_tokens = 600;
  problem.head_dim = problem.value_dim = 56;
  for (const int deterministic : {0, 1}) {
    problem.deterministic = deterministic;
    Call call(problem);
    EXPECT_EQ(has_fused_backward(call.problem),
              problem.backend != ATTENTILE_BACKEND_CPU && deterministic == 0);
    EXPECT_TRUE(both_passes_match(call)) << "deterministic " << deterministic;
  }
}

TEST_P(Gradient, TakesWideHeads) {
  problem.batch = 1;
  for (const auto& [head_dim, value_dim] :
       {std::pair{128, 128}, {192, 128}, {256, 256}, {40, 200}}) {
    problem.head_dim = head_dim;
    problem.value_dim = value_dim;
    Call call(problem);
    EXPECT_TRUE(both_passes_match(call)) << head_dim << " by " << value_dim;
  }
}

TEST_P(Gradient, TakesRandomMixesOfOptions) {
  for (unsigned seed = 1000; seed < 1040; ++seed) {
    EXPECT_TRUE(random_mix_matches_reference(problem.backend, seed)) << "seed " << seed;
  }
}

TEST_P(Gradient, TakesNegativeAndZeroScales) {
  problem.causal = problem.has_scale = 1;
  for (const float scale : {-0.125F, 0.0F}) {
    problem.scale = scale;
    Call call(problem);
    EXPECT_TRUE(both_passes_match(call)) << "scale " << scale;
  }
}

TEST_P(Gradient, DescribesItself) {
  const bool is_cpu = problem.backend == ATTENTILE_BACKEND_CPU;
  const std::string text = GradientPlan(problem).describe();
  EXPECT_TRUE(text.starts_with(is_cpu ? "backend=cpu kernel=" : "backend=emulated-")) << text;
  EXPECT_NE(text, Plan(problem).describe());
}

TEST_P(Gradient, IgnoresWhatTheWorkspaceHolds) {
  problem.causal = problem.deterministic = 1;
  Call call(problem);
  Backward backward(call);
  call.run();
  EXPECT_EQ(backward.run(0xFF), backward.run(0));
}

TEST_P(Gradient, TakesADOutWhoseStridesAreZero) {
  problem.deterministic = 1;
  Call call(problem);
  Backward backward(call);
  call.run();
  backward.d_out.fill(0.5F);
  const Bytes expected = backward.run();
  backward.gradients.d_out.strides = {};
  backward.d_out.fill_token(0, 1, NAN);
  EXPECT_EQ(backward.run(), expected);
}

TEST_P(Gradient, LeavesGapsBetweenRowsAlone) {
  problem.deterministic = 1;
  Call call(problem);
  Backward backward(call);
  call.run();
  backward.run();
  for (const auto& [field, dense] : {std::pair{&Gradients::d_q, &backward.d_q},
                                     {&Gradients::d_k, &backward.d_k},
                                     {&Gradients::d_v, &backward.d_v}}) {
    const auto [batch, token, head] = dense->strides;
    Tensor wide(problem.dtype, problem.batch, batch / token, token / head, 72);
    wide.fill(7);
    Gradients gradients = backward.gradients;
    gradients.*field = wide.output();
    ASSERT_EQ(try_run(problem, call.tensors, gradients), ATTENTILE_SUCCESS);
    for (int64_t i = 0; i < wide.size; ++i) {
      ASSERT_EQ(wide.get(i), i % 72 < 64 ? dense->get(i / 72 * 64 + i % 72) : 7) << i;
    }
  }
}

TEST_P(Gradient, SumsTheMasksOverEachSharedAxis) {
  problem.q_tokens = 9;
  problem.q_heads = 4;
  problem.k_heads = 2;
  problem.head_dim = problem.value_dim = 8;
  problem.softcap = 2;
  problem.mask_dtype = ATTENTILE_DTYPE_FP32;
  problem.optional_gradients = ATTENTILE_GRADIENT_MASK;
  Tensor mask(ATTENTILE_DTYPE_FP32, problem.batch, problem.q_tokens, problem.q_heads,
              problem.k_tokens);
  mask.randomise(7);
  for (const unsigned shared : {0, 1, 2, 3, 4, 5, 6, 7}) {
    problem.mask_batch = (shared & 1U) != 0 ? 1 : problem.batch;
    problem.mask_tokens = (shared & 2U) != 0 ? 1 : problem.q_tokens;
    problem.mask_heads = (shared & 4U) != 0 ? 1 : problem.q_heads;
    Call call(problem);
    call.tensors.mask = mask.input();
    EXPECT_TRUE(both_passes_match(call)) << "shared axes " << shared;
  }
}

TEST_P(Gradient, NeverReadsBeyondALength) {
  const std::vector<int32_t> queries{1, 37, 0, 20};
  const std::vector<int32_t> keys{32, 0, 96, 47};
  const std::vector<float> sinks{0.5F, -1};
  problem.batch = 4;
  problem.optional_inputs =
      ATTENTILE_INPUT_SEQLENS_Q | ATTENTILE_INPUT_SEQLENS_K | ATTENTILE_INPUT_SINKS;
  problem.optional_gradients = ATTENTILE_GRADIENT_SINKS;
  Call call(problem);
  call.tensors.seqlens_q = queries.data();
  call.tensors.seqlens_k = keys.data();
  call.tensors.sinks = sinks.data();
  Backward backward(call);
  backward.gradients.d_lse = backward.d_lse.input();
  call.run();
  for (int64_t batch = 0; batch < problem.batch; ++batch) {
    for (int64_t i = queries[batch]; i < problem.q_tokens; ++i) {
      for (Tensor* rows : {&call.q, &call.out, &backward.d_out, &backward.d_lse}) {
        rows->fill_token(batch, i, NAN);
      }
    }
    for (int64_t j = keys[batch]; j < problem.k_tokens; ++j) {
      for (Tensor* rows : {&call.k, &call.v}) rows->fill_token(batch, j, NAN);
    }
  }
  EXPECT_TRUE(matches_reference(backward));
}

TEST_P(Gradient, NeverReadsUnderTheKeyMask) {
  problem.optional_inputs = ATTENTILE_INPUT_KEY_MASK | ATTENTILE_INPUT_KEY_BIAS;
  problem.optional_gradients = ATTENTILE_GRADIENT_KEY_BIAS;
  problem.softcap = 5;
  Call call(problem);
  Bytes visible(problem.batch * problem.k_tokens);
  std::vector<float> bias(visible.size(), 0.5F);
  for (int64_t key = 0; key < std::ssize(visible); ++key) {
    visible[key] = key >= 70 && key % 3 != 0;
    if (visible[key] != 0) continue;
    call.k.fill_token(0, key, NAN);
    call.v.fill_token(0, key, NAN);
    bias[key] = NAN;
  }
  call.tensors.key_mask = {visible.data(), {problem.k_tokens, 0, 0}};
  call.tensors.key_bias = {bias.data(), {problem.k_tokens, 0, 0}};
  EXPECT_TRUE(both_passes_match(call));
}

TEST_P(Gradient, IgnoresTheDLseOfRowsThatSeeNoKey) {
  problem.causal = 1;
  problem.k_tokens = 20;
  Call call(problem);
  Backward backward(call);
  backward.gradients.d_lse = backward.d_lse.input();
  call.run();
  for (int64_t query = 0; query < problem.q_tokens - problem.k_tokens; ++query) {
    backward.d_lse.fill_token(0, query, NAN);
  }
  EXPECT_TRUE(matches_reference(backward));
}

TEST_P(Gradient, WritesPackedRowsThatNoSequenceOwns) {
  const std::vector<int32_t> queries{3, 3, 20, 30, 35};
  const std::vector<int32_t> keys{2, 40, 40, 45, 149};
  const std::vector<float> sinks{0.5F, -1};
  problem.batch = 4;
  problem.causal = 1;
  problem.optional_gradients = ATTENTILE_GRADIENT_SINKS | ATTENTILE_GRADIENT_KEY_BIAS;
  constexpr uint32_t kQ = ATTENTILE_INPUT_CU_SEQLENS_Q;
  constexpr uint32_t kK = ATTENTILE_INPUT_CU_SEQLENS_K;
  for (const auto& [packed, dropout] :
       {std::pair{kQ, 0.0F}, {kK, 0}, {kQ | kK, 0}, {kQ | kK, 0.3F}}) {
    problem.optional_inputs = packed | ATTENTILE_INPUT_SINKS | ATTENTILE_INPUT_KEY_BIAS;
    problem.dropout = dropout;
    Call call(problem);
    const std::vector<float> bias(call.k_slabs() * problem.k_tokens, 0.25F);
    if (packed_q(problem)) call.tensors.cu_seqlens_q = queries.data();
    if (packed_k(problem)) call.tensors.cu_seqlens_k = keys.data();
    call.tensors.sinks = sinks.data();
    call.tensors.key_bias = {bias.data(), {problem.k_tokens, 0, 0}};
    EXPECT_TRUE(both_passes_match(call)) << "packed " << packed << ", dropout " << dropout;
  }
}

TEST_P(Gradient, TakesEmptyTensors) {
  const std::vector<float> terms(problem.k_tokens);
  problem.mask_dtype = ATTENTILE_DTYPE_FP32;
  problem.optional_inputs = ATTENTILE_INPUT_SINKS | ATTENTILE_INPUT_KEY_BIAS;
  problem.optional_gradients =
      ATTENTILE_GRADIENT_SINKS | ATTENTILE_GRADIENT_KEY_BIAS | ATTENTILE_GRADIENT_MASK;
  for (const auto size :
       {&Problem::batch, &Problem::q_tokens, &Problem::k_tokens, &Problem::q_heads}) {
    Problem empty = problem;
    empty.*size = 0;
    Call call(empty);
    call.tensors.mask.data = call.tensors.key_bias.data = call.tensors.sinks = terms.data();
    EXPECT_TRUE(both_passes_match(call));
  }
}

// Here the LSE has lost its low digits, so only finiteness is promised.
TEST_P(Gradient, StaysFiniteUnderHugeScoresAndTheLowestMask) {
  const auto expect_finite = [](Call& call) {
    Backward backward(call);
    call.run();
    backward.run();
    for (const Tensor* result : backward.results()) {
      for (int64_t i = 0; i < result->size; ++i) ASSERT_TRUE(std::isfinite(result->get(i))) << i;
    }
  };
  Call huge(problem);
  huge.problem.has_scale = 1;
  huge.problem.scale = 1.234e9F;
  expect_finite(huge);

  problem.mask_dtype = ATTENTILE_DTYPE_FP32;
  const std::vector<float> lowest(problem.k_tokens, -FLT_MAX);
  Call masked(problem);
  masked.tensors.mask.data = lowest.data();
  expect_finite(masked);
}

TEST_P(Gradient, PassesOnNanInALiveDOut) {
  Call call(problem);
  Backward backward(call);
  call.run();
  backward.d_out.set(0, NAN);
  backward.run();
  for (const Tensor* result : {&backward.d_q, &backward.d_k, &backward.d_v}) {
    EXPECT_TRUE(std::isnan(result->get(0)));
    EXPECT_FALSE(std::isnan(result->get(result->strides.batch)));
  }
}

TEST_P(Gradient, ReportsBadLengths) {
  std::vector<int32_t> keys{150, 150};
  problem.optional_inputs = ATTENTILE_INPUT_SEQLENS_K;
  Call call(problem);
  Backward backward(call);
  uint32_t flag = 0;
  call.tensors.seqlens_k = keys.data();
  call.tensors.error_flag = &flag;
  call.run();
  keys[1] = 151;
  attentile_status status = try_run(problem, call.tensors, backward.gradients);
  if (problem.backend != ATTENTILE_BACKEND_CPU) {
    EXPECT_EQ(status, ATTENTILE_SUCCESS);
    for (const Tensor* result : {&backward.d_q, &backward.d_k, &backward.d_v}) {
      EXPECT_EQ(result->get(result->size - 1), 0);
    }
    status = attentile_check_error_flag(flag);
  }
  EXPECT_TRUE(is_invalid(status, "seqlens_k is negative, or exceeds"));
}

}  // namespace
}  // namespace attentile::test
