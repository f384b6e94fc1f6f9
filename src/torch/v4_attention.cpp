// The operators of DeepSeek-V4's attention. The Python package adds their fake kernels.
#include "attentile/v4_attention.h"

#include <torch/csrc/stable/library.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "sparse_backward.h"
#include "sparse_call.h"

namespace attentile::binding {
namespace {

using Problem = attentile_v4_attention_problem;
using Optional = std::optional<Tensor>;

constexpr int64_t kRopeDim = 64;

constexpr const char* kParameters =
    "Tensor q, Tensor kv, Tensor? compressed, Tensor? sinks, Tensor? indices, "
    "Tensor? rotary_table, Tensor? seqlens_k, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
    "Tensor? cu_seqlens_compressed, Tensor? page_table, Tensor? compressed_page_table, int ratio, "
    "int window, SymInt k_offset, bool slots, float? scale, int num_splits, int sm_margin, "
    "bool return_lse, bool deterministic";

// In the order of kParameters.
struct Arguments {
  Tensor q, kv;
  Optional compressed, sinks, indices, rotary_table, seqlens_k;
  Optional cu_seqlens_q, cu_seqlens_k, cu_seqlens_compressed, page_table, compressed_page_table;
  int64_t ratio, window, k_offset;
  bool slots;
  std::optional<double> scale;
  int64_t num_splits, sm_margin;
  bool return_lse, deterministic;
};

Arguments read_arguments(StackReader& reader) {
  return {.q = reader.take<Tensor>(),
          .kv = reader.take<Tensor>(),
          .compressed = reader.take<Optional>(),
          .sinks = reader.take<Optional>(),
          .indices = reader.take<Optional>(),
          .rotary_table = reader.take<Optional>(),
          .seqlens_k = reader.take<Optional>(),
          .cu_seqlens_q = reader.take<Optional>(),
          .cu_seqlens_k = reader.take<Optional>(),
          .cu_seqlens_compressed = reader.take<Optional>(),
          .page_table = reader.take<Optional>(),
          .compressed_page_table = reader.take<Optional>(),
          .ratio = reader.take<int64_t>(),
          .window = reader.take<int64_t>(),
          .k_offset = reader.take<int64_t>(),
          .slots = reader.take<bool>(),
          .scale = reader.take<std::optional<double>>(),
          .num_splits = reader.take<int64_t>(),
          .sm_margin = reader.take<int64_t>(),
          .return_lse = reader.take<bool>(),
          .deterministic = reader.take<bool>()};
}

void check_counts(const char* name, const Optional& counts, const Tensor& q, const char* axes,
                  int64_t size) {
  if (!counts) return;
  check_device(name, *counts, q.device());
  check_dtype(name, *counts, kLengthTypes);
  check_shape(name, *counts, axes, std::array{size});
}

// One of the two caches, with the arguments that say where its sequences lie.
struct Entries {
  const char* name;
  const char* table_name;
  const char* starts_name;
  const Tensor* cache;
  const Optional* table;
  const Optional* starts;
  bool is_pool;

  attentile_entry_layout layout() const {
    if (*table && *starts) reject(table_name, " and ", starts_name, " cannot both be given");
    if (is_pool && (*table || *starts)) {
      reject(*table ? table_name : starts_name, " must be None with slots, which need neither");
    }
    if (is_pool) return ATTENTILE_ENTRIES_SLOTS;
    if (*table) return ATTENTILE_ENTRIES_PAGED;
    return *starts ? ATTENTILE_ENTRIES_PACKED : ATTENTILE_ENTRIES_BATCHED;
  }

