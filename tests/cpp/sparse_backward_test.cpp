// The backward pass of sparse attention and of DeepSeek-V4's, through the C API.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>

#include "attentile/sparse.hpp"
#include "attentile/v4_attention.hpp"
#include "support.h"
#include "targets.h"

namespace attentile::test {
namespace {

constexpr attentile_dtype kBf16 = ATTENTILE_DTYPE_BF16;
constexpr int kHeads = 2;
constexpr int kWidth = 512;

// One token, whose zero queries weigh three entries and the sink a quarter each. Keys and d_out are
// all ones, so the output is 3/4. Then each head gives each entry 1/4 in every channel, and
// d_score is 1/4 * (512 - 384) times the scale.
struct Rows {
  Rows() {
    q.fill(0);
    out.fill(0.75F);
    lse.fill(std::log(4.0F));
    d_out.fill(1);
  }

  template <class Problem, class Tensors, class Gradients>
  void describe(attentile_backend backend, Problem& problem, Tensors& tensors,
                Gradients& gradients) {
    problem.backend = backend;
    problem.cpu_threads = 2;
    problem.dtype = kBf16;
    problem.batch = problem.tokens = 1;
    problem.heads = kHeads;
    problem.has_scale = 1;
    problem.scale = 0.125F;
    tensors.q = q.input();
    tensors.sinks = sinks.data();
    tensors.out = out.output();
    tensors.lse = lse.output();
    gradients.d_out = d_out.input();
    gradients.d_q = d_q.output();
    gradients.d_sinks = d_sinks.data();
  }

  void expect_gradients() const {
    for (int64_t at = 0; at < d_q.size; ++at) ASSERT_NEAR(d_q.get(at), 3 * 32 * 0.125, 1e-4) << at;
    for (const float d_sink : d_sinks) EXPECT_NEAR(d_sink, -384.0 / 4, 1e-3);
  }

  Tensor q{kBf16, 1, 1, kHeads, kWidth};
  Tensor out{kBf16, 1, 1, kHeads, kWidth};
  Tensor lse{ATTENTILE_DTYPE_FP32, 1, 1, kHeads, 1};
  Tensor d_out{kBf16, 1, 1, kHeads, kWidth};
  Tensor d_q{kBf16, 1, 1, kHeads, kWidth};
  std::array<float, kHeads> sinks{};
  std::array<float, kHeads> d_sinks{};
};

// Four slots, of which the first is NaN.
struct Cache {
  Cache() {
    for (int slot = 1; slot < 4; ++slot) keys.fill_token(0, slot, 1);
  }

  void expect_uses(const std::array<int, 4>& uses) const {
    for (int64_t at = 0; at < gradient.size; ++at) {
      ASSERT_NEAR(gradient.get(at), uses.at(at / kWidth) * kHeads / 4.0, 1e-6) << at;
    }
    EXPECT_TRUE(gradient.memory.guards_intact());
  }

  Tensor keys{kBf16, 1, 4, 1, kWidth};
  Tensor gradient{kBf16, 1, 4, 1, kWidth};
};

template <class Plan, class Problem, class Tensors, class Gradients>
void run(const Problem& problem, const Tensors& tensors, const Gradients& gradients,
         size_t missing_bytes = 0) {
  const Plan plan(problem);
  Buffer workspace(plan.workspace_bytes());
  plan.run(tensors, gradients, workspace.data(), plan.workspace_bytes() - missing_bytes,
           threaded_stream());
  EXPECT_TRUE(workspace.guards_intact());
}

struct ListedCall {
  explicit ListedCall(attentile_backend backend) {
    rows.describe(backend, problem, tensors, gradients);
    problem.head_dim = kWidth;
    problem.keys = {1, 4, 4};
    problem.extra_keys = {1, 4, 1};
    tensors.keys = {cache.keys.input(), {indices.data(), {}}, {}};
    tensors.extra_keys = {extra.keys.input(), {&extra_index, {}}, {}};
    gradients.d_cache = cache.gradient.output();
    gradients.d_extra_cache = extra.gradient.output();
  }

