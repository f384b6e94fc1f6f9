#include "sparse_call.h"

#include <algorithm>
#include <array>

namespace attentile::binding {
namespace {

constexpr int64_t kV32KeyBytes = 656;
constexpr int64_t kV4KeyBytes = 584;
constexpr int64_t kAlignment = 16;  // of rows on a GPU
constexpr std::array kByteTypes{ScalarType::Byte, ScalarType::Char, ScalarType::Float8_e4m3fn};

}  // namespace

int32_t small_count(const char* name, int64_t value) {
  if (!std::in_range<int32_t>(value)) reject(name, " is ", value, "; it must fit in 32 bits");
  return static_cast<int32_t>(value);
}

attentile_key_format key_format_of(const char* name, const Tensor& cache, const Tensor& q) {
  check_device(name, cache, q.device());
  const bool has_bytes = std::ranges::find(kByteTypes, cache.scalar_type()) != kByteTypes.end();
  if (!has_bytes) check_dtype(name, cache, std::array{q.scalar_type(), ScalarType::Byte});
  const bool is_v4 = q.sizes().back() == kSparseValueDim;
  const int64_t key_bytes = is_v4 ? kV4KeyBytes : kV32KeyBytes;
  const int64_t width = has_bytes ? key_bytes : q.sizes().back();
  if (cache.sizes().back() != width) {
    reject_shape(name, cache, "in ", dtype_text(cache.scalar_type()), " its last axis must be ",
                 width);
  }
  if (!has_bytes) return ATTENTILE_KEYS_PLAIN;
  return is_v4 ? ATTENTILE_KEYS_584_BYTES : ATTENTILE_KEYS_656_BYTES;
}

attentile_input add_cache(Inputs& inputs, const char* name, const Tensor& cache, bool is_one_page) {
  const size_t token_axis = is_one_page ? 0 : 1;
  const int64_t token_stride = cache.strides()[token_axis];
  if (cache.numel() > 0 && cache.strides().back() != 1) {
    reject(name, " has strides ", sizes_text(cache.strides()),
           "; a cache is never copied, so its last axis must be contiguous");
  }
  if (cache.numel() > 0 && cache.sizes().back() == kV4KeyBytes && cache.dim() > 2 &&
      cache.size(1) > 1 && token_stride != kV4KeyBytes) {
    reject(name, " has strides ", sizes_text(cache.strides()),
           "; in the 584-byte format each page must be contiguous");
  }
  return {inputs.keep(Operand(cache)).data, {cache.stride(0), token_stride, 0}};
}

attentile_input add_lists(Inputs& inputs, const Tensor& lists) {
  const bool is_wide = lists.scalar_type() == ScalarType::Long;
  const Operand rows = is_wide ? Operand(saturate_lengths(lists)) : Operand(lists);
  const attentile_input input = inputs.add_input(rows, {ScalarType::Int, rows.size(Operand::kRow)});
  return {input.data, {input.strides.token, input.strides.head, 0}};
}

void check_lists(const char* name, const Tensor& indices, const Tensor& q) {
  const Sizes tokens = q.sizes().first(q.dim() - 2);
  check_device(name, indices, q.device());
  check_dtype(name, indices, kLengthTypes);
  if (indices.dim() != q.dim() - 1 ||
      !std::ranges::equal(indices.sizes().first(tokens.size()), tokens)) {
    reject_shape(name, indices, "it must be a list for each of q's ", sizes_text(tokens),
                 " tokens");
  }
}

void check_sinks(const std::optional<Tensor>& sinks, const Tensor& q) {
  if (!sinks) return;
  check_device("sinks", *sinks, q.device());
  check_dtype("sinks", *sinks, kInputTypes);
  check_shape("sinks", *sinks, "[heads]", q.sizes().last(2).first(1));
}

std::string SparseCall::explain() const {
  std::string text(attentile_plan_describe(plan_.get(), nullptr, 0), '\0');
  attentile_plan_describe(plan_.get(), text.data(), text.size() + 1);
  return text;
}

Tensor SparseCall::allocate_out() const {
  return allocate(out_sizes(), q_->scalar_type(), q_->device());
}

void SparseCall::check_like_out(const char* name, const Tensor& tensor) const {
  check_device(name, tensor, q_->device());
  check_dtype(name, tensor, std::array{q_->scalar_type()});
  check_shape(name, tensor, "q's with 512 channels", out_sizes());
}

void SparseCall::check_destinations(const Tensor& out,
                                    const std::optional<Tensor>& workspace) const {
  check_like_out("out", out);
  check_no_overlap("out", out);
  if (!workspace) return;
  check_device("workspace", *workspace, q_->device());
  check_dtype("workspace", *workspace, std::array{ScalarType::Byte});
  if (workspace->dim() != 1 || !workspace->is_contiguous()) {
    reject_shape("workspace", *workspace, "it must be a contiguous vector");
  }
}

Tensor SparseCall::allocate_statistic(bool wanted, bool tokens_first,
                                      attentile_output& described) const {
  if (!wanted) return allocate_absent(q_->device());
  const int64_t tokens = q_->sizes().last(3)[0];
  const int64_t heads = q_->sizes().last(3)[1];
  const std::array sizes{q_->size(0), tokens_first ? tokens : heads, tokens_first ? heads : tokens};
  Tensor statistic = allocate(Sizes(sizes).last(q_->dim() - 1), ScalarType::Float, q_->device());
  described = {statistic.mutable_data_ptr(),
               {tokens * heads, tokens_first ? heads : 1, tokens_first ? 1 : tokens}};
  return statistic;
}

RowFormat SparseCall::format(int64_t width) const {
  return {q_->scalar_type(), width, on_cpu_ ? 1 : kAlignment};
}

std::vector<int64_t> SparseCall::out_sizes() const {
  std::vector<int64_t> sizes(q_->sizes().begin(), q_->sizes().end());
  sizes.back() = kSparseValueDim;
  return sizes;
}

}  // namespace attentile::binding
