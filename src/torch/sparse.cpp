// The operators of sparse attention. The Python package adds their fake kernels.
#include "attentile/sparse.h"

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "sparse_backward.h"
#include "sparse_call.h"

namespace attentile::binding {
namespace {

using Problem = attentile_sparse_attention_problem;

constexpr const char* kParameters =
    "Tensor q, Tensor cache, Tensor indices, Tensor? lengths, Tensor? sinks, float? scale, "
    "int num_splits, int sm_margin, bool return_lse, bool as_flash_mla, Tensor? extra_cache, "
    "Tensor? extra_indices, Tensor? extra_lengths, bool deterministic";

// In the order of kParameters.
struct Arguments {
  explicit Arguments(StackReader& reader)
      : q(reader.take<Tensor>()),
        cache(reader.take<Tensor>()),
        indices(reader.take<Tensor>()),
        lengths(reader.take<std::optional<Tensor>>()),
        sinks(reader.take<std::optional<Tensor>>()),
        scale(reader.take<std::optional<double>>()),
        num_splits(reader.take<int64_t>()),
        sm_margin(reader.take<int64_t>()),
        return_lse(reader.take<bool>()),
        as_flash_mla(reader.take<bool>()),
        extra_cache(reader.take<std::optional<Tensor>>()),
        extra_indices(reader.take<std::optional<Tensor>>()),
        extra_lengths(reader.take<std::optional<Tensor>>()),
        deterministic(reader.take<bool>()) {}

  Tensor q, cache, indices;
  std::optional<Tensor> lengths, sinks;
  std::optional<double> scale;
  int64_t num_splits, sm_margin;
  bool return_lse;
  bool as_flash_mla;  // its LSE, and for a packed q also its layout and its largest logits
  std::optional<Tensor> extra_cache, extra_indices, extra_lengths;
  bool deterministic;
};

// One list of keys, with the names that its caller knows.
struct List {
  const char* cache_name;
  const char* indices_name;
  const char* lengths_name;
  const Tensor* cache;
  const Tensor* indices;
  const std::optional<Tensor>* lengths;

  attentile_key_format describe(const Tensor& q, attentile_key_list_shape& shape) const {
    const Sizes sizes = cache->sizes();
    if (sizes.size() < 2 || sizes.size() > 4 || (sizes.size() == 4 && sizes[2] != 1)) {
      reject_shape(cache_name, *cache,
                   "it must be [slots, width], [pages, page_size, width] or "
                   "[pages, page_size, 1, width]");
    }
    const attentile_key_format format = key_format_of(cache_name, *cache, q);
    check_lists(indices_name, *indices, q);
    if (*lengths) check_lengths(**lengths, q);
    const int64_t page_size = sizes.size() == 2 ? 1 : sizes[1];
    shape = {page_size > 0 ? sizes[0] : 0, std::max<int64_t>(page_size, 1),
             indices->sizes().back()};
    return format;
  }

  void check_lengths(const Tensor& given, const Tensor& q) const {
    const Sizes tokens = q.sizes().first(q.dim() - 2);
    check_device(lengths_name, given, q.device());
    check_dtype(lengths_name, given, kLengthTypes);
    if (std::ranges::equal(given.sizes(), tokens.first(1))) return;
    check_shape(lengths_name, given, q.dim() == 3 ? "[tokens]" : "[batch] or [batch, tokens]",
                tokens);
  }

  attentile_key_list add(Inputs& inputs, const Problem& problem) const {
    attentile_key_list keys{};
    keys.cache = add_cache(inputs, cache_name, *cache, false);
    keys.indices = add_lists(inputs, *indices);
    if (const auto& given = *lengths) {
      const bool is_packed = indices->dim() == 2;
      const bool by_token = is_packed || given->dim() == 2;
      const Operand::Axes sizes{1, problem.batch, problem.tokens, 1};
      const Operand::Axes strides{0, is_packed ? 0 : given->stride(0),
                                  by_token ? given->strides().back() : 0, 1};
      keys.lengths = add_lists(inputs, view_as(*given, sizes, strides));
    }
    return keys;
  }
};

class ListedCall : public SparseCall {
 public:
  explicit ListedCall(StackReader& reader, Pass pass = Pass::kForward) : arguments_(reader) {
    const Tensor& q = arguments_.q;
    attentile_sparse_attention_problem_init(&problem_, sizeof(problem_));
    describe_queries(arguments_, problem_);
    problem_.head_dim = q.sizes().back();
    problem_.key_format = list().describe(q, problem_.keys);
    if (const auto extra = extra_list();
        extra && extra->describe(q, problem_.extra_keys) != problem_.key_format) {
      reject(extra->cache_name, " has dtype ", dtype_text(extra->cache->scalar_type()),
             "; it must have the format of the first cache");
    }
    problem_.flash_mla_lse = static_cast<int32_t>(arguments_.as_flash_mla);
    problem_.deterministic = static_cast<int32_t>(arguments_.deterministic);
    make_plan(pass == Pass::kForward ? attentile_sparse_attention_plan
                                     : attentile_sparse_attention_backward_plan,
              problem_, q);
  }