  attentile_key_format describe(const Tensor& q, int64_t batch,
                                attentile_entries_shape& shape) const {
    shape.layout = layout();
    const Sizes sizes = cache->sizes();
    const size_t rank = *starts ? 2 : 3;
    const bool has_rank =
        sizes.size() == rank || (sizes.size() == rank + 1 && sizes[rank - 1] == 1);
    if (!has_rank || (shape.layout == ATTENTILE_ENTRIES_BATCHED && sizes[0] != batch)) {
      reject_shape(name, *cache, "it must be [", batch, ", entries, width], or with ", table_name,
                   " [pages, page_size, width], or with ", starts_name, " [entries, width]");
    }
    const attentile_key_format format = key_format_of(name, *cache, q);
    if (*starts && format != ATTENTILE_KEYS_PLAIN) {
      reject(name, " has the 584-byte format, which has pages; ", starts_name, " must be None");
    }
    shape.pages = *starts ? 1 : sizes[0];
    shape.page_size = sizes[rank - 2];
    check_counts(starts_name, *starts, q, "[batch + 1]", batch + 1);
    if (const Optional& pages = *table) {
      check_device(table_name, *pages, q.device());
      check_dtype(table_name, *pages, kLengthTypes);
      if (pages->dim() != 2 || pages->size(0) != batch) {
        reject_shape(table_name, *pages, "it must be [", batch, ", pages_per_sequence]");
      }
      shape.pages_per_sequence = pages->size(1);
    }
    return format;
  }

  attentile_entries add(Inputs& inputs) const {
    return {add_cache(inputs, name, *cache, starts->has_value()), inputs.add_indices(*table),
            inputs.add_lengths(*starts)};
  }
};

class V4Call : public SparseCall {
 public:
  explicit V4Call(StackReader& reader, Pass pass = Pass::kForward)
      : given_(read_arguments(reader)) {
    attentile_v4_attention_problem_init(&problem_, sizeof(problem_));
    describe_queries(given_, problem_);
    describe_sequences();
    problem_.key_format = window().describe(given_.q, problem_.batch, problem_.kv);
    describe_compressed();
    describe_rotation();
    problem_.window = given_.window;
    problem_.k_offset = given_.k_offset;
    problem_.deterministic = static_cast<int32_t>(given_.deterministic);
    make_plan(
        pass == Pass::kForward ? attentile_v4_attention_plan : attentile_v4_attention_backward_plan,
        problem_, given_.q);
  }

  // Leaves the LSE in `results`.
  void run(const Tensor& out, const Optional& workspace, StableIValue* results) const {
    Inputs inputs(problem_.device);
    attentile_v4_attention_tensors tensors = add_keys(inputs);
    Tensor lse = allocate_statistic(given_.return_lse, false, tensors.lse);
    launch(attentile_v4_attention_run, inputs, tensors, given_.sinks, out, workspace);
    results[0] = boxed(std::move(lse));
  }

  void differentiate(const SparseBackward& backward, StableIValue* results) const {
    Inputs inputs(problem_.device);
    attentile_v4_attention_tensors tensors = add_keys(inputs);
    attentile_v4_attention_gradients gradients;
    attentile_v4_attention_gradients_init(&gradients, sizeof(gradients));
    Tensor d_kv = SparseBackward::allocate_gradient(given_.kv, given_.cu_seqlens_k.has_value(),
                                                    problem_.device, gradients.d_kv);
    Tensor d_compressed = SparseBackward::allocate_gradient(
        given_.compressed, given_.cu_seqlens_compressed.has_value(), problem_.device,
        gradients.d_compressed);
    backward.launch(attentile_v4_attention_backward_run, *this, inputs, tensors, gradients,
                    given_.q, given_.sinks, results);
    results[1] = boxed(std::move(d_kv));
    results[2] = boxed(std::move(d_compressed));
  }

 private:
  attentile_v4_attention_tensors add_keys(Inputs& inputs) const {
    attentile_v4_attention_tensors tensors;
    attentile_v4_attention_tensors_init(&tensors, sizeof(tensors));
    tensors.kv = window().add(inputs);
    if (const auto entries = compressed()) tensors.compressed = entries->add(inputs);
    if (given_.indices) tensors.indices = add_lists(inputs, *given_.indices);
    tensors.cu_seqlens_q = inputs.add_lengths(given_.cu_seqlens_q);
    tensors.seqlens_k = inputs.add_lengths(given_.seqlens_k);
    if (const Optional& table = given_.rotary_table) {
      const attentile_input rows = inputs.add_vectors(table, table->scalar_type());
      tensors.rotary_table = {rows.data, {0, rows.strides.batch, 0}};
    }
    tensors.error_flag = error_flag(problem_.device);
    return tensors;
  }

