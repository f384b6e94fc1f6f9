// Native Sparse Attention through the C API.
#include "attentile/nsa.hpp"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

#include "support.h"
#include "targets.h"

namespace attentile::test {
namespace {

constexpr attentile_dtype kBf16 = ATTENTILE_DTYPE_BF16;
constexpr attentile_dtype kFp32 = ATTENTILE_DTYPE_FP32;
constexpr int64_t kBlock = 16;
constexpr int64_t kBlocks = 6;
constexpr int64_t kHeads = 16;
constexpr int64_t kChannels = 64;
constexpr std::array kGates{0.5F, 2.0F, -1.0F};

template <class AnyPlan, class... Structs>
void run(const AnyPlan& plan, const Structs&... structs) {
  Buffer workspace(plan.workspace_bytes());
  plan.run(structs..., workspace.data(), plan.workspace_bytes(), threaded_stream());
  EXPECT_TRUE(workspace.guards_intact());
}

Tensor query_rows() { return {kBf16, 1, 1, kHeads, kChannels}; }
Tensor key_rows(int64_t count) { return {kBf16, 1, count, 1, kChannels}; }

void expect_rows(const Tensor& tensor, int64_t first_row, int64_t rows, float value) {
  for (int64_t at = first_row * kChannels; at < (first_row + rows) * kChannels; ++at) {
    ASSERT_EQ(tensor.get(at), value) << "at " << at;
  }
}

// The last token of six blocks. Block J has the value J. Its keys score 0, but those of block 3
// score so high that they take all the weight wherever they are seen.
struct NsaCall {
  explicit NsaCall(attentile_backend backend) : problem(small_problem(backend)) {
    problem.batch = problem.q_tokens = problem.causal = 1;
    problem.k_tokens = kBlock * kBlocks;
    problem.q_heads = kHeads;
    lists.block_size = kBlock;
    lists.count = 4;
    lists.gated = 1;
    pooling.backend = backend;
    pooling.dtype = kBf16;
    pooling.batch = pooling.heads = 1;
    pooling.tokens = problem.k_tokens;
    pooling.entries = kBlocks;
    pooling.dim = kChannels;
    pooling.length = pooling.stride = kBlock;
    q.fill(1);
    for (int64_t key = 0; key < problem.k_tokens; ++key) {
      const int64_t block = key / kBlock;
      k.fill_token(0, key, block == 3 ? 16 : 0);
      v.fill_token(0, key, static_cast<float>(block));
    }
    for (int64_t at = 0; at < gates.size; ++at) gates.set(at, kGates.at(at % kGates.size()));
  }

  Tensors tensors_of(const Tensor& keys, const Tensor& values, Tensor& result) {
    Tensors tensors = attention_tensors();
    tensors.q = q.input();
    tensors.k = keys.input();
    tensors.v = values.input();
    tensors.out = result.output();
    tensors.lse = lse.output();
    return tensors;
  }

  void compress(const Tensor& x, Tensor& entries) const {
    attentile_nsa_compress_tensors tensors = nsa_compress_tensors();
    tensors.x = x.input();
    tensors.entries = entries.output();
    NsaCompressPlan(pooling).run(tensors);
  }

  void forward() {
    Problem window = problem;
    window.window_left = 2 * kBlock - 1;
    run(Plan(window), tensors_of(k, v, window_out));

    compress(k, k_entries);
    compress(v, v_entries);
    Problem entries = problem;
    entries.k_tokens = kBlocks;
    entries.compression_length = entries.compression_stride = kBlock;
    entries.q_offset = problem.k_tokens - 1;
    const Tensors compression = tensors_of(k_entries, v_entries, compression_out);
    run(Plan(entries), compression);
    attentile_nsa_select_outputs chosen = nsa_select_outputs();
    chosen.blocks = {blocks.data(), {}};
    run(NsaSelectPlan(entries, lists), compression, chosen);

    selection.blocks = {blocks.data(), {}};
    selection.gates = gates.input();
    selection.compression_out = compression_out.input();
    selection.window_out = window_out.input();
    selection.selection_out = selection_out.output();
    run(NsaSelectionPlan(problem, lists), tensors_of(k, v, out), selection);
  }

