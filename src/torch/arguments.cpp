#include "arguments.h"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "errors.h"

namespace attentile::binding {
namespace {

using Problem = attentile_attention_problem;
using Shape = std::initializer_list<int64_t>;
using Dtypes = std::span<const ScalarType>;

constexpr std::array kInputTypes{ScalarType::BFloat16, ScalarType::Half, ScalarType::Float};
constexpr std::array kFloatTypes{ScalarType::BFloat16, ScalarType::Half, ScalarType::Float,
                                 ScalarType::Double};
constexpr std::array kMaskTypes{ScalarType::Bool, ScalarType::BFloat16, ScalarType::Half,
                                ScalarType::Float, ScalarType::Double};
constexpr std::array kLengthTypes{ScalarType::Int, ScalarType::Long};
constexpr std::array kBoolType{ScalarType::Bool};
constexpr std::array kLseType{ScalarType::Float};
constexpr std::array kSeedType{ScalarType::Long};

attentile_dtype api_dtype(ScalarType dtype) {
  if (dtype == ScalarType::BFloat16) return ATTENTILE_DTYPE_BF16;
  if (dtype == ScalarType::Half) return ATTENTILE_DTYPE_FP16;
  return dtype == ScalarType::Bool ? ATTENTILE_DTYPE_BOOL : ATTENTILE_DTYPE_FP32;
}

void check_device(const char* name, const Tensor& tensor, int32_t device) {
  if (device_of(tensor) == device) return;
  reject(name, " is on ", device_text(device_of(tensor)), "; it must be on q's device, ",
         device_text(device));
}

void check_dtype(const char* name, const Tensor& tensor, Dtypes dtypes) {
  if (std::ranges::find(dtypes, tensor.scalar_type()) != dtypes.end()) return;
  std::string choices = dtype_text(dtypes.front());
  for (size_t i = 1; i < dtypes.size(); ++i) {
    choices += (i + 1 == dtypes.size() ? " or " : ", ") + dtype_text(dtypes[i]);
  }
  reject(name, " has dtype ", dtype_text(tensor.scalar_type()), "; it must be ", choices);
}

void check_like_q(const char* name, const Tensor& tensor, const Tensor& q) {
  check_device(name, tensor, device_of(q));
  if (tensor.scalar_type() == q.scalar_type()) return;
  reject(name, " has dtype ", dtype_text(tensor.scalar_type()), "; it must be q's, ",
         dtype_text(q.scalar_type()));
}

template <class... Parts>
[[noreturn]] void reject_shape(const char* name, const Tensor& tensor, const Parts&... parts) {
  reject(name, " has shape ", sizes_text(sizes_of(tensor)), "; ", parts...);
}

void check_shape(const char* name, const Tensor& tensor, const char* axes, Sizes expected) {
  if (std::ranges::equal(sizes_of(tensor), expected)) return;
  reject_shape(name, tensor, "it must be ", axes, " = ", sizes_text(expected));
}

// Checks the rank of q or k, and returns how many sequences it holds.
int64_t count_sequences(const char* name, const Tensor& tensor, const char* starts_name,
                        const std::optional<Tensor>& starts) {
  if (tensor.dim() != (starts ? 3 : 4)) {
    reject_shape(name, tensor, "it must be [batch, tokens, heads, head_dim] without ", starts_name,
                 ", and [tokens, heads, head_dim] with it");
  }
  if (!starts) return tensor.size(0);
  if (starts->dim() != 1 || starts->size(0) == 0) {
    reject_shape(starts_name, *starts, "it must be [batch + 1]");
  }
  return starts->size(0) - 1;
}

void describe_qkv(const AttentionArguments& arguments, Problem& problem) {
  const Tensor& q = arguments.q;
  const Tensor& k = arguments.k;
  const Tensor& v = arguments.v;
  check_dtype("q", q, kInputTypes);
  check_like_q("k", k, q);
  check_like_q("v", v, q);
  problem.device = device_of(q);
  problem.dtype = api_dtype(q.scalar_type());

  problem.batch = count_sequences("q", q, "cu_seqlens_q", arguments.cu_seqlens_q);
  const int64_t k_batch = count_sequences("k", k, "cu_seqlens_k", arguments.cu_seqlens_k);
  if (k_batch != problem.batch) {
    reject(arguments.cu_seqlens_k ? "cu_seqlens_k" : "k", " has a batch of ", k_batch,
           "; it must be that of ", arguments.cu_seqlens_q ? "cu_seqlens_q, " : "q, ",
           problem.batch);
  }
  const Sizes q_sizes = sizes_of(q).last(3);
  const Sizes k_sizes = sizes_of(k);
  const Sizes v_sizes = sizes_of(v);
  if (k_sizes.back() != q_sizes.back()) {
    reject_shape("k", k, "its head_dim must be q's, ", q_sizes.back());
  }
  if (v_sizes.size() != k_sizes.size() ||
      !std::equal(k_sizes.begin(), k_sizes.end() - 1, v_sizes.begin())) {
    reject_shape("v", v, "but for the last axis it must be k's, ", sizes_text(k_sizes));
  }
  problem.q_tokens = q_sizes[0];
  problem.q_heads = q_sizes[1];
  problem.head_dim = q_sizes[2];
  problem.k_tokens = k_sizes.last(3)[0];
  problem.k_heads = k_sizes.last(3)[1];
  problem.value_dim = v_sizes.back();
}

void describe_optional_inputs(const AttentionArguments& arguments, Problem& problem) {
  const auto declare = [&](const char* name, const std::optional<Tensor>& tensor, uint32_t bit,
                           Dtypes dtypes, const char* axes, Shape shape) {
    if (!tensor) return;
    check_device(name, *tensor, problem.device);
    check_dtype(name, *tensor, dtypes);
    check_shape(name, *tensor, axes, shape);
    problem.optional_inputs |= bit;
  };
  const auto declare_per_key = [&](const char* name, const std::optional<Tensor>& tensor,
                                   uint32_t bit, Dtypes dtypes) {
    if (arguments.cu_seqlens_k) {
      declare(name, tensor, bit, dtypes, "[keys]", {problem.k_tokens});
    } else {
      declare(name, tensor, bit, dtypes, "[batch, keys]", {problem.batch, problem.k_tokens});
    }
  };
  const int64_t batch = problem.batch;
  declare("cu_seqlens_q", arguments.cu_seqlens_q, ATTENTILE_INPUT_CU_SEQLENS_Q, kLengthTypes,
          "[batch + 1]", {batch + 1});
  declare("cu_seqlens_k", arguments.cu_seqlens_k, ATTENTILE_INPUT_CU_SEQLENS_K, kLengthTypes,
          "[batch + 1]", {batch + 1});
  declare("seqlens_q", arguments.seqlens_q, ATTENTILE_INPUT_SEQLENS_Q, kLengthTypes, "[batch]",
          {batch});
  declare("seqlens_k", arguments.seqlens_k, ATTENTILE_INPUT_SEQLENS_K, kLengthTypes, "[batch]",
          {batch});
  declare("sinks", arguments.sinks, ATTENTILE_INPUT_SINKS, kFloatTypes, "[heads]",
          {problem.q_heads});
  if (arguments.alibi_slopes && arguments.alibi_slopes->dim() == 2) {
    declare("alibi_slopes", arguments.alibi_slopes, ATTENTILE_INPUT_ALIBI_SLOPES, kFloatTypes,
            "[heads], or [batch, heads]", {batch, problem.q_heads});
  } else {
    declare("alibi_slopes", arguments.alibi_slopes, ATTENTILE_INPUT_ALIBI_SLOPES, kFloatTypes,
            "[batch, heads], or [heads]", {problem.q_heads});
  }
  declare_per_key("key_mask", arguments.key_mask, ATTENTILE_INPUT_KEY_MASK, kBoolType);
  declare_per_key("key_bias", arguments.key_bias, ATTENTILE_INPUT_KEY_BIAS, kFloatTypes);
  declare("seed", arguments.seed, 0, kSeedType, "one word", {1});
}

void describe_mask(const AttentionArguments& arguments, const Tensor& mask, Problem& problem) {
  if (arguments.cu_seqlens_q || arguments.cu_seqlens_k) {
    reject("mask was given with cu_seqlens; it takes batched input only");
  }
  check_device("mask", mask, problem.device);
  check_dtype("mask", mask, kMaskTypes);
  const std::array full{problem.batch, problem.q_heads, problem.q_tokens, problem.k_tokens};
  const Sizes sizes = sizes_of(mask);
  const auto broadcasts = [](int64_t size, int64_t target) { return size == 1 || size == target; };
  if (sizes.size() > full.size() ||
      !std::ranges::equal(sizes, Sizes(full).last(sizes.size()), broadcasts)) {
    reject_shape("mask", mask,
                 "it must broadcast to [batch, heads, queries, keys] = ", sizes_text(full));
  }
  const attentile_dtype dtype = api_dtype(mask.scalar_type());
  const bool used_as_is = dtype == ATTENTILE_DTYPE_BOOL || dtype == problem.dtype;
  problem.mask_dtype = used_as_is ? dtype : ATTENTILE_DTYPE_FP32;
  const Operand broadcast = broadcast_mask(mask, problem.k_tokens);
  problem.mask_batch = broadcast.size(0);
  problem.mask_tokens = broadcast.size(1);
  problem.mask_heads = broadcast.size(2);
}

int64_t non_negative(const char* name, std::optional<int64_t> value, int64_t otherwise) {
  if (value && *value < 0) reject(name, " is ", *value, "; it must be 0 or more");
  return value.value_or(otherwise);
}

void describe_options(const AttentionArguments& arguments, Problem& problem) {
  problem.causal = static_cast<int32_t>(arguments.causal);
  problem.align = arguments.top_left ? ATTENTILE_ALIGN_TOP_LEFT : ATTENTILE_ALIGN_BOTTOM_RIGHT;
  problem.window_left = arguments.window_left.value_or(-1);
  problem.window_right = arguments.window_right.value_or(-1);
  problem.chunk = arguments.chunk.value_or(0);
  problem.q_offset = arguments.q_offset.value_or(0);
  problem.k_offset = arguments.k_offset.value_or(0);
  problem.has_scale = static_cast<int32_t>(arguments.scale.has_value());
  problem.scale = static_cast<float>(arguments.scale.value_or(0));
  problem.softcap = static_cast<float>(arguments.softcap.value_or(0));
  problem.max_seqlen_q = non_negative("max_seqlen_q", arguments.max_seqlen_q, -1);
  problem.max_seqlen_k = non_negative("max_seqlen_k", arguments.max_seqlen_k, -1);
  problem.sm_margin = static_cast<int32_t>(std::min<int64_t>(
      non_negative("sm_margin", arguments.sm_margin, 0), std::numeric_limits<int32_t>::max()));
  problem.dropout = static_cast<float>(arguments.dropout.value_or(0));
  problem.deterministic = static_cast<int32_t>(arguments.deterministic);
}

void check_like_out(const char* name, const Tensor& tensor, const AttentionArguments& arguments) {
  check_like_q(name, tensor, arguments.q);
  check_shape(name, tensor, "q's, with v's last axis", out_sizes(arguments));
}

void check_like_lse(const char* name, const Tensor& tensor, const AttentionArguments& arguments) {
  check_device(name, tensor, device_of(arguments.q));
  check_dtype(name, tensor, kLseType);
  check_shape(name, tensor, "[batch, heads, queries], or [heads, queries]", lse_sizes(arguments));
}

}  // namespace

Problem describe_problem(const AttentionArguments& arguments) {
  Problem problem;
  attentile_attention_problem_init(&problem, sizeof(problem));
  describe_qkv(arguments, problem);
  describe_optional_inputs(arguments, problem);
  if (arguments.mask) describe_mask(arguments, *arguments.mask, problem);
  describe_options(arguments, problem);
  return problem;
}

Problem describe_backward_problem(const AttentionArguments& arguments,
                                  const BackwardArguments& backward) {
  Problem problem = describe_problem(arguments);
  check_like_out("out", backward.out, arguments);
  check_like_lse("lse", backward.lse, arguments);
  if (backward.d_out) check_like_out("d_out", *backward.d_out, arguments);
  if (backward.d_lse) check_like_lse("d_lse", *backward.d_lse, arguments);
  if (backward.wants_sinks) problem.optional_gradients |= ATTENTILE_GRADIENT_SINKS;
  if (backward.wants_key_bias) problem.optional_gradients |= ATTENTILE_GRADIENT_KEY_BIAS;
  if (backward.wants_mask) problem.optional_gradients |= ATTENTILE_GRADIENT_MASK;
  if (backward.wants_mask && arguments.mask) {
    // Entries of an expanded mask share their memory, but each has a gradient of its own.
    Operand::Axes sizes{1, 1, 1, 1};
    std::ranges::copy_backward(sizes_of(*arguments.mask), sizes.end());
    problem.mask_batch = sizes[0];
    problem.mask_heads = sizes[1];
    problem.mask_tokens = sizes[2];
  }
  return problem;
}

std::vector<int64_t> out_sizes(const AttentionArguments& arguments) {
  std::vector<int64_t> sizes = arguments.q.sizes().vec();
  sizes.back() = sizes_of(arguments.v).back();
  return sizes;
}

std::vector<int64_t> lse_sizes(const AttentionArguments& arguments) {
  std::vector<int64_t> sizes = arguments.q.sizes().vec();
  sizes.pop_back();
  std::swap(sizes[sizes.size() - 2], sizes.back());
  return sizes;
}

void check_out(const AttentionArguments& arguments, const Tensor& out) {
  check_like_out("out", out, arguments);
  if (overlaps_itself(out)) {
    reject("out has strides ", sizes_text({out.strides().data(), out.strides().size()}),
           ", so its elements overlap; each needs memory of its own");
  }
}

Operand broadcast_mask(const Tensor& mask, int64_t k_tokens) {
  Operand::Axes sizes{1, 1, 1, 1};
  Operand::Axes strides{};
  std::ranges::copy_backward(sizes_of(mask), sizes.end());
  std::ranges::copy_backward(mask.strides(), strides.end());
  const int64_t key_stride = sizes[3] == k_tokens ? strides[3] : 0;
  return Operand(view_as(mask, {sizes[0], sizes[2], sizes[1], k_tokens},
                         {strides[0], strides[2], strides[1], key_stride}));
}

}  // namespace attentile::binding
