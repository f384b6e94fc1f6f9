#include "call.h"

#include <array>

#include "custom_mask.h"
#include "errors.h"
#include "runtime.h"

namespace attentile::binding {
namespace {

constexpr uint32_t kUntrustedInputs = ATTENTILE_INPUT_CU_SEQLENS_Q | ATTENTILE_INPUT_CU_SEQLENS_K |
                                      ATTENTILE_INPUT_SEQLENS_Q | ATTENTILE_INPUT_SEQLENS_K |
                                      ATTENTILE_INPUT_PAGE_TABLE;

bool has_cache(const AttentionArguments& arguments, const attentile_attention_problem& problem) {
  return arguments.page_table || arguments.latent_dim ||
         problem.kv_dtype == ATTENTILE_DTYPE_FP8_E4M3;
}

attentile_input skip_bytes(attentile_input input, int64_t bytes) {
  if (input.data != nullptr) input.data = static_cast<const std::byte*>(input.data) + bytes;
  return input;
}

// For a tensor of three axes whose first two are the batch and the tokens.
attentile_input without_heads(const attentile_input& input) {
  return {input.data, {input.strides.token, input.strides.head, 0}};
}

}  // namespace

Call::Call(const AttentionArguments& arguments, const attentile_attention_problem& problem,
           const Planner& planner)
    : arguments_(arguments),
      plan_(find_plan(problem, planner,
                      has_cache(arguments, problem) ? Padding::kRefused : Padding::kAllowed)),
      dtype_(arguments.q.scalar_type()) {
  if (arguments.latent_dim) {
    const Operand cache = admit_cache("cache", arguments.k);
    cache_ = {cache, cache};
  } else if (has_cache(arguments, problem)) {
    cache_ = {admit_cache("k", arguments.k), admit_cache("v", arguments.v)};
  }
}

Operand Call::admit_cache(const char* name, const Tensor& tensor) const {
  Operand cache(tensor);
  const int64_t alignment = plan_->row_alignment;
  if (cache.has_format({cache.dtype(), cache.size(Operand::kRow), alignment})) return cache;
  const std::string layout = std::string(name) + " has strides " + sizes_text(tensor.strides());
  if (!cache.has_contiguous_rows()) {
    reject(layout, "; a cache is never copied, so its last axis must be contiguous");
  }
  unsupported(layout + " and offset " + std::to_string(tensor.stable().storage_offset()) +
              "; a cache is never copied, and this back end needs each row aligned to " +
              std::to_string(alignment) + " bytes");
}

std::string Call::explain() const {
  std::string text(attentile_plan_describe(plan(), nullptr, 0), '\0');
  attentile_plan_describe(plan(), text.data(), text.size() + 1);
  return text;
}

RunScope::RunScope(const Plan& plan) : Inputs(plan.problem.device) {
  attentile_attention_tensors_init(&tensors_, sizeof(tensors_));
  // The CPU back end reports bad lengths and page ids at once.
  if ((plan.problem.optional_inputs & kUntrustedInputs) != 0 &&
      plan.problem.backend != ATTENTILE_BACKEND_CPU) {
    tensors_.error_flag = error_flag(device());
  }
}

RunScope::RunScope(const Call& call) : RunScope(call.planned()) {
  add_rows(call);
  add_optional_inputs(call.arguments(), call.problem());
  add_serving_inputs(call.arguments());
  add_custom_mask(call.arguments(), *this, tensors_);
}

void* RunScope::allocate_workspace(size_t bytes) {
  if (bytes == 0) return nullptr;
  if (device() != ATTENTILE_DEVICE_CPU) return gpu_workspace_.emplace(bytes).data();
  const std::array size{static_cast<int64_t>(bytes)};
  return cpu_workspace_.emplace(allocate(size, ScalarType::Byte, device())).mutable_data_ptr();
}

void RunScope::add_rows(const Call& call) {
  const AttentionArguments& arguments = call.arguments();
  const auto& cache = call.cache();
  tensors_.k = cache ? keep((*cache)[0]) : add_input(Operand(arguments.k), call.key_format());
  tensors_.v = cache ? keep((*cache)[1]) : add_input(Operand(arguments.v), call.value_format());
  if (cache && arguments.latent_dim) {
    const int64_t latent_dim = *arguments.latent_dim;
    const Operand q(arguments.q);
    const int64_t latent_bytes = latent_dim * q.element_bytes();
    tensors_.q_latent = add_input(q, call.format(latent_dim + call.problem().head_dim));
    tensors_.q = skip_bytes(tensors_.q_latent, latent_bytes);
    tensors_.v = arguments.k.dim() == 3 ? without_heads(tensors_.k) : tensors_.k;
    tensors_.k = skip_bytes(tensors_.v, latent_dim * cache->front().element_bytes());
    return;
  }
  tensors_.q = add_input(Operand(arguments.q), call.key_format());
  if (arguments.q_latent) {
    tensors_.q_latent = add_input(Operand(*arguments.q_latent), call.value_format());
  }
}

void RunScope::add_optional_inputs(const AttentionArguments& arguments,
                                   const attentile_attention_problem& problem) {
  tensors_.cu_seqlens_q = add_lengths(arguments.cu_seqlens_q);
  tensors_.cu_seqlens_k = add_lengths(arguments.cu_seqlens_k);
  tensors_.seqlens_q = add_lengths(arguments.seqlens_q);
  tensors_.seqlens_k = add_lengths(arguments.seqlens_k);
  tensors_.sinks = static_cast<const float*>(add_vectors(arguments.sinks, ScalarType::Float).data);
  tensors_.alibi_slopes = add_vectors(arguments.alibi_slopes, ScalarType::Float);
  tensors_.key_mask = add_vectors(arguments.key_mask, ScalarType::Bool);
  tensors_.key_bias = add_vectors(arguments.key_bias, ScalarType::Float);
  if (arguments.mask) {
    const ScalarType dtype = problem.mask_dtype == ATTENTILE_DTYPE_FP32
                                 ? ScalarType::Float
                                 : arguments.mask->scalar_type();
    tensors_.mask =
        add_input(broadcast_mask(*arguments.mask, problem.k_tokens), {dtype, problem.k_tokens});
  }
  if (problem.dropout > 0) {
    tensors_.dropout_seed =
        static_cast<const uint64_t*>(add_vectors(arguments.seed, ScalarType::Long).data);
  }
}

void RunScope::add_serving_inputs(const AttentionArguments& arguments) {
  tensors_.page_table = add_indices(arguments.page_table);
  tensors_.schedule = add_lengths(arguments.schedule);
  tensors_.q_scale = add_scale(arguments.scaling.q_scale, arguments.scaling.q_scale_value);
  tensors_.out_scale = add_scale(arguments.scaling.out_scale, arguments.scaling.out_scale_value);
  tensors_.k_scale = add_scale(arguments.k_scale, arguments.k_scale_value);
  tensors_.v_scale = add_scale(arguments.v_scale, arguments.v_scale_value);
  if (arguments.tree_mask) {
    const RowFormat format{ScalarType::Bool, arguments.tree_mask->sizes().back()};
    tensors_.tree_mask = without_heads(add_input(Operand(*arguments.tree_mask), format));
  }
}

attentile_strides lse_strides(const Tensor& lse) {
  const auto strides = lse.strides();
  const size_t rank = strides.size();
  return {strides[0], strides[rank - 1], strides[rank - 2]};
}

}  // namespace attentile::binding
