// fp8_attention, on each back end that takes host memory.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <tuple>
#include <utility>
#include <vector>

#include "random_mix.h"
#include "support.h"
#include "targets.h"

namespace attentile::test {
namespace {

// The opposite of the defaults in every choice but the repair.
Method coarse_method(float repair_tau = -1) {
  Method method = fp8_method();
  method.qk_dtype = ATTENTILE_DTYPE_FP8_E4M3;
  method.smooth_v = 0;
  method.bit_exp = method.lazy_rescale = method.diagonal_first = 1;
  method.repair_tau = repair_tau;
  return method;
}

class Fp8Attention : public Backend {
 protected:
  // Each query's sum of weights, where key j has the base-2 logit logits[j] and so weighs about
  // 2^logits[j].
  std::vector<double> weight_sums(const std::vector<float>& logits, int64_t queries = 1) const {
    Problem biased = problem;
    biased.batch = biased.q_heads = 1;
    biased.q_tokens = queries;
    biased.k_tokens = std::ssize(logits);
    biased.optional_inputs = ATTENTILE_INPUT_KEY_BIAS;
    std::vector<float> bias = logits;
    for (float& term : bias) term *= kLn2;
    Call call(biased);
    call.q.fill(0);
    call.tensors.key_bias.data = bias.data();
    call.run_fp8(method);
    std::vector<double> sums(queries);
    for (int64_t query = 0; query < queries; ++query) sums[query] = std::exp(call.lse.get(query));
    return sums;
  }

  // To 11 bits, which the tensor cores' sums keep.
  testing::AssertionResult weighs(const std::vector<float>& logits, double expected) const {
    const double sum = weight_sums(logits).front();
    if (std::abs(sum / expected - 1) < 0x1p-11) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the weights sum to " << sum << ", not " << expected;
  }

  // Two keys, each alone in its block.
  static std::vector<float> apart(float first, float second) {
    std::vector<float> logits(129, -kInfinity);
    logits.front() = first;
    logits.back() = second;
    return logits;
  }