  Entries window() const {
    return {"kv",       "page_table",       "cu_seqlens_k",
            &given_.kv, &given_.page_table, &given_.cu_seqlens_k,
            false};
  }

  std::optional<Entries> compressed() const {
    if (!given_.compressed) return std::nullopt;
    return Entries{
        "compressed",        "compressed_page_table",       "cu_seqlens_compressed",
        &*given_.compressed, &given_.compressed_page_table, &given_.cu_seqlens_compressed,
        given_.slots};
  }

  void describe_sequences() {
    const Tensor& q = given_.q;
    if (q.sizes().back() != kSparseValueDim) reject_shape("q", q, "its last axis must be 512");
    problem_.batch = count_sequences("q", q, "cu_seqlens_q", given_.cu_seqlens_q);
    problem_.packed_q = static_cast<int32_t>(given_.cu_seqlens_q.has_value());
    check_counts("cu_seqlens_q", given_.cu_seqlens_q, q, "[batch + 1]", problem_.batch + 1);
    check_counts("seqlens_k", given_.seqlens_k, q, "[batch]", problem_.batch);
  }

  void describe_compressed() {
    const auto entries = compressed();
    if (given_.slots && !given_.indices) reject("slots must be False without indices");
    if (!entries) {
      const auto refuse = [](const char* name, bool is_given) {
        if (is_given) reject(name, " was given without compressed");
      };
      refuse("ratio", given_.ratio != 0);
      refuse("indices", given_.indices.has_value());
      refuse("compressed_page_table", given_.compressed_page_table.has_value());
      refuse("cu_seqlens_compressed", given_.cu_seqlens_compressed.has_value());
      return;
    }
    if (given_.ratio <= 0)
      reject("ratio is ", given_.ratio, "; with compressed it must be positive");
    problem_.ratio = given_.ratio;
    if (entries->describe(given_.q, problem_.batch, problem_.compressed) != problem_.key_format) {
      reject("compressed has dtype ", dtype_text(entries->cache->scalar_type()),
             "; it must have the format of kv");
    }
    if (!given_.indices) return;
    check_lists("indices", *given_.indices, given_.q);
    problem_.has_indices = 1;
    problem_.topk = given_.indices->sizes().back();
  }

  void describe_rotation() {
    if (!given_.rotary_table) return;
    const Tensor& table = *given_.rotary_table;
    check_device("rotary_table", table, problem_.device);
    check_dtype("rotary_table", table, std::array{ScalarType::Float, given_.q.scalar_type()});
    if (table.dim() != 2 || table.size(1) != kRopeDim) {
      reject_shape("rotary_table", table, "it must be [positions, 64]: 32 cosines, then 32 sines");
    }
    problem_.rotary_dtype = api_dtype(table.scalar_type());
    problem_.rotary_tokens = table.size(0);
  }

  Arguments given_;
  Problem problem_{};
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(attentile, library) {
  const std::string parameters = kParameters;
  library.def(("v4_attention(" + parameters + ") -> (Tensor, Tensor)").c_str());
  library.def(
      ("v4_attention_out(Tensor(a!) out, Tensor(b!)? workspace, " + parameters + ") -> Tensor")
          .c_str());
  library.def(("explain_v4_attention(" + parameters + ") -> (str, int)").c_str());
  library.def(SparseBackward::schema("v4_attention", parameters).c_str());
}

STABLE_TORCH_LIBRARY_IMPL(attentile, CPU, library) {
  implement_sparse_call<V4Call>(library, "v4_attention");
  implement_sparse_backward<V4Call>(library, "v4_attention");
}

STABLE_TORCH_LIBRARY_IMPL(attentile, CUDA, library) {
  implement_sparse_call<V4Call>(library, "v4_attention");
  implement_sparse_backward<V4Call>(library, "v4_attention");
}

}  // namespace attentile::binding
