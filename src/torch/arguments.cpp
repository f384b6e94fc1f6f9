#include "arguments.h"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <limits>
#include <string>
#include <utility>

#include "checks.h"
#include "custom_mask.h"
#include "errors.h"

namespace attentile::binding {
namespace {

using Problem = attentile_attention_problem;
using Shape = std::initializer_list<int64_t>;

constexpr ScalarType kFp8 = ScalarType::Float8_e4m3fn;
constexpr std::array kQueryTypes{ScalarType::BFloat16, ScalarType::Half, ScalarType::Float, kFp8};
constexpr std::array kFloatTypes{ScalarType::BFloat16, ScalarType::Half, ScalarType::Float,
                                 ScalarType::Double};
constexpr std::array kMaskTypes{ScalarType::Bool, ScalarType::BFloat16, ScalarType::Half,
                                ScalarType::Float, ScalarType::Double};
constexpr std::array kBoolType{ScalarType::Bool};
constexpr std::array kSeedType{ScalarType::Long};
constexpr std::array kScheduleType{ScalarType::Int};
constexpr std::array kWorkspaceType{ScalarType::Byte};

constexpr int64_t kMaxInt32 = std::numeric_limits<int32_t>::max();
constexpr uintptr_t kWorkspaceAlignment = 16;

void check_like_q(const char* name, const Tensor& tensor, const Tensor& q) {
  check_device(name, tensor, q.device());
  if (tensor.scalar_type() == q.scalar_type()) return;
  reject(name, " has dtype ", dtype_text(tensor.scalar_type()), "; it must be q's, ",
         dtype_text(q.scalar_type()));
}

// mla.decode and fp8_attention have no scales for q and the output.
bool takes_fp8_rows(const AttentionArguments& arguments) {
  return !arguments.latent_dim && !arguments.fp8_method;
}

bool suits_output(const AttentionArguments& arguments, ScalarType dtype) {
  const ScalarType q_dtype = arguments.q.scalar_type();
  if (dtype == q_dtype) return true;
  if (q_dtype == kFp8) return dtype == ScalarType::BFloat16 || dtype == ScalarType::Half;
  return dtype == kFp8 && takes_fp8_rows(arguments);
}

std::string output_types_text(const AttentionArguments& arguments) {
  const ScalarType q_dtype = arguments.q.scalar_type();
  if (q_dtype == kFp8) return "bfloat16, float16 or float8_e4m3fn for a float8_e4m3fn q";
  return "q's, " + dtype_text(q_dtype) + (takes_fp8_rows(arguments) ? ", or float8_e4m3fn" : "");
}

void describe_queries(const AttentionArguments& arguments, Problem& problem) {
  const Tensor& q = arguments.q;
  check_dtype("q", q, takes_fp8_rows(arguments) ? Dtypes(kQueryTypes) : Dtypes(kInputTypes));
  problem.device = q.device();
  problem.dtype = api_dtype(q.scalar_type());
  problem.batch = count_sequences("q", q, "cu_seqlens_q", arguments.cu_seqlens_q);
  const Sizes sizes = q.sizes().last(3);
  problem.q_tokens = sizes[0];
  problem.q_heads = sizes[1];
  problem.head_dim = sizes[2];
}

void describe_cache_type(const AttentionArguments& arguments, Problem& problem) {
  const char* name = arguments.latent_dim ? "cache" : "k";
  check_device(name, arguments.k, problem.device);
  check_device("v", arguments.v, problem.device);
  const ScalarType dtype = arguments.k.scalar_type();
  if (arguments.fp8_method || arguments.q.scalar_type() == kFp8) {
    check_like_q(name, arguments.k, arguments.q);
  }
  if (dtype == kFp8) {
    problem.kv_dtype = ATTENTILE_DTYPE_FP8_E4M3;
  } else if (dtype != arguments.q.scalar_type()) {
    reject(name, " has dtype ", dtype_text(dtype), "; it must be q's, ",
           dtype_text(arguments.q.scalar_type()), ", or float8_e4m3fn");
  }
  if (arguments.v.scalar_type() == dtype) return;
  reject("v has dtype ", dtype_text(arguments.v.scalar_type()), "; it must be k's, ",
         dtype_text(dtype));
}

void check_key_axes(const AttentionArguments& arguments, int64_t batch) {
  if (arguments.page_table) {
    if (arguments.cu_seqlens_k)
      reject("page_table was given with cu_seqlens_k; it takes seqlens_k");
    if (arguments.k.dim() == 4) return;
    reject_shape("k", arguments.k,
                 "it must be [pages, page_size, heads, head_dim] with page_table");
  }
  const int64_t k_batch = count_sequences("k", arguments.k, "cu_seqlens_k", arguments.cu_seqlens_k);
  if (k_batch == batch) return;
  reject(arguments.cu_seqlens_k ? "cu_seqlens_k" : "k", " has a batch of ", k_batch,
         "; it must be that of ", arguments.cu_seqlens_q ? "cu_seqlens_q, " : "q, ", batch);
}

void describe_keys_and_values(const AttentionArguments& arguments, Problem& problem) {
  check_key_axes(arguments, problem.batch);
  const Sizes k_sizes = arguments.k.sizes();
  const Sizes v_sizes = arguments.v.sizes();
  if (k_sizes.back() != problem.head_dim) {
    reject_shape("k", arguments.k, "its head_dim must be q's, ", problem.head_dim);
  }
  if (v_sizes.size() != k_sizes.size() ||
      !std::equal(k_sizes.begin(), k_sizes.end() - 1, v_sizes.begin())) {
    reject_shape("v", arguments.v, "but for the last axis it must be k's, ", sizes_text(k_sizes));
  }
  problem.k_tokens = k_sizes.last(3)[0];
  problem.k_heads = k_sizes.last(3)[1];
  problem.value_dim = v_sizes.back();
}

// A cache's head axis is optional in MLA, where there is usually one head.
void describe_mla(const AttentionArguments& arguments, Problem& problem) {
  const Sizes sizes = arguments.k.sizes();
  const int64_t width = arguments.q.sizes().back();
  if (sizes.size() != 3 && sizes.size() != 4) {
    reject_shape("cache", arguments.k,
                 "it must be [pages, page_size, heads, width] or [pages, page_size, width]");
  }
  if (sizes.back() != width) reject_shape("cache", arguments.k, "its width must be q's, ", width);
  if (!arguments.page_table && sizes[0] != problem.batch) {
    reject("cache has a batch of ", sizes[0], "; without page_table it must be q's, ",
           problem.batch);
  }
  const int64_t latent_dim = arguments.latent_dim.value_or(0);
  if (latent_dim < 1 || latent_dim > width) {
    reject("value_dim is ", latent_dim, "; it must be from 1 to q's width, ", width);
  }
  if (arguments.q_latent || arguments.cu_seqlens_k) {
    reject("latent_dim was given with q_latent or cu_seqlens_k; it takes neither");
  }
  problem.optional_inputs |= ATTENTILE_INPUT_Q_LATENT;
  problem.k_tokens = sizes[1];
  problem.k_heads = sizes.size() == 4 ? sizes[2] : 1;
  problem.head_dim = width - latent_dim;
  problem.value_dim = latent_dim;
}

// Until here, k_tokens is the size of k's second axis.
void describe_pages(const AttentionArguments& arguments, const Tensor& table, Problem& problem) {
  check_device("page_table", table, problem.device);
  problem.optional_inputs |= ATTENTILE_INPUT_PAGE_TABLE;
  problem.page_size = problem.k_tokens;
  problem.k_tokens = check_page_table(table, problem.batch, problem.page_size);
  problem.pages = arguments.k.size(0);
}

void describe_inputs(const AttentionArguments& arguments, Problem& problem) {
  describe_queries(arguments, problem);
  describe_cache_type(arguments, problem);
  if (arguments.latent_dim) {
    describe_mla(arguments, problem);
  } else {
    describe_keys_and_values(arguments, problem);
  }
  if (arguments.page_table) describe_pages(arguments, *arguments.page_table, problem);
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
  declare("schedule", arguments.schedule, 0, kScheduleType, "[batch]", {batch});
}

void describe_scale(const char* name, const std::optional<Tensor>& tensor,
                    std::optional<double> value, uint32_t bit, const char* owner,
                    attentile_dtype owner_dtype, Problem& problem) {
  if (!tensor && !value) return;
  if (tensor) check_device(name, *tensor, problem.device);
  check_scale(name, tensor, value, owner_dtype, {problem.batch, problem.k_heads}, owner);
  problem.optional_inputs |= bit;
}

void describe_scaling(const AttentionArguments& arguments, Problem& problem) {
  const Scaling& scaling = arguments.scaling;
  if (scaling.out_dtype) {
    if (!suits_output(arguments, *scaling.out_dtype)) {
      reject("out_dtype is ", dtype_text(*scaling.out_dtype), "; it must be ",
             output_types_text(arguments));
    }
    problem.out_dtype = api_dtype(*scaling.out_dtype);
  }
  describe_scale("q_scale", scaling.q_scale, scaling.q_scale_value, ATTENTILE_INPUT_Q_SCALE, "q",
                 problem.dtype, problem);
  describe_scale("out_scale", scaling.out_scale, scaling.out_scale_value, ATTENTILE_INPUT_OUT_SCALE,
                 "the output", problem.out_dtype, problem);
}

void describe_tree_mask(const AttentionArguments& arguments, const Tensor& mask, Problem& problem) {
  check_device("tree_mask", mask, problem.device);
  check_dtype("tree_mask", mask, kBoolType);
  const Sizes sizes = mask.sizes();
  const bool has_rank = sizes.size() == 2 || (sizes.size() == 3 && sizes[0] == problem.batch);
  if (!has_rank || sizes.last(2)[0] != sizes.back() || sizes.back() > kMaxTokens) {
    reject_shape("tree_mask", mask,
                 "it must be [tokens, tokens], or [batch, tokens, tokens] with a batch of ",
                 problem.batch);
  }
  if (!arguments.cu_seqlens_q && !arguments.seqlens_q && sizes.back() < problem.q_tokens) {
    reject_shape("tree_mask", mask, "it must cover q's ", problem.q_tokens, " tokens");
  }
  problem.optional_inputs |= ATTENTILE_INPUT_TREE_MASK;
  problem.tree_tokens = static_cast<int32_t>(sizes.back());
}

void check_out_shape(const char* name, const Tensor& tensor, const AttentionArguments& arguments) {
  check_shape(name, tensor, "q's, with v's last axis", out_sizes(arguments));
}

void describe_serving_inputs(const AttentionArguments& arguments, Problem& problem) {
  describe_scale("k_scale", arguments.k_scale, arguments.k_scale_value, ATTENTILE_INPUT_K_SCALE,
                 "the cache", problem.kv_dtype, problem);
  describe_scale(arguments.latent_dim ? "cache_scale" : "v_scale", arguments.v_scale,
                 arguments.v_scale_value, ATTENTILE_INPUT_V_SCALE, "the cache", problem.kv_dtype,
                 problem);
  describe_scaling(arguments, problem);
  if (arguments.tree_mask) describe_tree_mask(arguments, *arguments.tree_mask, problem);
  if (arguments.q_latent) {
    check_like_out("q_latent", *arguments.q_latent, arguments);
    problem.optional_inputs |= ATTENTILE_INPUT_Q_LATENT;
  }
}

void describe_mask(const AttentionArguments& arguments, const Tensor& mask, Problem& problem) {
  if (arguments.cu_seqlens_q || arguments.cu_seqlens_k) {
    reject("mask was given with cu_seqlens; it takes batched input only");
  }
  check_device("mask", mask, problem.device);
  check_dtype("mask", mask, kMaskTypes);
  const std::array full{problem.batch, problem.q_heads, problem.q_tokens, problem.k_tokens};
  if (!broadcasts_to(mask.sizes(), full)) {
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

int32_t count_or_zero(const char* name, std::optional<int64_t> value) {
  return static_cast<int32_t>(std::min(non_negative(name, value, 0), kMaxInt32));
}

// Of attention's arguments, or a schedule's.
template <class Arguments>
void describe_band(const Arguments& arguments, Problem& problem) {
  problem.causal = static_cast<int32_t>(arguments.causal);
  problem.align = arguments.top_left ? ATTENTILE_ALIGN_TOP_LEFT : ATTENTILE_ALIGN_BOTTOM_RIGHT;
  problem.window_left = arguments.window_left.value_or(-1);
  problem.window_right = arguments.window_right.value_or(-1);
  problem.chunk = arguments.chunk.value_or(0);
  problem.max_seqlen_q = non_negative("max_seqlen_q", arguments.max_seqlen_q, -1);
}

void describe_options(const AttentionArguments& arguments, Problem& problem) {
  describe_band(arguments, problem);
  problem.q_offset = arguments.q_offset.value_or(0);
  problem.k_offset = arguments.k_offset.value_or(0);
  problem.has_scale = static_cast<int32_t>(arguments.scale.has_value());
  problem.scale = static_cast<float>(arguments.scale.value_or(0));
  problem.softcap = static_cast<float>(arguments.softcap.value_or(0));
  problem.max_seqlen_k = non_negative("max_seqlen_k", arguments.max_seqlen_k, -1);
  problem.sm_margin = count_or_zero("sm_margin", arguments.sm_margin);
  problem.dropout = static_cast<float>(arguments.dropout.value_or(0));
  if (arguments.compression_stride == 0) reject("stride is 0; it must be 1 or more");
  problem.compression_length = arguments.compression_length.value_or(0);
  problem.compression_stride = arguments.compression_stride.value_or(0);
  problem.deterministic = static_cast<int32_t>(arguments.deterministic);
  problem.num_splits = count_or_zero("num_splits", arguments.num_splits);
  problem.batch_invariant = static_cast<int32_t>(arguments.batch_invariant);
}

}  // namespace

Problem describe_problem(const AttentionArguments& arguments) {
  Problem problem;
  attentile_attention_problem_init(&problem, sizeof(problem));
  describe_inputs(arguments, problem);
  describe_optional_inputs(arguments, problem);
  describe_serving_inputs(arguments, problem);
  if (arguments.mask) describe_mask(arguments, *arguments.mask, problem);
  describe_custom_mask(arguments, problem);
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
    std::ranges::copy_backward(arguments.mask->sizes(), sizes.end());
    problem.mask_batch = sizes[0];
    problem.mask_heads = sizes[1];
    problem.mask_tokens = sizes[2];
  }
  return problem;
}

// The sizes of a packed q and of the cache are unknown, so they are as large as plans allow.
Problem describe_schedule_problem(const ScheduleArguments& arguments) {
  constexpr int64_t kMostRows = kMaxTokens / 4;
  Problem problem;
  attentile_attention_problem_init(&problem, sizeof(problem));
  if (arguments.seqlens_k.dim() != 1) {
    reject_shape("seqlens_k", arguments.seqlens_k, "it must be [batch]");
  }
  problem.device = arguments.seqlens_k.device();
  problem.batch = arguments.seqlens_k.size(0);
  const auto declare = [&](const char* name, const std::optional<Tensor>& tensor, uint32_t bit,
                           Dtypes dtypes, int64_t extra) {
    if (!tensor) return;
    check_dtype(name, *tensor, dtypes);
    check_shape(name, *tensor, extra == 0 ? "[batch]" : "[batch + 1]",
                std::array{problem.batch + extra});
    check_device(name, *tensor, problem.device, "seqlens_k");
    problem.optional_inputs |= bit;
  };
  declare("seqlens_k", arguments.seqlens_k, ATTENTILE_INPUT_SEQLENS_K, kLengthTypes, 0);
  declare("seqlens_q", arguments.seqlens_q, ATTENTILE_INPUT_SEQLENS_Q, kLengthTypes, 0);
  declare("cu_seqlens_q", arguments.cu_seqlens_q, ATTENTILE_INPUT_CU_SEQLENS_Q, kLengthTypes, 1);
  declare("out", arguments.out, 0, kScheduleType, 0);
  if (!arguments.out.is_contiguous()) {
    reject("out has a stride of ", arguments.out.stride(0), "; it must be contiguous");
  }
  problem.dtype = ATTENTILE_DTYPE_BF16;
  if (arguments.fp8_cache) problem.kv_dtype = ATTENTILE_DTYPE_FP8_E4M3;
  problem.q_tokens = arguments.cu_seqlens_q ? kMostRows / std::max<int64_t>(arguments.q_heads, 1)
                                            : arguments.q_tokens;
  problem.k_tokens = kMaxTokens;
  problem.q_heads = arguments.q_heads;
  problem.k_heads = arguments.k_heads;
  problem.head_dim = arguments.head_dim;
  problem.value_dim = arguments.value_dim;
  describe_band(arguments, problem);
  return problem;
}

ScalarType out_dtype(const AttentionArguments& arguments) {
  const ScalarType q_dtype = arguments.q.scalar_type();
  return arguments.scaling.out_dtype.value_or(q_dtype == kFp8 ? ScalarType::BFloat16 : q_dtype);
}

void adopt_dtype_of_out(AttentionArguments& arguments, const Tensor& out) {
  if (!arguments.scaling.out_dtype && suits_output(arguments, out.scalar_type())) {
    arguments.scaling.out_dtype = out.scalar_type();
  }
}

ResultSizes out_sizes(const AttentionArguments& arguments) {
  const Sizes q = arguments.q.sizes();
  const int64_t width = arguments.latent_dim ? *arguments.latent_dim : arguments.v.sizes().back();
  if (arguments.cu_seqlens_q) return {{q[0], q[1], width}, 3};
  return {{q[0], q[1], q[2], width}, 4};
}

ResultSizes lse_sizes(const AttentionArguments& arguments) {
  const Sizes q = arguments.q.sizes();
  if (arguments.cu_seqlens_q) return {{q[1], q[0]}, 2};
  return {{q[0], q[2], q[1]}, 3};
}

void check_like_out(const char* name, const Tensor& tensor, const AttentionArguments& arguments) {
  check_like_q(name, tensor, arguments.q);
  check_out_shape(name, tensor, arguments);
}

void check_like_lse(const char* name, const Tensor& tensor, const AttentionArguments& arguments) {
  check_device(name, tensor, arguments.q.device());
  check_dtype(name, tensor, kFloat32Type);
  check_shape(name, tensor, "[batch, heads, queries], or [heads, queries]", lse_sizes(arguments));
}

void check_out(const AttentionArguments& arguments, const Tensor& out) {
  check_device("out", out, arguments.q.device());
  if (out.scalar_type() != out_dtype(arguments)) {
    reject("out has dtype ", dtype_text(out.scalar_type()), "; it must be ",
           arguments.scaling.out_dtype ? "out_dtype, " + dtype_text(out_dtype(arguments))
                                       : output_types_text(arguments));
  }
  check_out_shape("out", out, arguments);
  check_no_overlap("out", out);
}

void check_workspace(const AttentionArguments& arguments, const Tensor& workspace, size_t bytes) {
  check_device("workspace", workspace, arguments.q.device());
  check_dtype("workspace", workspace, kWorkspaceType);
  if (std::cmp_less(workspace.numel(), bytes)) {
    reject("workspace has ", workspace.numel(), " bytes; this call needs ", bytes);
  }
  if (!workspace.is_contiguous() || workspace.dim() != 1 ||
      reinterpret_cast<uintptr_t>(workspace.const_data_ptr()) % kWorkspaceAlignment != 0) {
    reject_shape("workspace", workspace, "it must be a contiguous vector, aligned to ",
                 kWorkspaceAlignment, " bytes");
  }
}

Operand broadcast_mask(const Tensor& mask, int64_t k_tokens) {
  Operand::Axes sizes{1, 1, 1, 1};
  Operand::Axes strides{};
  std::ranges::copy_backward(mask.sizes(), sizes.end());
  std::ranges::copy_backward(mask.strides(), strides.end());
  const int64_t key_stride = sizes[3] == k_tokens ? strides[3] : 0;
  return Operand(view_as(mask, {sizes[0], sizes[2], sizes[1], k_tokens},
                         {strides[0], strides[2], strides[1], key_stride}));
}

}  // namespace attentile::binding
