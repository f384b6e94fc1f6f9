// Each kind of bad input, and the message that it gets.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "support.h"

namespace attentile::test {
namespace {

TEST(BadProblem, Shapes) {
  EXPECT_TRUE(is_invalid(plan_with(&Problem::dtype, 0), "dtype is none; it must be bf16"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::dtype, 4), "dtype is bool"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::dtype, 7), "dtype is unknown"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::batch, -1), "batch is -1; it must be from 0 to"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::q_tokens, 1 << 30), "q_tokens is 1073741824"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::k_tokens, -2), "k_tokens is -2"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::q_heads, -1), "q_heads is -1"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::k_heads, 0), "k_heads is 0"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::k_heads, 3), "must be a multiple of k's 3"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::head_dim, 577), "head_dim (of q and k) is 577"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::head_dim, 0), "head_dim (of q and k) is 0"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::value_dim, 513), "value_dim (of v) is 513"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::dtype, 6),
                         "dtype is int8; it must be bf16, fp16, fp32 or fp8_e4m3"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::value_dim, 0), "value_dim (of v) is 0"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::max_seqlen_q, 36), "max_seqlen_q is 36"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::max_seqlen_k, 0), "max_seqlen_k is 0"));
}

TEST(BadProblem, Options) {
  EXPECT_TRUE(is_invalid(plan_with(&Problem::cpu_threads, 0), "cpu_threads is 0"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::sm_margin, -1), "sm_margin is -1"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::optional_inputs, 1 << 30), "optional_inputs is"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::chunk, -1), "chunk is -1"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::q_offset, INT64_MAX), "q_offset is 92233"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::k_offset, INT64_MIN), "k_offset is -92233"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::softcap, -1), "softcap is -1; it must be finite"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::softcap, INFINITY), "softcap is inf"));
  Problem scaled = small_problem();
  scaled.has_scale = 1;
  EXPECT_TRUE(is_invalid(plan_with(&Problem::scale, NAN, scaled), "scale is nan"));
}

TEST(BadProblem, Training) {
  EXPECT_TRUE(is_invalid(plan_with(&Problem::dropout, 1), "dropout is 1; it must be at least 0"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::dropout, -0.5), "dropout is -0.5"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::dropout, NAN), "dropout is nan"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::reserved, 1), "reserved is 1"));
  Problem masked = small_problem();
  masked.mask_dtype = ATTENTILE_DTYPE_BOOL;
  for (const int gradient : {1, 2, 4, 8}) {
    EXPECT_TRUE(is_invalid(plan_with(&Problem::optional_gradients, gradient, masked),
                           "optional_gradients is 0x" + std::to_string(gradient) +
                               "; the problem's inputs allow only 0x0"));
  }
}

// A valid problem that declares these inputs.
Problem declaring(uint32_t inputs) {
  Problem problem = small_problem();
  problem.optional_inputs = inputs;
  if (has_input(problem, ATTENTILE_INPUT_K_SCALE | ATTENTILE_INPUT_V_SCALE)) {
    problem.kv_dtype = ATTENTILE_DTYPE_FP8_E4M3;
  }
  if (has_input(problem, ATTENTILE_INPUT_Q_SCALE)) problem.dtype = ATTENTILE_DTYPE_FP8_E4M3;
  if (has_input(problem, ATTENTILE_INPUT_OUT_SCALE)) problem.out_dtype = ATTENTILE_DTYPE_FP8_E4M3;
  problem.pages = 4;
  problem.page_size = 16;
  problem.tree_tokens = narrow(problem.q_tokens);
  return problem;
}

TEST(BadProblem, Cache) {
  EXPECT_TRUE(is_invalid(plan_with(&Problem::kv_dtype, ATTENTILE_DTYPE_FP16),
                         "k and v are fp16; they must be fp8_e4m3 or q's type, bf16"));
  EXPECT_EQ(plan_with(&Problem::kv_dtype, ATTENTILE_DTYPE_BF16), ATTENTILE_SUCCESS);
  for (const uint32_t scale : {ATTENTILE_INPUT_K_SCALE, ATTENTILE_INPUT_V_SCALE}) {
    EXPECT_TRUE(is_invalid(plan_with(&Problem::optional_inputs, scale),
                           "k_scale or v_scale was given, but k and v are bf16"));
  }
  EXPECT_TRUE(is_invalid(try_plan(declaring(ATTENTILE_INPUT_Q_LATENT | ATTENTILE_INPUT_K_SCALE)),
                         "k_scale was given with q_latent"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::head_dim, -1, declaring(ATTENTILE_INPUT_Q_LATENT)),
                         "is -1; it must be from 0 to 576"));
}

