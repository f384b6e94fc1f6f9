// DeepSeek-V4's attention, through the C API.
#include "attentile/v4_attention.hpp"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>

#include "support.h"
#include "targets.h"

namespace attentile::test {
namespace {

constexpr attentile_dtype kBf16 = ATTENTILE_DTYPE_BF16;
constexpr int kHeads = 2;
constexpr int kWidth = 512;
constexpr int kTokens = 4;

// The fourth token of a sequence, whose zero queries weigh its entries and the sink alike. It sees
// tokens 2 and 3, and of the two compressed entries that it has completed, the second.
struct V4Call {
  explicit V4Call(attentile_backend backend) {
    q.fill(0);
    for (int64_t at = 0; at < kv.size; ++at) {
      const auto entry = static_cast<int>(at / kWidth);
      kv.set(at, static_cast<float>(1 << entry));
      compressed.set(at, static_cast<float>(16 << entry));
    }
    problem.backend = backend;
    problem.dtype = kBf16;
    problem.batch = problem.tokens = 1;
    problem.heads = kHeads;
    problem.kv = problem.compressed = {ATTENTILE_ENTRIES_BATCHED, 1, kTokens, 0};
    problem.window = problem.ratio = 2;
    problem.has_indices = 1;
    problem.topk = static_cast<int64_t>(indices.size());
    tensors.q = q.input();
    tensors.kv.cache = kv.input();
    tensors.compressed.cache = compressed.input();
    tensors.indices = {indices.data(), {}};
    tensors.sinks = sinks.data();
    tensors.out = out.output();
    tensors.lse = lse.output();
  }

  std::string refusal() const {
    try {
      const V4AttentionPlan plan(problem);
      Buffer workspace(plan.workspace_bytes());
      plan.run(tensors, workspace.data(), plan.workspace_bytes());
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  }

  attentile_v4_attention_problem problem = v4_attention_problem();
  attentile_v4_attention_tensors tensors = v4_attention_tensors();
  Tensor q{kBf16, 1, 1, kHeads, kWidth};
  Tensor kv{kBf16, 1, kTokens, 1, kWidth};
  Tensor compressed{kBf16, 1, kTokens, 1, kWidth};
  Tensor out{kBf16, 1, 1, kHeads, kWidth};
  Tensor lse{ATTENTILE_DTYPE_FP32, 1, 1, kHeads, 1};
  std::array<int32_t, 3> indices{2, -1, 1};
  std::array<float, kHeads> sinks{};
};

class V4Attention : public Backend {};

INSTANTIATE_TEST_SUITE_P(, V4Attention, testing::ValuesIn(built_targets()),
                         testing::PrintToStringParamName());

TEST_P(V4Attention, AveragesTheWindowAndTheSelectedEntries) {
  const V4Call call(GetParam().backend);
  ASSERT_EQ(call.refusal(), "");
  for (int64_t at = 0; at < call.out.size; ++at) ASSERT_EQ(call.out.get(at), (4 + 8 + 32) / 4);
  for (int head = 0; head < kHeads; ++head) EXPECT_NEAR(call.lse.get(head), std::log(4), 1e-6);
}

TEST_P(V4Attention, NamesWhatItRefuses) {
  const auto expect_refusal = [](const char* start, void (*spoil)(V4Call&)) {
    V4Call call(GetParam().backend);
    spoil(call);
    EXPECT_EQ(call.refusal().substr(0, std::strlen(start)), start);
  };
  expect_refusal("window is -1", [](V4Call& call) { call.problem.window = -1; });
  expect_refusal("reserved is 1", [](V4Call& call) { call.problem.reserved = 1; });
  expect_refusal("q is null", [](V4Call& call) { call.tensors.q = {}; });
  expect_refusal("indices is null", [](V4Call& call) { call.tensors.indices = {}; });
}

}  // namespace
}  // namespace attentile::test
