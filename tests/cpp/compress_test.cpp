// V4's compressor through the C API.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>

#include "attentile/v4_compress.hpp"
#include "support.h"
#include "targets.h"

namespace attentile::test {
namespace {

constexpr attentile_dtype kFp32 = ATTENTILE_DTYPE_FP32;
constexpr int64_t kChannels = 512;

// Two groups and a token. Token t holds t, all gates are equal, and RoPE turns nothing.
struct CompressCall {
  CompressCall(attentile_backend backend, int64_t ratio)
      : width(ratio == 4 ? 2 * kChannels : kChannels),
        content(kFp32, 1, 2 * ratio + 1, 1, width),
        gate(content),
        bias(kFp32, 1, ratio, 1, width),
        table(kFp32, 1, ratio + 1, 1, 64) {
    problem.backend = backend;
    problem.dtype = kFp32;
    problem.batch = problem.pages = 1;
    problem.tokens = 2 * ratio + 1;
    problem.ratio = ratio;
    problem.head_dim = kChannels;
    problem.rotary_tokens = ratio + 1;
    problem.page_size = 2;
    for (int64_t token = 0; token < problem.tokens; ++token) {
      content.fill_token(0, token, static_cast<float>(token));
    }
    gate.fill(0);
    bias.fill(0);
    for (int64_t at = 0; at < table.size; ++at) table.set(at, at % 64 < 32 ? 1 : 0);
    tensors.content = content.input();
    tensors.gate = gate.input();
    tensors.position_bias = reinterpret_cast<const float*>(bias.memory.data());
    tensors.rotary_table = table.input();
    tensors.cache = entries.output();
  }

  int64_t width;
  Tensor content, gate, bias, table;
  Tensor entries{kFp32, 1, 2, 1, kChannels};
  attentile_v4_compress_problem problem = v4_compress_problem();
  attentile_v4_compress_tensors tensors = v4_compress_tensors();
};

// Counts through the tensor in runs of kChannels.
void expect_run(const Tensor& tensor, int64_t run, float value) {
  for (int64_t at = 0; at < kChannels; ++at) ASSERT_EQ(tensor.get(run * kChannels + at), value);
  EXPECT_TRUE(tensor.memory.guards_intact());
}

class Compress : public Backend {};

INSTANTIATE_TEST_SUITE_P(, Compress, testing::ValuesIn(built_targets()),
                         testing::PrintToStringParamName());

TEST_P(Compress, CarriesAnUnfinishedGroupInItsState) {
  for (const int32_t ratio : {4, 128}) {
    CompressCall call(GetParam().backend, ratio);
    const int64_t tokens = call.problem.tokens;
    call.problem.state_row_count = 1;
    call.problem.state_tokens = ratio == 4 ? 8 : 128;
    Tensor state(kFp32, 1, call.problem.state_tokens, 2, call.width);
    call.tensors.state = state.output();
    const int32_t past = ratio + 1;
    call.problem.tokens = past;
    V4CompressPlan(call.problem).run(call.tensors, threaded_stream());
    expect_run(call.entries, 0, ratio == 4 ? 1.5F : 63.5F);
    EXPECT_TRUE(std::isnan(call.entries.get(kChannels)));

    call.problem.tokens = tokens - past;
    call.tensors.past_seqlens = &past;
    call.tensors.content.data = call.content.memory.data() + sizeof(float) * past * call.width;
    V4CompressPlan(call.problem).run(call.tensors, threaded_stream());
    expect_run(call.entries, 1, ratio == 4 ? 3.5F : 191.5F);
    EXPECT_TRUE(state.memory.guards_intact());
  }
}

TEST_P(Compress, WritesEveryGradientFromADirtyWorkspace) {
  CompressCall call(GetParam().backend, 4);
  call.entries.fill(8);
  Tensor d_content = call.content;
  Tensor d_gate = call.content;
  Tensor d_bias = call.bias;
  attentile_v4_compress_gradients gradients = v4_compress_gradients();
  gradients.d_entries = call.entries.input();
  gradients.d_content = d_content.output();
  gradients.d_gate = d_gate.output();
  gradients.d_position_bias = reinterpret_cast<float*>(d_bias.memory.data());
  const V4CompressBackwardPlan plan(call.problem);
  Buffer workspace(plan.workspace_bytes());
  EXPECT_TRUE(is_invalid(
      attentile_v4_compress_backward_run(plan.get(), &call.tensors, &gradients, workspace.data(),
                                         plan.workspace_bytes() - 1, nullptr),
      "workspace is"));
  plan.run(call.tensors, gradients, workspace.data(), plan.workspace_bytes(), threaded_stream());
  EXPECT_TRUE(workspace.guards_intact());

  // Entry 0 is the mean 1.5 of four members, and entry 1 the mean 3.5 of eight.
  for (int64_t token = 0; token < 4; ++token) {
    const auto value = static_cast<float>(token);
    expect_run(d_content, 2 * token, 1);
    expect_run(d_content, 2 * token + 1, 2);
    expect_run(d_content, 2 * token + 8, 0);
    expect_run(d_content, 2 * token + 9, 1);
    expect_run(d_gate, 2 * token + 1, 2 * (value - 1.5F));
    expect_run(d_bias, 2 * token, value - 3.5F);
    expect_run(d_bias, 2 * token + 1, 2 * (value - 1.5F) + (value + 4 - 3.5F));
  }
  expect_run(d_content, 16, 0);
  expect_run(d_gate, 17, 0);
}

TEST(CompressProblem, NamesWhatItRefuses) {
  using Problem = attentile_v4_compress_problem;
  const Problem sound = CompressCall(ATTENTILE_BACKEND_CPU, 4).problem;
  const auto expect_refusal = [&](const char* part, void (*spoil)(Problem&),
                                  decltype(&attentile_v4_compress_plan) planner =
                                      attentile_v4_compress_plan) {
    Problem problem = sound;
    spoil(problem);
    attentile_plan* plan = nullptr;
    EXPECT_TRUE(is_invalid(planner(&problem, &plan), part));
  };
  expect_refusal("struct_size", [](Problem& problem) { problem.struct_size = 8; });
  expect_refusal("ratio is 0", [](Problem& problem) { problem.ratio = 0; });
  expect_refusal("head_dim is 256", [](Problem& problem) { problem.head_dim = 256; });
  expect_refusal("state_tokens is 7", [](Problem& problem) { problem.state_tokens = 7; });
  expect_refusal("format is", [](Problem& problem) { problem.format = ATTENTILE_WRITE_INDEXER; });
  expect_refusal("packed_entries needs", [](Problem& problem) { problem.packed_entries = 1; });
  expect_refusal(
      "the backward pass takes", [](Problem& problem) { problem.state_tokens = 8; },
      attentile_v4_compress_backward_plan);
}

}  // namespace
}  // namespace attentile::test