TEST(BadProblem, Pages) {
  const Problem paged = declaring(ATTENTILE_INPUT_PAGE_TABLE);
  EXPECT_TRUE(is_invalid(plan_with(&Problem::pages, -1, paged), "pages is -1"));
  EXPECT_TRUE(
      is_invalid(plan_with(&Problem::pages, int64_t{1} << 31, paged), "pages is 2147483648"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::page_size, 0, paged), "page_size is 0"));
  EXPECT_TRUE(
      is_invalid(plan_with(&Problem::page_size, 1 << 30, paged), "page_size is 1073741824"));
  EXPECT_TRUE(
      is_invalid(try_plan(declaring(ATTENTILE_INPUT_PAGE_TABLE | ATTENTILE_INPUT_CU_SEQLENS_K)),
                 "page_table was given with cu_seqlens_k"));
}

TEST(BadProblem, SplitsAndTrees) {
  EXPECT_TRUE(is_invalid(plan_with(&Problem::num_splits, -1), "num_splits is -1"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::num_splits, 257), "is 257; it must be from 0 to 256"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::tree_tokens, -1), "tree_tokens is -1"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::tree_tokens, 36, declaring(ATTENTILE_INPUT_TREE_MASK)),
                         "tree_tokens is 36; it must be at least the sequences' 37 tokens"));
}

TEST(BadProblem, TrainingWithOptionsOfInference) {
  Problem fp8 = small_problem();
  fp8.kv_dtype = ATTENTILE_DTYPE_FP8_E4M3;
  Problem fp8_queries = small_problem();
  fp8_queries.dtype = ATTENTILE_DTYPE_FP8_E4M3;
  Problem fp8_output = small_problem();
  fp8_output.out_dtype = ATTENTILE_DTYPE_FP8_E4M3;
  for (const auto& [problem, name] :
       {std::pair<Problem, std::string>{declaring(ATTENTILE_INPUT_PAGE_TABLE), "page_table"},
        {declaring(ATTENTILE_INPUT_TREE_MASK), "tree_mask"},
        {declaring(ATTENTILE_INPUT_Q_LATENT), "q_latent"},
        {fp8, "an fp8 cache"},
        {fp8_queries, "fp8 queries"},
        {fp8_output, "an fp8 output"}}) {
    EXPECT_EQ(try_plan(problem), ATTENTILE_SUCCESS) << name;
    EXPECT_TRUE(
        is_invalid(plan_with(&Problem::dropout, 0.5, problem), "dropout was given with " + name));
    attentile_plan* plan = nullptr;
    EXPECT_TRUE(failed_with(attentile_attention_backward_plan(&problem, &plan),
                            ATTENTILE_UNSUPPORTED, name + " is forward only"));
  }
  for (const auto size : {&Problem::head_dim, &Problem::value_dim}) {
    Problem wide = small_problem();
    wide.*size = 257;
    EXPECT_TRUE(is_invalid(plan_with(&Problem::dropout, 0.5, wide),
                           "dropout was given with a head size over 256"));
  }
  Problem invariant = small_problem();
  invariant.batch_invariant = 1;
  EXPECT_TRUE(is_invalid(plan_with(&Problem::dropout, 0.5, invariant),
                         "dropout was given with batch_invariant"));
}

// C lets an enum hold any int.
TEST(BadProblem, Alignment) {
  Problem problem = small_problem();
  const int unknown = 2;
  std::memcpy(&problem.align, &unknown, sizeof(unknown));
  EXPECT_TRUE(is_invalid(try_plan(problem), "align is 2"));
}