  std::string refusal() const {
    try {
      run<SparseAttentionBackwardPlan>(problem, tensors, gradients, missing_bytes);
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  }

  attentile_sparse_attention_problem problem = sparse_attention_problem();
  attentile_sparse_attention_tensors tensors = sparse_attention_tensors();
  attentile_sparse_attention_gradients gradients = sparse_attention_gradients();
  Rows rows;
  Cache cache, extra;
  std::array<int32_t, 4> indices{3, -1, 4, 3};
  int32_t extra_index = 1;
  size_t missing_bytes = 0;
};

class SparseBackward : public Backend {};

INSTANTIATE_TEST_SUITE_P(, SparseBackward, testing::ValuesIn(built_targets()),
                         testing::PrintToStringParamName());

TEST_P(SparseBackward, AddsATermForEachEntryThatCounts) {
  for (const int deterministic : {0, 1}) {
    ListedCall call(GetParam().backend);
    call.problem.deterministic = deterministic;
    ASSERT_EQ(call.refusal(), "");
    call.rows.expect_gradients();
    call.cache.expect_uses({0, 0, 0, 2});
    call.extra.expect_uses({0, 1, 0, 0});
  }
}

TEST_P(SparseBackward, ReachesTheWindowAndTheCompressedEntries) {
  auto problem = v4_attention_problem();
  auto tensors = v4_attention_tensors();
  auto gradients = v4_attention_gradients();
  Rows rows;
  Cache kv;
  Cache compressed;
  const std::array<int32_t, 2> indices{1, 2};  // the token has only completed entries 0 and 1
  rows.describe(GetParam().backend, problem, tensors, gradients);
  problem.kv = problem.compressed = {ATTENTILE_ENTRIES_BATCHED, 1, 4, 0};
  problem.window = problem.ratio = problem.topk = 2;
  problem.has_indices = 1;
  tensors.kv.cache = kv.keys.input();
  tensors.compressed.cache = compressed.keys.input();
  tensors.indices = {indices.data(), {}};
  gradients.d_kv = kv.gradient.output();
  gradients.d_compressed = compressed.gradient.output();
  run<V4AttentionBackwardPlan>(problem, tensors, gradients);
  rows.expect_gradients();
  kv.expect_uses({0, 0, 1, 1});
  compressed.expect_uses({0, 1, 0, 0});
}

TEST_P(SparseBackward, NamesWhatItRefuses) {
  const auto expect_refusal = [](const char* start, void (*spoil)(ListedCall&)) {
    ListedCall call(GetParam().backend);
    spoil(call);
    EXPECT_EQ(call.refusal().substr(0, std::strlen(start)), start);
  };
  expect_refusal("gradients.struct_size", [](ListedCall& call) { call.gradients.struct_size = 8; });
  expect_refusal("attention over a quantised cache",
                 [](ListedCall& call) { call.problem.key_format = ATTENTILE_KEYS_584_BYTES; });
  expect_refusal("attention with flash_mla_lse",
                 [](ListedCall& call) { call.problem.flash_mla_lse = 1; });
  expect_refusal("lse is null", [](ListedCall& call) { call.tensors.lse = {}; });
  expect_refusal("d_out is null", [](ListedCall& call) { call.gradients.d_out = {}; });
  expect_refusal("d_sinks was passed", [](ListedCall& call) { call.tensors.sinks = nullptr; });
  expect_refusal("d_cache has strides",
                 [](ListedCall& call) { call.gradients.d_cache.strides.token = 8; });
  expect_refusal("d_extra_cache is null",
                 [](ListedCall& call) { call.gradients.d_extra_cache = {}; });
  expect_refusal("workspace is", [](ListedCall& call) { call.missing_bytes = 1; });
}

}  // namespace
}  // namespace attentile::test
