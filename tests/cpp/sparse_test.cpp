// Sparse attention through the C API.
#include "attentile/sparse.hpp"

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

constexpr int kEntries = 70;
constexpr int kSlots = 6;

// Zero queries weigh all keys alike, and every channel of slot s is 2^s. Slot 0 is NaN.
struct SparseCall {
  SparseCall(attentile_backend backend, int64_t heads, attentile_key_format format)
      : q(ATTENTILE_DTYPE_BF16, 1, 2, heads, 576),
        cache(ATTENTILE_DTYPE_BF16, kSlots / 2, 2, 1, format == ATTENTILE_KEYS_PLAIN ? 576 : 328),
        out(ATTENTILE_DTYPE_BF16, 1, 2, heads, 512),
        lse(ATTENTILE_DTYPE_FP32, 1, 2, heads, 1),
        max_logits(ATTENTILE_DTYPE_FP32, 1, 2, heads, 1) {
    problem.backend = backend;
    problem.cpu_threads = 2;
    problem.dtype = ATTENTILE_DTYPE_BF16;
    problem.key_format = format;
    problem.batch = 1;
    problem.tokens = 2;
    problem.heads = heads;
    problem.head_dim = 576;
    problem.keys = {kSlots / 2, 2, kEntries};
    q.fill(0);
    for (int slot = 1; slot < kSlots; ++slot) write_key(slot);
    indices.fill(-1);
    indices[0] = indices[64] = 1;
    indices[3] = 3;
    indices[4] = kSlots;
    indices[66] = 2;
    indices[67] = indices[kEntries] = 0;
    tensors.q = q.input();
    tensors.keys = {cache.input(), {indices.data(), {0, kEntries, 0}}, {lengths.data(), {0, 1, 0}}};
    if (format != ATTENTILE_KEYS_PLAIN) tensors.keys.cache.strides = {2 * 656L, 656, 0};
    tensors.out = out.output();
    tensors.lse = lse.output();
    tensors.max_logits = max_logits.output();
  }

  void write_key(int slot) {
    const auto value = static_cast<float>(1 << slot);
    cache.fill_token(slot / 2, slot % 2, value);
    if (problem.key_format == ATTENTILE_KEYS_PLAIN) return;
    constexpr uint8_t kOne = 0x38;
    const std::array scales{value, value, value, value};
    uint8_t* key = cache.memory.data() + 656L * slot;
    std::memset(key, kOne, 512);
    std::memcpy(key + 512, scales.data(), sizeof(scales));
  }

  void run(size_t missing_bytes = 0) const {
    const SparseAttentionPlan plan(problem);
    Buffer workspace(plan.workspace_bytes());
    plan.run(tensors, workspace.data(), plan.workspace_bytes() - missing_bytes, threaded_stream());
    EXPECT_TRUE(workspace.guards_intact() && out.memory.guards_intact());
  }

  std::string refusal(size_t missing_bytes = 0) const {
    try {
      run(missing_bytes);
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  }

  attentile_sparse_attention_problem problem = sparse_attention_problem();
  attentile_sparse_attention_tensors tensors = sparse_attention_tensors();
  Tensor q, cache, out, lse, max_logits;
  std::array<int32_t, size_t{2} * kEntries> indices{};
  std::array<int32_t, 2> lengths{67, 0};
};

void expect_mean_and_empty_row(const SparseCall& call) {
  const int64_t heads = call.problem.heads;
  for (int64_t at = 0; at < call.out.size; ++at) {
    ASSERT_EQ(call.out.get(at), at < heads * 512 ? (2 + 8 + 2 + 4) / 4 : 0) << at;
  }
  for (int64_t head = 0; head < heads; ++head) {
    EXPECT_NEAR(call.lse.get(head), std::log(4.0F), 1e-6);
    EXPECT_EQ(call.max_logits.get(head), 0);
    EXPECT_EQ(call.lse.get(heads + head), -INFINITY);
    EXPECT_EQ(call.max_logits.get(heads + head), -INFINITY);
  }
}

class Sparse : public Backend {};

INSTANTIATE_TEST_SUITE_P(, Sparse, testing::ValuesIn(built_targets()),
                         testing::PrintToStringParamName());

TEST_P(Sparse, AveragesTheKeysThatCount) {
  for (const auto format : {ATTENTILE_KEYS_PLAIN, ATTENTILE_KEYS_656_BYTES}) {
    for (const int heads : {3, 50}) {
      for (const int splits : {1, 2}) {
        SparseCall call(GetParam().backend, heads, format);
        call.problem.num_splits = splits;
        call.run();
        expect_mean_and_empty_row(call);
      }
    }
  }
}

TEST_P(Sparse, NamesWhatItRefuses) {
  const auto expect_refusal = [](const char* start, void (*spoil)(SparseCall&),
                                 size_t missing = 0) {
    SparseCall call(GetParam().backend, 3, ATTENTILE_KEYS_PLAIN);
    spoil(call);
    EXPECT_EQ(call.refusal(missing).substr(0, std::strlen(start)), start);
  };
  expect_refusal("problem.struct_size", [](SparseCall& call) { call.problem.struct_size = 8; });
  expect_refusal("tensors.struct_size", [](SparseCall& call) { ++call.tensors.struct_size; });
  expect_refusal("key_format is 9",
                 [](SparseCall& call) { call.problem.key_format = attentile_key_format{9}; });
  expect_refusal("pages is", [](SparseCall& call) { call.problem.keys.pages = 1 << 30; });
  expect_refusal("page_size is 0", [](SparseCall& call) { call.problem.keys.page_size = 0; });
  expect_refusal("batch is", [](SparseCall& call) { call.problem.batch = 1 << 29; });
  expect_refusal("indices is null", [](SparseCall& call) { call.tensors.keys.indices = {}; });
  expect_refusal("cache has a stride of -8",
                 [](SparseCall& call) { call.tensors.keys.cache.strides.token = -8; });
  expect_refusal("out has strides", [](SparseCall& call) { call.tensors.out.strides.head = 8; });
  expect_refusal("workspace is", [](SparseCall& call) { call.problem.num_splits = 2; }, 1);
}

}  // namespace
}  // namespace attentile::test