TEST(BadProblem, Mask) {
  Problem masked = small_problem();
  masked.mask_dtype = ATTENTILE_DTYPE_BOOL;
  EXPECT_TRUE(is_invalid(plan_with(&Problem::mask_dtype, ATTENTILE_DTYPE_FP16), "mask is fp16"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::mask_batch, 3, masked), "is 3; it must be 1 or 2"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::mask_heads, 3, masked), "mask_heads is 3"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::mask_tokens, 0, masked), "mask_tokens is 0"));
  EXPECT_TRUE(is_invalid(plan_with(&Problem::optional_inputs, ATTENTILE_INPUT_CU_SEQLENS_K, masked),
                         "mask was given with cu_seqlens"));
}

TEST(BadProblem, GpuWithoutADriver) {
  if (!is_built("portable") || std::filesystem::exists("/dev/nvidiactl")) {
    GTEST_SKIP() << "needs a build for GPUs, on a machine without one";
  }
  Problem problem = small_problem(ATTENTILE_BACKEND_PORTABLE);
  problem.device = 0;
  problem.dtype = ATTENTILE_DTYPE_BF16;
  EXPECT_TRUE(
      failed_with(try_plan(problem), ATTENTILE_UNSUPPORTED, "driver of release 580 or later"));
}

TEST(BadProblem, Backend) {
  EXPECT_TRUE(is_invalid(plan_with(&Problem::device, -2), "device is -2"));
  EXPECT_TRUE(failed_with(plan_with(&Problem::device, 0), ATTENTILE_UNSUPPORTED,
                          "the cpu back end takes tensors on the CPU"));
  EXPECT_TRUE(failed_with(plan_with(&Problem::backend, ATTENTILE_BACKEND_HOPPER),
                          ATTENTILE_UNSUPPORTED,
                          is_built("hopper") ? "takes tensors on a CUDA" : "is not in this build"));
  Problem problem = small_problem();
  const int unknown = 99;
  std::memcpy(&problem.backend, &unknown, sizeof(unknown));
  EXPECT_TRUE(is_invalid(try_plan(problem), "backend is 99"));
}

class BadTensors : public testing::Test {
 protected:
  template <class Change>
  attentile_status run_with(const Change& change) {
    Tensors tensors = call.tensors;
    change(tensors);
    return try_run(call.problem, tensors);
  }

  Call call{small_problem()};
};

TEST_F(BadTensors, Null) {
  EXPECT_TRUE(is_invalid(run_with([](Tensors& t) { t.q.data = nullptr; }), "q is null"));
  EXPECT_TRUE(is_invalid(run_with([](Tensors& t) { t.k.data = nullptr; }), "k is null"));
  EXPECT_TRUE(is_invalid(run_with([](Tensors& t) { t.v.data = nullptr; }), "v is null"));
  EXPECT_TRUE(is_invalid(run_with([](Tensors& t) { t.out.data = nullptr; }), "out is null"));
}

TEST_F(BadTensors, DeclaredButMissing) {
  for (uint32_t input = 1;
       const std::string name : {"cu_seqlens_q", "cu_seqlens_k", "seqlens_q", "seqlens_k", "sinks",
                                 "alibi_slopes", "key_mask", "key_bias"}) {
    call.problem.optional_inputs = input;
    EXPECT_TRUE(is_invalid(try_run(call.problem, call.tensors), name + " is null"));
    input <<= 1U;
  }
  call.problem.optional_inputs = 0;
  call.problem.mask_dtype = ATTENTILE_DTYPE_BOOL;
  EXPECT_TRUE(is_invalid(try_run(call.problem, call.tensors), "mask is null"));
}

TEST_F(BadTensors, PassedButUndeclared) {
  const float data[2] = {};
  EXPECT_TRUE(is_invalid(run_with([&](Tensors& t) { t.sinks = data; }), "sinks was passed, but"));
  EXPECT_TRUE(is_invalid(run_with([&](Tensors& t) { t.mask.data = data; }), "mask was passed"));
}

TEST_F(BadTensors, Misaligned) {
  uint8_t* aligned = call.out.memory.data();
  EXPECT_TRUE(is_invalid(run_with([&](Tensors& t) { t.q.data = aligned + 1; }), "aligned to 2"));
  EXPECT_TRUE(is_invalid(run_with([&](Tensors& t) { t.lse.data = aligned + 2; }), "lse is at 0x"));
}