  Method method = fp8_method();
};

INSTANTIATE_TEST_SUITE_P(, Fp8Attention, testing::ValuesIn(built_targets()),
                         testing::PrintToStringParamName());

// Rounding to E4M3 costs 2.6% on average. Both the weights and the values pay that, and so do Q and
// K unless they are INT8. The coarse method also drops each row's lightest keys.
TEST_P(Fp8Attention, ErrsByTheRoundingsOfItsMethod) {
  Method repaired = method;
  repaired.repair_tau = 0;
  problem.batch = 1;
  problem.k_tokens = 300;
  for (const auto& [head_dim, value_dim] :
       {std::pair{64, 64}, {128, 128}, {192, 128}, {256, 256}}) {
    problem.head_dim = head_dim;
    problem.value_dim = value_dim;
    problem.causal = head_dim % 128 == 0;
    Call call(problem);
    for (const auto& [tried, least, most] : {std::tuple{method, 0.03, 0.042},
                                             {repaired, 0.02, 0.031},
                                             {coarse_method(), 0.045, 0.08}}) {
      if (tried.repair_tau >= 0 && head_dim > 128) continue;
      call.run_fp8(tried);
      const double error = relative_error(call);
      EXPECT_GT(error, least) << head_dim;
      EXPECT_LT(error, most) << head_dim;
    }
  }
}

TEST_P(Fp8Attention, RoundsWeightsToE4m3) {
  EXPECT_TRUE(weighs({0, -0.3F}, 1 + 208.0 / 256));
  method.lazy_rescale = 1;
  EXPECT_TRUE(weighs({0, -7.7F}, 1 + 2 * 0x1p-9));  // a subnormal
  EXPECT_TRUE(weighs({0, -10.1F}, 1));
}

TEST_P(Fp8Attention, ReadsTheLogitAsAWeightsBits) {
  method.bit_exp = 1;
  EXPECT_TRUE(weighs({0, -0.3F}, 1 + 224.0 / 256));
  method.lazy_rescale = 1;
  EXPECT_TRUE(weighs({0, -0.5F}, 1.75));
  EXPECT_TRUE(weighs({0, -5.97F}, 1 + 0x1p-6));
  EXPECT_TRUE(weighs({0, -6.03F}, 1));
}

TEST_P(Fp8Attention, RepairsWeightsFromTheThresholdUp) {
  const std::vector<float> logits{0, -0.5F, -1.5F, -6.5F};
  method = coarse_method(0);
  EXPECT_TRUE(weighs(logits, 1 + std::exp2(-0.5) + std::exp2(-1.5) + std::exp2(-6.5)));
  method = coarse_method(0.75F);
  EXPECT_TRUE(weighs(logits, 1 + std::exp2(-0.5) + 0.375));
}

// A reference is weighed exactly, and the other key is rounded.
TEST_P(Fp8Attention, MovesTheReferenceOnlyBeyondItsHeadroom) {
  EXPECT_TRUE(weighs(apart(0, 1.75F), 1 + 416.0 / 128));
  EXPECT_TRUE(weighs(apart(0, 1.85F), std::exp2(1.85) + 1));
  method.lazy_rescale = 1;
  EXPECT_TRUE(weighs(apart(0, 7.95F), 1 + 240));
  EXPECT_TRUE(weighs(apart(0, 8.05F), std::exp2(8.05) + 1));
  EXPECT_TRUE(weighs(apart(-kInfinity, -30.3F), std::exp2(-30.3)));
}

// The light key vanishes unless it comes first.
TEST_P(Fp8Attention, StartsEachSpanOfQueriesOnTheDiagonal) {
  method = coarse_method();
  for (const int32_t diagonal_first : {0, 1}) {
    method.diagonal_first = diagonal_first;
    const std::vector<double> sums = weight_sums(apart(0, -7), 130);
    EXPECT_NEAR(sums[127], 1, 0x1p-11);
    EXPECT_NEAR(sums[128], 1 + diagonal_first * 0x1p-7, 0x1p-11);
  }
}

// Every number is its group's largest or 0, so nothing is lost unless an outlier's step is shared.
TEST_P(Fp8Attention, KeepsAnOutliersStepToItsOwnGroup) {
  method.repair_tau = 0;
  problem.batch = 1;
  Call call(problem);
  for (Tensor* tensor : {&call.q, &call.k, &call.v}) {
    for (int64_t i = 0; i < tensor->size; ++i) tensor->set(i, std::copysign(1, tensor->get(i)));
  }
  for (int64_t i = 0; i < call.q.size; i += 64) call.q.set(i, 0);
  for (int64_t i = 0; i < 64; ++i) call.q.set(i, i == 1 ? 4096 : 0);
  for (int64_t i = 0; i < call.k.size; ++i) {
    const int64_t key = i / 64;
    if (key < 64 && key % 8 < 2) call.k.set(i, i % 64 == 0 ? 4096 : 0);
    if (key % 2 == 1) call.k.set(i, -call.k.get(i - 64));  // so the mean is 0
  }
  call.run_fp8(method);
  EXPECT_TRUE(results_match_reference(call));
}

TEST_P(Fp8Attention, TakesOutTheMeansOfKAndV) {
  const std::vector<float> sinks{3, 20};
  problem.dtype = ATTENTILE_DTYPE_FP16;
  Call call(problem);
  for (int64_t i = 0; i < call.k.size; ++i) {
    call.k.set(i, call.k.get(i) + (i % 2 == 0 ? 30.0F : -30.0F));
    call.v.set(i, call.v.get(i) + 10);
  }
  call.run_fp8(method);
  const double centred_error = relative_error(call);
  EXPECT_LT(centred_error, 0.001);
  method.smooth_v = 0;
  call.run_fp8(method);
  EXPECT_GT(relative_error(call), 3 * centred_error);

  call.problem.optional_inputs = ATTENTILE_INPUT_SINKS;
  call.tensors.sinks = sinks.data();
  call.run_fp8(fp8_method());
  EXPECT_LT(relative_error(call), 0.005);
}

TEST_P(Fp8Attention, KeepsConstantChannelsOverManyKeys) {
  problem.batch = problem.q_heads = 1;
  problem.q_tokens = 3;
  problem.k_tokens = 8192;
  problem.has_scale = 1;
  problem.scale = 0.25F;
  Call call(problem);
  for (int64_t i = 0; i < call.v.size; ++i) call.v.set(i, static_cast<float>(i % 2));
  call.run_fp8(method);
  for (int64_t i = 0; i < call.out.size; ++i) ASSERT_EQ(call.out.get(i), i % 2) << i;
}

TEST_P(Fp8Attention, AveragesUnderHugeEqualScores) {
  constexpr float kHuge = 133120;
  Call call(problem);
  for (Tensor* tensor : {&call.q, &call.k, &call.v}) tensor->fill(kHuge);
  for (const Method& tried : {method, coarse_method()}) {
    call.run_fp8(tried);
    for (int64_t i = 0; i < call.out.size; ++i) ASSERT_EQ(call.out.get(i), kHuge) << i;
  }
}

TEST_P(Fp8Attention, GivesFiniteOutputForFiniteInput) {
  for (const auto& [dtype, size] : {std::pair{ATTENTILE_DTYPE_BF16, 0.0F},
                                    {ATTENTILE_DTYPE_BF16, 1e-38F},
                                    {ATTENTILE_DTYPE_BF16, 1e4F},
                                    {ATTENTILE_DTYPE_BF16, cpu::kLargestFinite<Bf16>},
                                    {ATTENTILE_DTYPE_FP16, cpu::kLargestFinite<Fp16>}}) {
    problem.dtype = dtype;
    Call call(problem);
    for (Tensor* tensor : {&call.q, &call.k, &call.v}) {
      for (int64_t i = 0; i < tensor->size; ++i) tensor->set(i, tensor->get(i) > -1 ? size : -size);
    }
    for (const Method& tried : {method, coarse_method(0)}) {
      call.run_fp8(tried);
      for (int64_t i = 0; i < call.out.size; ++i) {
        ASSERT_TRUE(std::isfinite(call.out.get(i))) << "inputs of " << size << ", element " << i;
      }
    }
  }
}

TEST_P(Fp8Attention, IgnoresDeadMemoryAndTheWorkspace) {
  const std::vector<int32_t> queries{1, 37, 0, 20};
  const std::vector<int32_t> keys{32, 150, 96, 131};
  problem.batch = 4;
  problem.optional_inputs = ATTENTILE_INPUT_SEQLENS_Q | ATTENTILE_INPUT_SEQLENS_K |
                            ATTENTILE_INPUT_KEY_MASK | ATTENTILE_INPUT_KEY_BIAS;
  Call call(problem);
  Bytes visible(problem.batch * problem.k_tokens);  // the first sequence sees nothing
  std::vector<float> bias(visible.size());
  for (size_t key = 70; key < visible.size(); ++key) visible[key] = key % 3;
  for (size_t key = 0; key < bias.size(); key += 7) bias[key] = -1e8F;
  call.tensors.seqlens_q = queries.data();
  call.tensors.seqlens_k = keys.data();
  call.tensors.key_mask = {visible.data(), {problem.k_tokens, 0, 0}};
  call.tensors.key_bias = {bias.data(), {problem.k_tokens, 0, 0}};
  const auto fill_dead = [&](float value) {
    for (int64_t batch = 0; batch < problem.batch; ++batch) {
      for (int64_t i = queries[batch]; i < problem.q_tokens; ++i)
        call.q.fill_token(batch, i, value);
      for (int64_t j = 0; j < problem.k_tokens; ++j) {
        const int64_t key = batch * problem.k_tokens + j;
        const bool is_hidden = j >= keys[batch] || visible[key] == 0;
        if (is_hidden) bias[key] = value;
        if (!is_hidden && bias[key] == 0) continue;
        call.k.fill_token(batch, j, value);
        call.v.fill_token(batch, j, value);
      }
    }
  };
  for (const Method& tried : {method, coarse_method(0)}) {
    const Fp8AttentionPlan plan(problem, tried);
    fill_dead(0);
    const Bytes with_zeros = call.run(plan, 0);
    EXPECT_TRUE(results_match_reference(call, kQuantisedSlack));
    for (const float value : {NAN, 1e30F}) {
      fill_dead(value);
      EXPECT_EQ(call.run(plan, 0xFF), with_zeros) << value;
    }
  }
}

TEST_P(Fp8Attention, GivesAPackedSequenceItsOwnBitsAndClearsOtherRows) {
  const std::vector<int32_t> queries{3, 3, 20, 30, 170};
  const std::vector<int32_t> keys{0, 40, 40, 45, 245};
  const std::vector<float> sinks{0.5F, -1};
  problem.batch = 4;
  problem.q_tokens = 172;
  problem.k_tokens = 250;
  problem.causal = 1;
  problem.optional_inputs =
      ATTENTILE_INPUT_CU_SEQLENS_Q | ATTENTILE_INPUT_CU_SEQLENS_K | ATTENTILE_INPUT_SINKS;
  Call call(problem);
  call.tensors.cu_seqlens_q = queries.data();
  call.tensors.cu_seqlens_k = keys.data();

  problem.batch = 1;
  problem.q_tokens = 140;
  problem.k_tokens = 200;
  problem.optional_inputs = ATTENTILE_INPUT_SINKS;
  Call last(problem);
  last.tensors.sinks = call.tensors.sinks = sinks.data();
  for (const auto& [input, first] : {std::pair{&Call::q, 30}, {&Call::k, 45}, {&Call::v, 45}}) {
    Tensor& copy = last.*input;
    for (int64_t i = 0; i < copy.size; ++i) {
      copy.set(i, (call.*input).get(first * copy.strides.token + i));
    }
  }
  for (const Method& tried : {method, coarse_method(0)}) {
    call.run_fp8(tried);
    EXPECT_TRUE(results_match_reference(call, kQuantisedSlack));
    last.run_fp8(tried);
    for (int64_t i = 0; i < last.out.size; ++i) {
      ASSERT_EQ(call.out.get(30 * call.out.strides.token + i), last.out.get(i)) << i;
    }
  }
}

TEST_P(Fp8Attention, TakesEmptyTensors) {
  for (const auto size :
       {&Problem::batch, &Problem::q_tokens, &Problem::k_tokens, &Problem::q_heads}) {
    Problem empty = problem;
    empty.*size = 0;
    Call call(empty);
    if (call.q.size == 0) call.tensors.q.data = call.tensors.out.data = nullptr;
    if (call.k.size == 0) call.tensors.k.data = call.tensors.v.data = nullptr;
    call.run_fp8(coarse_method());
    EXPECT_TRUE(results_match_reference(call));
  }
}

TEST_P(Fp8Attention, TakesNegativeAndZeroScales) {
  problem.causal = problem.has_scale = 1;
  for (const float scale : {-0.125F, 0.0F}) {
    problem.scale = scale;
    Call call(problem);
    call.run_fp8(method);
    EXPECT_LT(relative_error(call), 0.042) << "scale " << scale;
  }
}

TEST_P(Fp8Attention, RunsWithoutAnLseAndLeavesGapsAlone) {
  Call call(problem);
  call.run_fp8(method);
  Tensor wide(problem.dtype, problem.batch, problem.q_tokens, problem.q_heads, 72);
  wide.fill(7);
  call.tensors.out = wide.output();
  call.tensors.lse = {};
  ASSERT_EQ(try_run(problem, call.tensors, method), ATTENTILE_SUCCESS);
  for (int64_t i = 0; i < wide.size; ++i) {
    ASSERT_EQ(wide.get(i), i % 72 < 64 ? call.out.get(i / 72 * 64 + i % 72) : 7) << i;
  }
}

TEST_P(Fp8Attention, PassesOnNanInLiveInput) {
  for (const Method& tried : {method, coarse_method()}) {
    for (const auto input : {&Call::q, &Call::k, &Call::v}) {
      Call call(problem);
      (call.*input).set(0, NAN);
      call.run_fp8(tried);
      EXPECT_TRUE(std::isnan(call.out.get(0)));
      EXPECT_EQ(std::isnan(call.lse.get(0)), input != &Call::v);
      EXPECT_FALSE(std::isnan(call.out.get(call.out.strides.batch)));
    }
  }
}

TEST_P(Fp8Attention, ReportsBadOffsets) {
  const std::vector<int32_t> keys{0, 100, 151};
  problem.optional_inputs = ATTENTILE_INPUT_CU_SEQLENS_K;
  Call call(problem);
  uint32_t flag = 0;
  call.tensors.cu_seqlens_k = keys.data();
  call.tensors.error_flag = &flag;
  const Bytes before = call.out.memory.contents();
  attentile_status status = try_run(problem, call.tensors, method);
  if (problem.backend == ATTENTILE_BACKEND_CPU) {
    EXPECT_EQ(call.out.memory.contents(), before);
  } else {
    EXPECT_EQ(status, ATTENTILE_SUCCESS);
    EXPECT_EQ(call.out.get(call.out.size - 1), 0);
    status = attentile_check_error_flag(flag);
  }
  EXPECT_TRUE(is_invalid(status, "cu_seqlens_k decreases, or leaves the range"));
}

TEST_P(Fp8Attention, TakesRandomMixesOfOptions) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    EXPECT_TRUE(random_fp8_attention_matches_reference(problem.backend, seed)) << "seed " << seed;
  }
}

}  // namespace
}  // namespace attentile::test