  // Leaves the LSE and the largest logits in `results`.
  void run(const Tensor& out, const std::optional<Tensor>& workspace, StableIValue* results) const {
    Inputs inputs(problem_.device);
    attentile_sparse_attention_tensors tensors = add_keys(inputs);
    const bool tokens_first = arguments_.as_flash_mla && arguments_.q.dim() == 3;
    Tensor lse = allocate_statistic(arguments_.return_lse, tokens_first, tensors.lse);
    Tensor max_logits = allocate_statistic(tokens_first, tokens_first, tensors.max_logits);
    launch(attentile_sparse_attention_run, inputs, tensors, arguments_.sinks, out, workspace);
    results[0] = boxed(std::move(lse));
    results[1] = boxed(std::move(max_logits));
  }

  void differentiate(const SparseBackward& backward, StableIValue* results) const {
    Inputs inputs(problem_.device);
    attentile_sparse_attention_tensors tensors = add_keys(inputs);
    attentile_sparse_attention_gradients gradients;
    attentile_sparse_attention_gradients_init(&gradients, sizeof(gradients));
    Tensor d_cache = SparseBackward::allocate_gradient(arguments_.cache, false, problem_.device,
                                                       gradients.d_cache);
    Tensor d_extra_cache = SparseBackward::allocate_gradient(
        arguments_.extra_cache, false, problem_.device, gradients.d_extra_cache);
    backward.launch(attentile_sparse_attention_backward_run, *this, inputs, tensors, gradients,
                    arguments_.q, arguments_.sinks, results);
    results[1] = boxed(std::move(d_cache));
    results[2] = boxed(std::move(d_extra_cache));
  }

 private:
  attentile_sparse_attention_tensors add_keys(Inputs& inputs) const {
    attentile_sparse_attention_tensors tensors;
    attentile_sparse_attention_tensors_init(&tensors, sizeof(tensors));
    tensors.keys = list().add(inputs, problem_);
    if (const auto extra = extra_list()) tensors.extra_keys = extra->add(inputs, problem_);
    return tensors;
  }

  List list() const {
    const Arguments& given = arguments_;
    return {"cache", "indices", "lengths", &given.cache, &given.indices, &given.lengths};
  }

  // Only FlashMLA's functions have one.
  std::optional<List> extra_list() const {
    const Arguments& given = arguments_;
    if (!given.extra_cache || !given.extra_indices) return std::nullopt;
    return List{"extra_k_cache",     "extra_indices_in_kvcache", "extra_topk_length",
                &*given.extra_cache, &*given.extra_indices,      &given.extra_lengths};
  }

  Arguments arguments_;
  Problem problem_{};
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(attentile, library) {
  const std::string parameters = kParameters;
  library.def(("sparse_attention(" + parameters + ") -> (Tensor, Tensor, Tensor)").c_str());
  library.def(("sparse_attention_out(Tensor(a!) out, Tensor(b!)? workspace, " + parameters +
               ") -> (Tensor, Tensor)")
                  .c_str());
  library.def(("explain_sparse_attention(" + parameters + ") -> (str, int)").c_str());
  library.def(SparseBackward::schema("sparse_attention", parameters).c_str());
}

STABLE_TORCH_LIBRARY_IMPL(attentile, CPU, library) {
  implement_sparse_call<ListedCall>(library, "sparse_attention");
  implement_sparse_backward<ListedCall>(library, "sparse_attention");
}

STABLE_TORCH_LIBRARY_IMPL(attentile, CUDA, library) {
  implement_sparse_call<ListedCall>(library, "sparse_attention");
  implement_sparse_backward<ListedCall>(library, "sparse_attention");
}

}  // namespace attentile::binding