TEST_F(BadTensors, Strides) {
  EXPECT_TRUE(is_invalid(run_with([](Tensors& t) { t.k.strides.token = -64; }),
                         "k has a stride of -64; none may be negative"));
  EXPECT_TRUE(is_invalid(run_with([](Tensors& t) { t.out.strides.head = 63; }),
                         "out has strides (4736, 128, 63), so its rows overlap"));
  EXPECT_TRUE(is_invalid(run_with([](Tensors& t) { t.lse.strides.batch = 0; }), "lse has strides"));
}

TEST_F(BadTensors, InputsOfInference) {
  using Input = attentile_input Tensors::*;
  const uint8_t* aligned = call.q.memory.data();
  uint32_t input = ATTENTILE_INPUT_PAGE_TABLE;
  for (const auto& [field, name] :
       {std::pair<Input, std::string>{&Tensors::page_table, "page_table"},
        {&Tensors::tree_mask, "tree_mask"},
        {&Tensors::k_scale, "k_scale"},
        {&Tensors::v_scale, "v_scale"},
        {&Tensors::q_latent, "q_latent"},
        {&Tensors::q_scale, "q_scale"},
        {&Tensors::out_scale, "out_scale"}}) {
    if (input == ATTENTILE_INPUT_CU_SEQLENS) input = ATTENTILE_INPUT_Q_SCALE;  // past append_kv's
    const Problem problem = declaring(input);
    Tensors tensors = call.tensors;
    EXPECT_TRUE(is_invalid(try_run(problem, tensors), name + " is null"));
    tensors.*field = {aligned, {-1, 0, 0}};
    EXPECT_TRUE(is_invalid(try_run(call.problem, tensors), name + " was passed, but"));
    EXPECT_TRUE(is_invalid(try_run(problem, tensors), name + " has a stride of -1"));
    tensors.*field = {aligned + 1, {}};
    if (input != ATTENTILE_INPUT_TREE_MASK) {
      EXPECT_TRUE(is_invalid(try_run(problem, tensors), name + " is at 0x"));
    }
    input <<= 1U;
  }
}

TEST_F(BadTensors, MoreQueriesThanTheTreeHas) {
  const std::vector<int32_t> queries{2, 3};
  const Bytes tree(4, 1);
  call.problem.optional_inputs = ATTENTILE_INPUT_TREE_MASK | ATTENTILE_INPUT_SEQLENS_Q;
  call.problem.tree_tokens = 2;
  call.tensors.tree_mask = {tree.data(), {0, 2, 0}};
  call.tensors.seqlens_q = queries.data();
  EXPECT_TRUE(is_invalid(try_run(call.problem, call.tensors), "max_seqlen_q is less than"));
}

TEST_F(BadTensors, Schedule) {
  Buffer memory(12);
  auto* aligned = reinterpret_cast<int32_t*>(memory.data());
  auto* odd = reinterpret_cast<int32_t*>(memory.data() + 2);
  const auto make = [&](const attentile_plan* plan, int32_t* schedule, size_t bytes) {
    return attentile_attention_schedule_run(plan, &call.tensors, schedule, bytes, nullptr);
  };
  const Plan plan(call.problem);
  EXPECT_TRUE(is_invalid(make(plan.get(), aligned, 7), "schedule is 7 bytes"));
  EXPECT_TRUE(is_invalid(make(plan.get(), odd, 8), "the plan needs 8 bytes, aligned to 4"));
  EXPECT_TRUE(is_invalid(make(plan.get(), nullptr, 8), "the plan needs 8 bytes"));
  EXPECT_TRUE(is_invalid(make(nullptr, aligned, 8), "plan is null"));
  EXPECT_TRUE(is_invalid(make(GradientPlan(call.problem).get(), aligned, 8), "another kind"));
  EXPECT_TRUE(is_invalid(make(Plan(declaring(ATTENTILE_INPUT_SEQLENS_K)).get(), aligned, 8),
                         "seqlens_k is null"));
  EXPECT_TRUE(is_invalid(run_with([&](Tensors& t) { t.schedule = odd; }), "schedule is at 0x"));
  call.problem.batch = 0;
  EXPECT_EQ(make(Plan(call.problem).get(), nullptr, 0), ATTENTILE_SUCCESS);
}

