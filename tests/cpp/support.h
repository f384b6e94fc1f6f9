// A call's tensors in host memory, and the small tools that the API's tests share.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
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
using Gradients = attentile_attention_gradients;
using Method = attentile_fp8_method;
using Bytes = std::vector<uint8_t>;

// Memory between two runs of guard bytes. AddressSanitizer has its own, which also catch reads.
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
#ifdef __SANITIZE_ADDRESS__
  static constexpr int kGuardBytes = 0;
#else
  static constexpr int kGuardBytes = 4096 + 16;
#endif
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
    return cpu::with_stored_type(dtype, [&]<class Element>(Element) {
      return cpu::to_float(reinterpret_cast<const Element*>(memory.data())[index]);
    });
  }

  void set(int64_t index, float value) {
    cpu::with_stored_type(dtype, [&]<class Element>(Element) {
      reinterpret_cast<Element*>(memory.data())[index] = cpu::from_float<Element>(value);
    });
  }

  attentile_input input() const { return {memory.data(), strides}; }
  attentile_output output() { return {memory.data(), strides}; }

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
        k(cache_dtype(), k_slabs(), given.k_tokens, given.k_heads, given.head_dim),
        v(cache_dtype(), k_slabs(), given.k_tokens, given.k_heads, given.value_dim),
        out(out_dtype(), q_slabs(), given.q_tokens, given.q_heads, given.value_dim),
        lse(ATTENTILE_DTYPE_FP32, q_slabs(), given.q_tokens, given.q_heads, 1),
        q_latent(given.dtype, has_latent_queries(given) ? q_slabs() : 0, given.q_tokens,
                 given.q_heads, given.value_dim) {
    q.randomise(1);
    k.randomise(2);
    v.randomise(3);
    q_latent.randomise(7);
    tensors.q = {q.memory.data(), q.strides};
    tensors.k = {k.memory.data(), k.strides};
    tensors.v = {v.memory.data(), v.strides};
    tensors.out = {out.memory.data(), out.strides};
    tensors.lse = {lse.memory.data(), lse.strides};
    if (has_latent_queries(problem)) tensors.q_latent = q_latent.input();
    if (problem.dropout > 0) tensors.dropout_seed = &dropout_seed;
  }
  Call(const Call&) = delete;

  attentile_dtype cache_dtype() const {
    return has_fp8_cache(problem) ? problem.kv_dtype : problem.dtype;
  }
  attentile_dtype out_dtype() const {
    if (problem.out_dtype != ATTENTILE_DTYPE_NONE) return problem.out_dtype;
    return has_fp8_queries(problem) ? ATTENTILE_DTYPE_BF16 : problem.dtype;
  }
  int64_t q_slabs() const { return packed_q(problem) ? 1 : problem.batch; }
  int64_t k_slabs() const { return packed_k(problem) ? 1 : problem.batch; }

  // Returns the bits of the output and the LSE.
  template <class ForwardPlan>
  Bytes run(const ForwardPlan& plan, uint8_t workspace_fill = 0xFF) {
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
  Bytes run_fp8(const Method& method) { return run(Fp8AttentionPlan(problem, method)); }

  Problem problem;
  Tensor q, k, v, out, lse, q_latent;
  uint64_t dropout_seed = 0x0123456789ABCDEF;
  Tensors tensors = attention_tensors();
};

// A random d_out for a call, and room for each gradient that its problem asks for. Tests may add
// `d_lse`, which is random too, to `gradients`.
struct Backward {
  static constexpr attentile_dtype kFp32 = ATTENTILE_DTYPE_FP32;

