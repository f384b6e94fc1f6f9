// A call's tensors in host memory, and the small tools that the API's tests share.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "attentile/attentile.hpp"
#include "cpu/convert.h"

namespace attentile::test {

using Problem = attentile_attention_problem;
using Tensors = attentile_attention_tensors;
using Bytes = std::vector<uint8_t>;

// Memory between two runs of guard bytes.
class Buffer {
 public:
  explicit Buffer(size_t size, uint8_t fill = 0xFF) : bytes_(size + 2 * kGuardBytes, kGuard) {
    std::fill_n(data(), size, fill);
  }

  uint8_t* data() { return bytes_.data() + kGuardBytes; }
  const uint8_t* data() const { return bytes_.data() + kGuardBytes; }
  Bytes contents() const { return {bytes_.begin() + kGuardBytes, bytes_.end() - kGuardBytes}; }

  bool guards_intact() const {
    return std::count(bytes_.begin(), bytes_.begin() + kGuardBytes, kGuard) == kGuardBytes &&
           std::count(bytes_.end() - kGuardBytes, bytes_.end(), kGuard) == kGuardBytes;
  }

 private:
  static constexpr int kGuardBytes = 4096 + 16;
  static constexpr uint8_t kGuard = 0xA5;
  Bytes bytes_;
};

// Contiguous [batch, tokens, heads, dim], and NaN at first.
struct Tensor {
  Tensor(attentile_dtype dtype, int64_t batch, int64_t tokens, int64_t heads, int64_t dim)
      : dtype(dtype),
        size(batch * tokens * heads * dim),
        strides(contiguous_strides(tokens, heads, dim)),
        memory(size * element_bytes(dtype)) {}

  float get(int64_t index) const {
    return cpu::with_element_type(dtype, [&]<class Element>(Element) {
      return cpu::to_float(reinterpret_cast<const Element*>(memory.data())[index]);
    });
  }

  void set(int64_t index, float value) {
    cpu::with_element_type(dtype, [&]<class Element>(Element) {
      reinterpret_cast<Element*>(memory.data())[index] = cpu::from_float<Element>(value);
    });
  }

  void fill(float value) {
    for (int64_t index = 0; index < size; ++index) set(index, value);
  }

  void fill_token(int64_t slab, int64_t token, float value) {
    for (int64_t i = 0; i < strides.token; ++i) set(offset_of(strides, slab, token, 0) + i, value);
  }

  void randomise(unsigned seed) {
    std::mt19937 generator(seed);
    std::normal_distribution<float> normal;
    for (int64_t index = 0; index < size; ++index) set(index, normal(generator));
  }

  attentile_dtype dtype;
  int64_t size;
  attentile_strides strides;
  Buffer memory;
};

inline Problem small_problem(attentile_backend backend = ATTENTILE_BACKEND_CPU) {
  Problem problem = attention_problem();
  problem.backend = backend;
  problem.dtype = ATTENTILE_DTYPE_BF16;
  problem.batch = 2;
  problem.q_tokens = 37;
  problem.k_tokens = 150;
  problem.q_heads = 2;
  problem.k_heads = 1;
  problem.head_dim = problem.value_dim = 64;
  return problem;
}

// Random q, k and v for a problem, and room for its results. Tests add optional inputs to
// `tensors`.
struct Call {
  explicit Call(const Problem& given)
      : problem(given),
        q(given.dtype, q_slabs(), given.q_tokens, given.q_heads, given.head_dim),
        k(given.dtype, k_slabs(), given.k_tokens, given.k_heads, given.head_dim),
        v(given.dtype, k_slabs(), given.k_tokens, given.k_heads, given.value_dim),
        out(given.dtype, q_slabs(), given.q_tokens, given.q_heads, given.value_dim),
        lse(ATTENTILE_DTYPE_FP32, q_slabs(), given.q_tokens, given.q_heads, 1) {
    q.randomise(1);
    k.randomise(2);
    v.randomise(3);
    tensors.q = {q.memory.data(), q.strides};
    tensors.k = {k.memory.data(), k.strides};
    tensors.v = {v.memory.data(), v.strides};
    tensors.out = {out.memory.data(), out.strides};
    tensors.lse = {lse.memory.data(), lse.strides};
  }
  Call(const Call&) = delete;

  int64_t q_slabs() const { return packed_q(problem) ? 1 : problem.batch; }
  int64_t k_slabs() const { return packed_k(problem) ? 1 : problem.batch; }

  // Returns the bits of the output and the LSE.
  Bytes run(const Plan& plan, uint8_t workspace_fill = 0xFF) {
    Buffer workspace(plan.workspace_bytes(), workspace_fill);
    out.fill(NAN);
    lse.fill(NAN);
    plan.run(tensors, workspace.data(), plan.workspace_bytes(), threaded_stream());
    EXPECT_TRUE(workspace.guards_intact());
    EXPECT_TRUE(out.memory.guards_intact());
    EXPECT_TRUE(lse.memory.guards_intact());
    Bytes bits = out.memory.contents();
    std::ranges::copy(lse.memory.contents(), std::back_inserter(bits));
    return bits;
  }

  Bytes run() { return run(Plan(problem)); }

  Problem problem;
  Tensor q, k, v, out, lse;
  Tensors tensors = attention_tensors();
};

// Runs the call, and compares every row of its results with the definition, computed in FP64.
testing::AssertionResult matches_reference(Call& call);

inline testing::AssertionResult failed_with(attentile_status status, attentile_status expected,
                                            const std::string& part) {
  const std::string message = status == ATTENTILE_SUCCESS ? "" : attentile_last_error();
  if (status == expected && message.find(part) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "status " << status << ": " << message;
}

inline testing::AssertionResult is_invalid(attentile_status status, const std::string& part) {
  return failed_with(status, ATTENTILE_INVALID_ARGUMENT, part);
}

inline attentile_status try_plan(const Problem& problem) {
  attentile_plan* plan = nullptr;
  const attentile_status status = attentile_attention_plan(&problem, &plan);
  attentile_plan_destroy(plan);
  return status;
}

inline attentile_status try_run(const Problem& problem, const Tensors& tensors) {
  const Plan plan(problem);
  Buffer workspace(plan.workspace_bytes());
  return attentile_attention_run(plan.get(), &tensors, workspace.data(), plan.workspace_bytes(),
                                 nullptr);
}

inline bool is_built(const std::string& backend) {
  const std::string names = std::string(" ") + attentile_built_backends() + " ";
  return names.find(" " + backend + " ") != std::string::npos;
}

// Sets an environment variable until the end of a scope.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) {
    if (const char* previous = std::getenv(name)) previous_ = previous;
    setenv(name, value, 1);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ~ScopedVariable() { previous_ ? setenv(name_, previous_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> previous_;
};

}  // namespace attentile::test