TEST_F(BadTensors, DropoutSeed) {
  const auto with_seed = [&](const void* seed) {
    return run_with([&](Tensors& t) { t.dropout_seed = static_cast<const uint64_t*>(seed); });
  };
  EXPECT_TRUE(is_invalid(with_seed(&call.dropout_seed), "dropout_seed was passed, but"));
  call.problem.dropout = 0.5F;
  EXPECT_TRUE(is_invalid(with_seed(nullptr), "dropout_seed is null"));
  EXPECT_TRUE(is_invalid(with_seed(call.q.memory.data() + 4), "must be aligned to 8 bytes"));
}

TEST_F(BadTensors, Workspace) {
  const Plan plan(call.problem);
  Buffer workspace(plan.workspace_bytes() + 8);
  for (void* bad : std::initializer_list<void*>{nullptr, workspace.data() + 8}) {
    EXPECT_TRUE(is_invalid(
        attentile_attention_run(plan.get(), &call.tensors, bad, plan.workspace_bytes(), nullptr),
        std::to_string(plan.workspace_bytes()) + " bytes, aligned to 16"));
  }
  EXPECT_TRUE(
      is_invalid(attentile_attention_run(plan.get(), &call.tensors, workspace.data(), 3, nullptr),
                 "workspace is 3 bytes"));
}

TEST_F(BadTensors, LengthsStopTheCpuBeforeItWrites) {
  using Vector = const int32_t* Tensors::*;
  const auto run = [&](uint32_t input, Vector field, const std::vector<int32_t>& lengths) {
    call.problem.optional_inputs = input;
    return run_with([&](Tensors& t) { t.*field = lengths.data(); });
  };
  const Bytes before = call.out.memory.contents();
  EXPECT_TRUE(is_invalid(run(ATTENTILE_INPUT_CU_SEQLENS_Q, &Tensors::cu_seqlens_q, {0, 9, 8}),
                         "cu_seqlens_q decreases"));
  EXPECT_TRUE(is_invalid(run(ATTENTILE_INPUT_CU_SEQLENS_K, &Tensors::cu_seqlens_k, {0, 9, 151}),
                         "cu_seqlens_k decreases, or leaves the range"));
  EXPECT_TRUE(is_invalid(run(ATTENTILE_INPUT_SEQLENS_Q, &Tensors::seqlens_q, {5, -1}),
                         "seqlens_q is negative"));
  EXPECT_TRUE(is_invalid(run(ATTENTILE_INPUT_SEQLENS_K, &Tensors::seqlens_k, {5, INT32_MAX}),
                         "seqlens_k is negative, or exceeds"));
  call.problem.max_seqlen_q = 4;
  EXPECT_TRUE(is_invalid(run(ATTENTILE_INPUT_SEQLENS_Q, &Tensors::seqlens_q, {4, 5}),
                         "max_seqlen_q is less than"));
  call.problem.max_seqlen_q = -1;
  call.problem.max_seqlen_k = 4;
  EXPECT_TRUE(is_invalid(run(ATTENTILE_INPUT_SEQLENS_K, &Tensors::seqlens_k, {4, 5}),
                         "max_seqlen_k is less than"));
  EXPECT_EQ(call.out.memory.contents(), before);
}

class BadGradients : public testing::Test {
 protected:
  template <class Change>
  attentile_status run_with(const Change& change) {
    Gradients gradients = backward.gradients;
    change(gradients);
    return try_run(call.problem, call.tensors, gradients);
  }

  attentile_status run() { return try_run(call.problem, call.tensors, backward.gradients); }

  Call call{small_problem()};
  Backward backward{call};
  std::vector<float> floats = std::vector<float>(call.problem.k_tokens);
};

TEST_F(BadGradients, Null) {
  EXPECT_TRUE(is_invalid(run_with([](Gradients& g) { g.d_out = {}; }), "d_out is null"));
  EXPECT_TRUE(is_invalid(run_with([](Gradients& g) { g.d_q = {}; }), "d_q is null"));
  EXPECT_TRUE(is_invalid(run_with([](Gradients& g) { g.d_k = {}; }), "d_k is null"));
  EXPECT_TRUE(is_invalid(run_with([](Gradients& g) { g.d_v = {}; }), "d_v is null"));
  call.tensors.lse = {};
  EXPECT_TRUE(is_invalid(run(), "lse is null"));
}