  Problem problem;
  attentile_nsa_compress_problem pooling = nsa_compress_problem();
  attentile_nsa_lists lists = nsa_lists();
  attentile_nsa_selection_tensors selection = nsa_selection_tensors();
  std::vector<int32_t> blocks = std::vector<int32_t>(4);
  Tensor q = query_rows();
  Tensor k = key_rows(kBlock * kBlocks);
  Tensor v = key_rows(kBlock * kBlocks);
  Tensor k_entries = key_rows(kBlocks);
  Tensor v_entries = key_rows(kBlocks);
  Tensor gates{kFp32, 1, 1, kHeads, 3};
  Tensor lse{kFp32, 1, 1, kHeads, 1};
  Tensor compression_out = query_rows();
  Tensor selection_out = query_rows();
  Tensor window_out = query_rows();
  Tensor out = query_rows();
};

class Nsa : public Backend {};

INSTANTIATE_TEST_SUITE_P(, Nsa, testing::ValuesIn(built_targets()),
                         testing::PrintToStringParamName());

TEST_P(Nsa, JoinsItsThreeBranches) {
  NsaCall call(GetParam().backend);
  call.forward();
  EXPECT_EQ(call.blocks, (std::vector{0, 3, 4, 5}));
  expect_rows(call.selection_out, 0, kHeads, 3);
  expect_rows(call.out, 0, kHeads, kGates[0] * 3 + kGates[1] * 3 + kGates[2] * 4.5F);
}

TEST_P(Nsa, PassesTheGradientThroughItsGates) {
  NsaCall call(GetParam().backend);
  call.forward();
  Tensor d_out = query_rows();
  d_out.fill(1);
  Tensor d_q = query_rows();
  Tensor d_k = key_rows(kBlock * kBlocks);
  Tensor d_v = key_rows(kBlock * kBlocks);
  Gradients gradients = attention_gradients();
  gradients.d_out = d_out.input();
  gradients.d_q = d_q.output();
  gradients.d_k = d_k.output();
  gradients.d_v = d_v.output();
  Tensor d_gates{kFp32, 1, 1, kHeads, 3};
  Tensor d_compression = query_rows();
  Tensor d_window = query_rows();
  attentile_nsa_selection_gradients own = nsa_selection_gradients();
  own.d_gates = d_gates.output();
  own.d_compression_out = d_compression.output();
  own.d_window_out = d_window.output();
  run(NsaSelectionBackwardPlan(call.problem, call.lists), call.tensors_of(call.k, call.v, call.out),
      call.selection, gradients, own);

  EXPECT_EQ((std::array{d_gates.get(0), d_gates.get(1), d_gates.get(2)}),
            (std::array<float, 3>{3 * kChannels, 3 * kChannels, 4.5F * kChannels}));
  expect_rows(d_compression, 0, kHeads, kGates[0]);
  expect_rows(d_window, 0, kHeads, kGates[2]);
  expect_rows(d_v, kBlock, 2 * kBlock, 0);
  for (int64_t key = 3 * kBlock; key < 4 * kBlock; ++key) {
    ASSERT_NEAR(d_v.get(key * kChannels), kGates[1] * kHeads / kBlock, 1e-4);
  }
}

TEST_P(Nsa, SpreadsAnEntrysGradientOverItsTokens) {
  NsaCall call(GetParam().backend);
  call.v_entries.fill(kBlock);
  attentile_nsa_compress_gradients gradients = nsa_compress_gradients();
  gradients.d_entries = call.v_entries.input();
  gradients.d_x = call.v.output();
  NsaCompressPlan(call.pooling).run_backward(nsa_compress_tensors(), gradients);
  expect_rows(call.v, 0, kBlock * kBlocks, 1);
}

TEST_P(Nsa, NamesWhatItRefuses) {
  const auto expect_refusal = [](const char* start, void (*spoil)(NsaCall&)) {
    NsaCall call(GetParam().backend);
    spoil(call);
    std::string message;
    try {
      call.forward();
    } catch (const Error& error) {
      message = error.what();
    }
    EXPECT_EQ(message.substr(0, std::strlen(start)), start);
  };
  expect_refusal("lists.struct_size", [](NsaCall& call) { call.lists.struct_size = 8; });
  expect_refusal("selection.struct_size", [](NsaCall& call) { ++call.selection.struct_size; });
  expect_refusal("reserved is 1", [](NsaCall& call) { call.lists.reserved = 1; });
  expect_refusal("gates was passed", [](NsaCall& call) { call.lists.gated = 0; });
  expect_refusal("paged entries need", [](NsaCall& call) { call.pooling.entry_page_size = 2; });
  expect_refusal("chunk was given", [](NsaCall& call) { call.problem.chunk = 8; });
  expect_refusal("NSA's selection does not take softcap",
                 [](NsaCall& call) { call.problem.softcap = 30; });
}

}  // namespace
}  // namespace attentile::test
