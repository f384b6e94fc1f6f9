// The indexer and top-k, through the C API.
#include "attentile/indexer.hpp"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "targets.h"

namespace attentile::test {
namespace {

class Indexer : public Backend {};

INSTANTIATE_TEST_SUITE_P(, Indexer, testing::ValuesIn(built_targets()),
                         testing::PrintToStringParamName());

// Two tokens with two heads, over five keys. Only channel 0 is used: the heads are 1 and -1 there.
struct Call {
  static constexpr uint8_t kOne = 0x38;
  static constexpr uint8_t kMinusOne = 0xB8;

  explicit Call(attentile_backend backend) {
    problem.backend = backend;
    problem.tokens = problem.heads = 2;
    problem.k_tokens = 5;
    q[0][0] = q[2][0] = k[0][0] = k[2][0] = k[3][0] = kOne;
    q[1][0] = q[3][0] = k[1][0] = k[4][0] = kMinusOne;
    tensors.q = {q, contiguous_strides(2, 2, 128)};
    tensors.weights = {weights.data(), {0, 2, 0}};
    tensors.k = {k, {0, 128, 0}};
    tensors.k_scale = scales.data();
    tensors.starts = starts.data();
  }

  alignas(16) uint8_t q[4][128]{};
  alignas(16) uint8_t k[5][128]{};
  alignas(16) std::array<float, 5> scales{1, 2, 3, 4, 5};
  std::array<float, 4> weights{1, 10, -1, 0.5};
  std::array<int32_t, 2> starts{0, 2};
  attentile_indexer_problem problem = indexer_problem();
  attentile_indexer_tensors tensors = indexer_tensors();
};

template <class Action>
std::string refusal(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "none";
}

TEST_P(Indexer, WritesLogits) {
  Call call(GetParam().backend);
  std::vector<float> logits(10);
  call.tensors.out = {logits.data(), {0, 5, 0}};
  const IndexerPlan plan(call.problem);
  EXPECT_EQ(plan.workspace_bytes(), 0U);
  plan.run(call.tensors, nullptr, 0);
  EXPECT_EQ(logits, (std::vector<float>{1, 20, 3, 4, 50, -INFINITY, -INFINITY, -3, -4, 2.5}));
}

TEST_P(Indexer, SelectsThroughItsWorkspace) {
  Call call(GetParam().backend);
  call.problem.topk = call.problem.cpu_threads = 2;
  std::vector<int32_t> chosen(4);
  call.tensors.out = {chosen.data(), {0, 2, 0}};
  const IndexerPlan plan(call.problem);
  std::vector<std::byte> workspace(plan.workspace_bytes());
  plan.run(call.tensors, workspace.data(), workspace.size(), threaded_stream());
  EXPECT_EQ(chosen, (std::vector{1, 4, 0, 2}));
  EXPECT_NE(plan.describe().find("chunk_rows=2"), std::string::npos);
  EXPECT_TRUE(refusal([&] {
                plan.run(call.tensors, workspace.data(), workspace.size() - 1);
              }).starts_with("workspace is"));
}

TEST_P(Indexer, TopkReportsABadRange) {
  attentile_topk_problem problem = topk_problem();
  problem.backend = GetParam().backend;
  problem.tokens = problem.topk = 2;
  problem.k_tokens = 4;
  const std::array<float, 4> scores{7, NAN, 9, 7};
  const std::array ends{4, 5};
  std::vector<int32_t> chosen(4);
  uint32_t flag = 0;
  attentile_topk_tensors tensors = topk_tensors();
  tensors.scores.data = scores.data();
  tensors.ends = ends.data();
  tensors.out = {chosen.data(), {0, 2, 0}};
  tensors.error_flag = &flag;
  const std::string message = refusal([&] {
    TopkPlan(problem).run(tensors);
    EXPECT_EQ(flag, ATTENTILE_BAD_KEY_RANGE);
    check(attentile_check_error_flag(flag));
  });
  EXPECT_TRUE(message.ends_with("leaves the keys")) << message;
  EXPECT_EQ(chosen, (std::vector{0, 2, -1, -1}));
}

TEST(IndexerValidation, SaysWhatIsWrong) {
  const auto refusal_after = [](void (*change)(Call&)) {
    Call call(ATTENTILE_BACKEND_CPU);
    std::array<float, 10> logits{};
    call.tensors.out = {logits.data(), {0, 5, 0}};
    change(call);
    const std::string message =
        refusal([&] { IndexerPlan(call.problem).run(call.tensors, nullptr, 0); });
    return message.substr(0, message.find_first_of(" ,"));
  };
  EXPECT_EQ(refusal_after([](Call&) {}), "none");
  EXPECT_EQ(refusal_after([](Call& call) { call.problem.topk = 4097; }), "topk");
  EXPECT_EQ(refusal_after([](Call& call) { call.problem.batch = 2; }), "batch");
  EXPECT_EQ(refusal_after([](Call& call) { call.problem.slots = 1; }), "slots");
  EXPECT_EQ(refusal_after([](Call& call) { call.problem.page_size = -8; }), "page_size");
  EXPECT_EQ(refusal_after([](Call& call) { call.problem.struct_size = 8; }), "problem.struct_size");
  EXPECT_EQ(refusal_after([](Call& call) { call.tensors.k_scale = nullptr; }), "k_scale");
  EXPECT_EQ(refusal_after([](Call& call) { call.tensors.page_table.data = call.k; }), "page_table");
  EXPECT_EQ(refusal_after([](Call& call) { call.tensors.out.strides.token = 4; }), "out");
}

}  // namespace
}  // namespace attentile::test