TEST_F(BadGradients, Struct) {
  const GradientPlan plan(call.problem);
  EXPECT_TRUE(is_invalid(
      attentile_attention_backward_run(plan.get(), &call.tensors, nullptr, nullptr, 0, nullptr),
      "gradients is null"));
  EXPECT_TRUE(
      is_invalid(run_with([](Gradients& g) { g.struct_size = 8; }), "gradients.struct_size is 8"));
  EXPECT_TRUE(
      is_invalid(run_with([](Gradients& g) { g.struct_size += 8; }), "gradients.struct_size"));
}

TEST_F(BadGradients, DeclaredButMissing) {
  call.problem.optional_inputs = ATTENTILE_INPUT_SINKS | ATTENTILE_INPUT_KEY_BIAS;
  call.problem.mask_dtype = ATTENTILE_DTYPE_FP32;
  call.tensors.mask.data = call.tensors.key_bias.data = call.tensors.sinks = floats.data();
  call.problem.optional_gradients = 1;
  for (const std::string name : {"d_sinks", "d_key_bias", "d_mask"}) {
    EXPECT_TRUE(is_invalid(run(), name + " is null"));
    call.problem.optional_gradients <<= 1U;
  }
}

TEST_F(BadGradients, PassedButUndeclared) {
  float* data = floats.data();
  EXPECT_TRUE(is_invalid(run_with([&](Gradients& g) { g.d_sinks = data; }), "d_sinks was passed"));
  EXPECT_TRUE(is_invalid(run_with([&](Gradients& g) { g.d_key_bias.data = data; }),
                         "d_key_bias was passed"));
  EXPECT_TRUE(
      is_invalid(run_with([&](Gradients& g) { g.d_mask.data = data; }), "d_mask was passed"));
}

TEST_F(BadGradients, Layouts) {
  const uint8_t* odd = backward.d_lse.memory.data() + 2;
  EXPECT_TRUE(is_invalid(run_with([&](Gradients& g) { g.d_lse.data = odd; }), "d_lse is at 0x"));
  EXPECT_TRUE(is_invalid(run_with([](Gradients& g) { g.d_out.strides.head = -1; }),
                         "d_out has a stride of -1"));
  EXPECT_TRUE(
      is_invalid(run_with([](Gradients& g) { g.d_q.strides.head = 0; }), "d_q has strides"));
  EXPECT_TRUE(
      is_invalid(run_with([](Gradients& g) { g.d_k.strides.token = 8; }), "d_k has strides"));
  EXPECT_TRUE(
      is_invalid(run_with([](Gradients& g) { g.d_v.strides.batch = 0; }), "d_v has strides"));
}

TEST_F(BadGradients, OverlappingRowsOfBiases) {
  call.problem.optional_inputs = ATTENTILE_INPUT_KEY_BIAS;
  call.problem.mask_dtype = ATTENTILE_DTYPE_FP32;
  call.problem.mask_heads = call.problem.q_heads;
  call.tensors.mask.data = call.tensors.key_bias.data = floats.data();
  const attentile_output crowded{floats.data(), {149, 0, 149}};
  call.problem.optional_gradients = ATTENTILE_GRADIENT_KEY_BIAS;
  EXPECT_TRUE(is_invalid(run_with([&](Gradients& g) { g.d_key_bias = crowded; }),
                         "d_key_bias has strides"));
  call.problem.optional_gradients = ATTENTILE_GRADIENT_MASK;
  EXPECT_TRUE(
      is_invalid(run_with([&](Gradients& g) { g.d_mask = crowded; }), "d_mask has strides"));
}

TEST_F(BadGradients, Workspace) {
  const GradientPlan plan(call.problem);
  Buffer workspace(plan.workspace_bytes());
  EXPECT_TRUE(is_invalid(
      attentile_attention_backward_run(plan.get(), &call.tensors, &backward.gradients,
                                       workspace.data(), plan.workspace_bytes() - 1, nullptr),
      "the plan needs " + std::to_string(plan.workspace_bytes()) + " bytes"));
}