  explicit Backward(Call& given)
      : call(given),
        d_out(call.out),
        d_lse(call.lse),
        d_q(call.q),
        d_k(call.k),
        d_v(call.v),
        d_sinks(kFp32, if_wanted(ATTENTILE_GRADIENT_SINKS, 1), 1, 1, call.problem.q_heads),
        d_key_bias(kFp32, if_wanted(ATTENTILE_GRADIENT_KEY_BIAS, call.k_slabs()),
                   call.problem.k_tokens, 1, 1),
        d_mask(kFp32, if_wanted(ATTENTILE_GRADIENT_MASK, call.problem.mask_batch),
               call.problem.mask_tokens, call.problem.mask_heads, call.problem.k_tokens) {
    d_out.randomise(5);
    d_lse.randomise(6);
    gradients.d_out = d_out.input();
    gradients.d_q = d_q.output();
    gradients.d_k = d_k.output();
    gradients.d_v = d_v.output();
    if (d_sinks.size > 0) gradients.d_sinks = reinterpret_cast<float*>(d_sinks.memory.data());
    if (d_key_bias.size > 0) gradients.d_key_bias = d_key_bias.output();
    if (d_mask.size > 0) gradients.d_mask = d_mask.output();
  }
  Backward(const Backward&) = delete;

  int64_t if_wanted(uint32_t gradient, int64_t extent) const {
    return wants_gradient(call.problem, gradient) ? extent : 0;
  }

  std::array<Tensor*, 6> results() { return {&d_q, &d_k, &d_v, &d_sinks, &d_key_bias, &d_mask}; }

  // Follows a run of the call. Returns the bits of all gradients.
  Bytes run(uint8_t workspace_fill = 0xFF) {
    const GradientPlan plan(call.problem);
    Buffer workspace(plan.workspace_bytes(), workspace_fill);
    for (Tensor* result : results()) result->fill(NAN);
    plan.run(call.tensors, gradients, workspace.data(), plan.workspace_bytes(), threaded_stream());
    EXPECT_TRUE(workspace.guards_intact());
    Bytes bits;
    for (const Tensor* result : results()) {
      EXPECT_TRUE(result->memory.guards_intact());
      std::ranges::copy(result->memory.contents(), std::back_inserter(bits));
    }
    return bits;
  }

  Call& call;
  Tensor d_out, d_lse, d_q, d_k, d_v, d_sinks, d_key_bias, d_mask;
  Gradients gradients = attention_gradients();
};

// Runs the call, and compares every row of its results with the definition, computed in FP64.
testing::AssertionResult matches_reference(Call& call);

// What rounding to 8 bits inside a call may add to its errors.
struct Slack {
  double output = 0;  // a share of the row's largest sum of absolute terms
  double lse = 0;
};

// For fp8_attention on N(0, 1) inputs: an E4M3 rounding each of the value, the weight and the
// logit. A row's few keys may all err the same way, and E4M3 logits by several roundings.
inline constexpr Slack kQuantisedSlack{.output = 3 * 0x1p-4, .lse = 0.25};

// The same, for a run that the caller has made.
testing::AssertionResult results_match_reference(const Call& call, Slack slack = {});

// Of such a run's whole output, in the L2 norm.
double relative_error(const Call& call);

// Likewise for every element of every gradient, after a forward run that the caller has made.
testing::AssertionResult matches_reference(Backward& backward);
testing::AssertionResult results_match_reference(Backward& backward);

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

template <class Field, class Value>
attentile_status plan_with(Field Problem::* field, Value value, Problem problem = small_problem()) {
  problem.*field = static_cast<Field>(value);
  return try_plan(problem);
}

inline attentile_status try_run(const Problem& problem, const Tensors& tensors,
                                const Method& method) {
  const Fp8AttentionPlan plan(problem, method);
  Buffer workspace(plan.workspace_bytes());
  return attentile_fp8_attention_run(plan.get(), &tensors, workspace.data(), plan.workspace_bytes(),
                                     nullptr);
}

inline attentile_status try_run(const Problem& problem, const Tensors& tensors) {
  const Plan plan(problem);
  Buffer workspace(plan.workspace_bytes());
  return attentile_attention_run(plan.get(), &tensors, workspace.data(), plan.workspace_bytes(),
                                 nullptr);
}

inline attentile_status try_run(const Problem& problem, const Tensors& tensors,
                                const Gradients& gradients) {
  const GradientPlan plan(problem);
  Buffer workspace(plan.workspace_bytes());
  return attentile_attention_backward_run(plan.get(), &tensors, &gradients, workspace.data(),
                                          plan.workspace_bytes(), nullptr);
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
