// Two-segment attention through the C API.
#include "attentile/two_segment.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>

#include "support.h"
#include "targets.h"

namespace attentile::test {
namespace {

constexpr int64_t kKeys = 5;
constexpr int64_t kChannels = 64;

// Zero queries weigh all keys alike. Key j's value is 2^j, and the key after the window is NaN.
struct TwoSegmentCall {
  explicit TwoSegmentCall(attentile_backend backend) {
    problem.backend = backend;
    problem.dtype = ATTENTILE_DTYPE_BF16;
    problem.batch = problem.heads = 1;
    problem.tokens = 2;
    problem.head_dim = kChannels;
    problem.keys = kKeys;
    problem.n_compressed = 1;
    problem.window_len = 3;
    problem.causal = 1;
    q.fill(0);
    k.fill(1);
    k.fill_token(0, kKeys - 1, NAN);
    for (int64_t at = 0; at < v.size; ++at) {
      v.set(at, at % kKeys == kKeys - 1 ? NAN : static_cast<float>(1 << at % kKeys));
    }
    tensors.q = q.input();
    tensors.k = k.input();
    tensors.v = {v.memory.data(), {.batch = 0, .token = 1, .head = kKeys}};
    tensors.out = out.output();
    tensors.lse = lse.output();
  }

  void run() const {
    const TwoSegmentAttentionPlan plan(problem);
    Buffer workspace(plan.workspace_bytes());
    plan.run(tensors, workspace.data(), plan.workspace_bytes(), threaded_stream());
    EXPECT_TRUE(workspace.guards_intact() && out.memory.guards_intact());
  }

  void expect_token(int64_t token, float value, float total) const {
    for (int64_t at = 0; at < kChannels; ++at) ASSERT_EQ(out.get(token * kChannels + at), value);
    EXPECT_NEAR(lse.get(token), std::log(total), 1e-6);
  }

  attentile_two_segment_attention_problem problem = two_segment_attention_problem();
  attentile_two_segment_attention_tensors tensors = two_segment_attention_tensors();
  Tensor q{ATTENTILE_DTYPE_BF16, 1, 2, 1, kChannels};
  Tensor k{ATTENTILE_DTYPE_BF16, 1, kKeys, 1, kChannels};
  Tensor v{ATTENTILE_DTYPE_BF16, 1, kChannels, 1, kKeys};
  Tensor out{ATTENTILE_DTYPE_BF16, 1, 2, 1, kChannels};
  Tensor lse{ATTENTILE_DTYPE_FP32, 1, 2, 1, 1};
};

class TwoSegment : public Backend {};

INSTANTIATE_TEST_SUITE_P(, TwoSegment, testing::ValuesIn(built_targets()),
                         testing::PrintToStringParamName());

TEST_P(TwoSegment, DefaultsToTheModelsSinkAndAlignment) {
  TwoSegmentCall call(GetParam().backend);
  const float sinks[] = {0, -INFINITY};
  call.tensors.sinks = {sinks, {0, 1, 0}};
  call.run();
  call.expect_token(0, (1 + 2 + 4) / 4.0F, 4);
  call.expect_token(1, (1 + 2 + 4 + 8) / 4.0F, 4);
}

TEST_P(TwoSegment, BiasesTheWindowAndAlignsAtItsStart) {
  TwoSegmentCall call(GetParam().backend);
  call.problem.align = ATTENTILE_ALIGN_TOP_LEFT;
  call.problem.sink_mode = ATTENTILE_SINK_WINDOW_BIAS;
  const float sinks[] = {0, -std::log(2.0F)};
  call.tensors.sinks = {sinks, {0, 1, 0}};
  call.run();
  call.expect_token(0, (1 + 2) / 2.0F, 2);
  call.expect_token(1, (1 + (2 + 4) / 2.0F) / 2, 2);
}

TEST_P(TwoSegment, NamesWhatItRefuses) {
  const auto expect_refusal = [](const char* start, void (*spoil)(TwoSegmentCall&)) {
    TwoSegmentCall call(GetParam().backend);
    spoil(call);
    std::string message;
    try {
      call.run();
    } catch (const Error& error) {
      message = error.what();
    }
    EXPECT_EQ(message.substr(0, std::strlen(start)), start);
  };
  using Call = TwoSegmentCall;
  expect_refusal("problem.struct_size", [](Call& call) { call.problem.struct_size = 8; });
  expect_refusal("tensors.struct_size", [](Call& call) { ++call.tensors.struct_size; });
  expect_refusal("n_compressed is 3", [](Call& call) { call.problem.n_compressed = 3; });
  expect_refusal("sink_mode is 2",
                 [](Call& call) { call.problem.sink_mode = attentile_sink_mode{2}; });
  expect_refusal("reserved is 1", [](Call& call) { call.problem.reserved = 1; });
  expect_refusal("batch is", [](Call& call) { call.problem.batch = 1 << 29; });
  expect_refusal("k is null", [](Call& call) { call.tensors.k = {}; });
  expect_refusal("v has a token stride of 2", [](Call& call) { call.tensors.v.strides.token = 2; });
  expect_refusal("out has strides", [](Call& call) { call.tensors.out.strides.token = 8; });
}

}  // namespace
}  // namespace attentile::test