TEST_F(BadGradients, WrongKindOfPlan) {
  const auto run_backward = [&](const attentile_plan* plan) {
    return attentile_attention_backward_run(plan, &call.tensors, &backward.gradients, nullptr, 0,
                                            nullptr);
  };
  EXPECT_TRUE(is_invalid(run_backward(nullptr), "plan is null"));
  EXPECT_TRUE(
      is_invalid(run_backward(Plan(call.problem).get()),
                 "another kind; this run takes one from attentile_attention_backward_plan"));
  EXPECT_TRUE(is_invalid(
      attentile_attention_run(GradientPlan(call.problem).get(), &call.tensors, nullptr, 0, nullptr),
      "another kind; this run takes one from attentile_attention_plan"));
}

TEST(Hopper, RefusesGradientsThatItCannotAddress) {
  if (!is_built("emulated-hopper")) GTEST_SKIP() << "this build lacks the emulator";
  Call call(small_problem(ATTENTILE_BACKEND_EMULATED_HOPPER));
  Backward backward(call);
  const auto refuses = [&](auto field, const std::string& name) {
    Gradients shifted = backward.gradients;
    (shifted.*field).data = backward.d_k.memory.data() + 2;
    return failed_with(try_run(call.problem, call.tensors, shifted), ATTENTILE_UNSUPPORTED, name);
  };
  EXPECT_TRUE(refuses(&Gradients::d_out, "d_out"));
  EXPECT_TRUE(refuses(&Gradients::d_q, "d_q"));
  EXPECT_TRUE(refuses(&Gradients::d_k, "d_k"));
  EXPECT_TRUE(refuses(&Gradients::d_v, "d_v"));
}

TEST(Hopper, RefusesWhatItCannotServe) {
  if (!is_built("emulated-hopper")) GTEST_SKIP() << "this build lacks the emulator";
  const auto is_unsupported = [](attentile_status status, const std::string& part) {
    return failed_with(status, ATTENTILE_UNSUPPORTED, part);
  };
  const Problem problem = small_problem(ATTENTILE_BACKEND_EMULATED_HOPPER);
  EXPECT_TRUE(is_unsupported(plan_with(&Problem::dtype, ATTENTILE_DTYPE_FP32, problem), "fp32"));
  EXPECT_TRUE(is_unsupported(plan_with(&Problem::head_dim, 60, problem), "60"));
  EXPECT_TRUE(is_unsupported(plan_with(&Problem::value_dim, 60, problem), "60"));
  Call call(problem);
  Tensors shifted = call.tensors;
  shifted.k.data = call.k.memory.data() + 2;
  EXPECT_TRUE(is_unsupported(try_run(problem, shifted), "16 bytes"));
  Tensors strided = call.tensors;
  strided.v.strides.token = 60;
  EXPECT_TRUE(is_unsupported(try_run(problem, strided), "16 bytes"));
}

TEST(ErrorFlag, NamesEveryFault) {
  EXPECT_EQ(attentile_check_error_flag(0), ATTENTILE_SUCCESS);
  const attentile_status all = attentile_check_error_flag(2 * ATTENTILE_BAD_MAX_SEQLEN_K - 1);
  EXPECT_TRUE(is_invalid(all, "cu_seqlens_q decreases"));
  EXPECT_TRUE(is_invalid(all, "; max_seqlen_k is less than a sequence's length"));
  EXPECT_TRUE(is_invalid(attentile_check_error_flag(ATTENTILE_BAD_PAGE_TABLE),
                         "page_table names a page outside the cache"));
  EXPECT_TRUE(is_invalid(attentile_check_error_flag(ATTENTILE_BAD_SCHEDULE),
                         "schedule was not made for this batch"));
  EXPECT_TRUE(is_invalid(attentile_check_error_flag(1U << 31U), "0x80000000, which no run sets"));
}

TEST(ErrorFlag, CountsTheFaultsThatItHasNoRoomToName) {
  EXPECT_TRUE(is_invalid(attentile_check_error_flag(2 * ATTENTILE_BAD_ROTARY_POSITION - 1),
                         "; max_seqlen_k is less than a sequence's length; and 5 more"));
}

}  // namespace
}  // namespace attentile::test
