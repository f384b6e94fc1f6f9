// The indexer's loss through the C API.
#include "attentile/indexer_loss.hpp"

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
constexpr int kEntries = 70;
constexpr int kKeys = 4;

// Token 0 has keys 1 and 2, with equal targets and logits of 1 and 2. Token 1 has none. All that
// takes no part is NaN, as are the outputs and workspaces at first.
struct LossCall {
  LossCall(attentile_backend backend, bool lists, bool deterministic) {
    problem.backend = backend;
    problem.cpu_threads = 2;
    problem.dtype = kBf16;
    problem.tokens = 2;
    problem.k_tokens = kKeys;
    problem.index_heads = 1;
    problem.heads = 3;
    problem.deterministic = static_cast<int32_t>(deterministic);
    index_q.fill_token(0, 0, 1);
    q.fill_token(0, 0, 0);
    for (const int key : {1, 2}) {
      index_k.fill_token(0, key, static_cast<float>(key));
      k.fill_token(0, key, 1);
    }
    tensors.index_q = index_q.input();
    tensors.index_k = index_k.input();
    tensors.index_weights = {weights.data(), {0, 1, 0}};
    tensors.q = q.input();
    tensors.k = k.input();
    tensors.loss = loss.data();
    if (lists) {
      problem.entries = kEntries;
      indices.fill(-1);
      indices[3] = 2;
      indices[4] = kKeys;
      indices[66] = 1;
      tensors.indices = {indices.data(), {0, kEntries, 0}};
      tensors.logit_gradients = reinterpret_cast<float*>(logit_gradients.memory.data());
    } else {
      tensors.starts = starts.data();
      tensors.ends = ends.data();
    }
    gradients.d_loss = d_loss.data();
    gradients.d_index_q = d_index_q.output();
    gradients.d_index_k = d_index_k.output();
    gradients.d_index_weights = d_weights.output();
  }

  void run(size_t missing_bytes = 0) const {
    const IndexerLossPlan plan(problem);
    Buffer forward(plan.workspace_bytes());
    Buffer backward(plan.backward_workspace_bytes());
    plan.run(tensors, forward.data(), plan.workspace_bytes(), threaded_stream());
    plan.run_backward(tensors, gradients, backward.data(),
                      plan.backward_workspace_bytes() - missing_bytes, threaded_stream());
    EXPECT_TRUE(forward.guards_intact() && backward.guards_intact());
    for (const Tensor* output : {&logit_gradients, &d_index_q, &d_index_k, &d_weights}) {
      EXPECT_TRUE(output->memory.guards_intact());
    }
  }

  std::string refusal(size_t missing_bytes) const {
    try {
      run(missing_bytes);
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  }

  attentile_indexer_loss_problem problem = indexer_loss_problem();
  attentile_indexer_loss_tensors tensors = indexer_loss_tensors();
  attentile_indexer_loss_gradients gradients = indexer_loss_gradients();
  Tensor index_q{kBf16, 1, 2, 1, 128}, d_index_q{kBf16, 1, 2, 1, 128};
  Tensor index_k{kBf16, 1, kKeys, 1, 128}, d_index_k{kBf16, 1, kKeys, 1, 128};
  Tensor q{kBf16, 1, 2, 3, 576}, k{kBf16, 1, kKeys, 1, 576};
  Tensor logit_gradients{ATTENTILE_DTYPE_FP32, 1, 2, 1, kEntries};
  Tensor d_weights{ATTENTILE_DTYPE_FP32, 1, 2, 1, 1};
  std::array<float, 2> weights{1.0F / 128, NAN}, d_loss{128, NAN}, loss{NAN, NAN};
  std::array<int32_t, 2> starts{1, 3}, ends{3, 3};
  std::array<int32_t, size_t{2} * kEntries> indices{};
};

// Each row of 128 channels is its factor times `step`.
void expect_rows(const Tensor& rows, std::initializer_list<float> factors, float step) {
  for (int64_t at = 0; at < rows.size; ++at) {
    const float expected = factors.begin()[at / 128] * step;
    ASSERT_NEAR(rows.get(at), expected, std::abs(expected) / 128) << at;
  }
}

void expect_results(const LossCall& call) {
  const float second = 1 / (1 + std::exp(-1.0F));
  const float step = second - 0.5F;
  EXPECT_NEAR(call.loss[0], -0.5F * std::log(4 * second * (1 - second)), 1e-6);
  EXPECT_EQ(call.loss[1], 0);
  EXPECT_NEAR(call.d_weights.get(0), 128 * 128 * step, 0.02);
  EXPECT_EQ(call.d_weights.get(1), 0);
  expect_rows(call.d_index_q, {1, 0}, step);
  expect_rows(call.d_index_k, {0, -1, 1, 0}, step);
}

class IndexerLoss : public Backend {};

INSTANTIATE_TEST_SUITE_P(, IndexerLoss, testing::ValuesIn(built_targets()),
                         testing::PrintToStringParamName());

TEST_P(IndexerLoss, ComparesTheKeysThatCount) {
  for (const bool lists : {false, true}) {
    for (const bool deterministic : {false, true}) {
      const LossCall call(GetParam().backend, lists, deterministic);
      call.run();
      expect_results(call);
    }
  }
}

TEST_P(IndexerLoss, NamesWhatItRefuses) {
  const auto expect_refusal = [](const char* start, void (*spoil)(LossCall&), size_t missing = 0) {
    LossCall call(GetParam().backend, true, false);
    spoil(call);
    EXPECT_EQ(call.refusal(missing).substr(0, std::strlen(start)), start);
  };
  expect_refusal("problem.struct_size", [](LossCall& call) { call.problem.struct_size = 8; });
  expect_refusal("tensors.struct_size", [](LossCall& call) { ++call.tensors.struct_size; });
  expect_refusal("gradients.struct_size", [](LossCall& call) { ++call.gradients.struct_size; });
  expect_refusal("index_heads is 65", [](LossCall& call) { call.problem.index_heads = 65; });
  expect_refusal("head_dim is 128", [](LossCall& call) { call.problem.head_dim = 128; });
  expect_refusal("max_seqlen_k was", [](LossCall& call) { call.problem.max_seqlen_k = 4; });
  expect_refusal("indices was passed", [](LossCall& call) { call.problem.entries = -1; });
  expect_refusal("ends was passed", [](LossCall& call) { call.tensors.ends = call.ends.data(); });
  expect_refusal("loss is null", [](LossCall& call) { call.tensors.loss = nullptr; });
  expect_refusal("logit_gradients is null",
                 [](LossCall& call) { call.tensors.logit_gradients = nullptr; });
  expect_refusal("d_index_k has strides",
                 [](LossCall& call) { call.gradients.d_index_k.strides.token = 8; });
  expect_refusal("workspace is", [](LossCall&) {}, 1);
}

}  // namespace
}  // namespace attentile::test
