// Each kind of bad input, and the message that it gets.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "support.h"

namespace attentile::test {
namespace {

template <class Field, class Value>
attentile_status plan_with(Field Problem::* field, Value value, Problem problem = small_problem()) {
  problem.*field = static_cast<Field>(value);
  return try_plan(problem);
}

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
  EXPECT_TRUE(is_invalid(plan_with(&Problem::head_dim, 257), "head_dim (of q and k) is 257"));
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
  EXPECT_TRUE(is_invalid(attentile_check_error_flag(1U << 31U), "0x80000000, which no run sets"));
}

}  // namespace
}  // namespace attentile::test
