// The operators of NSA's mean pooling. The Python package adds their fake kernels and autograd.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "attentile/nsa.h"
#include "checks.h"
#include "inputs.h"
#include "runtime.h"
#include "stack.h"

namespace attentile::binding {
namespace {

using Optional = std::optional<Tensor>;

constexpr const char* kParameters =
    "SymInt length, SymInt stride, Tensor? cu_seqlens, Tensor? cu_entries, Tensor? seqlens, "
    "Tensor? page_table";

// In the order of kParameters.
struct Options {
  explicit Options(StackReader& reader)
      : length(reader.take<int64_t>()),
        stride(reader.take<int64_t>()),
        cu_seqlens(reader.take<Optional>()),
        cu_entries(reader.take<Optional>()),
        seqlens(reader.take<Optional>()),
        page_table(reader.take<Optional>()) {}

  int64_t length, stride;
  Optional cu_seqlens, cu_entries, seqlens, page_table;
  Optional entry_page_table;
  int64_t new_tokens = -1;
};

// One call, of either pass. These plans take less time to make than to look up.
class CompressCall {
 public:
  // Only the shapes and types of `x` and `entries` are read here.
  CompressCall(const Options& options, const Tensor& x, const Tensor& entries)
      : inputs_(x.device()) {
    describe(options, x, entries);
    attentile_plan* made = nullptr;
    check(attentile_nsa_compress_plan(&problem_, &made));
    plan_.reset(made);
    attentile_nsa_compress_tensors_init(&tensors_, sizeof(tensors_));
    tensors_.cu_seqlens = inputs_.add_lengths(options.cu_seqlens);
    tensors_.cu_entries = inputs_.add_lengths(options.cu_entries);
    tensors_.seqlens = inputs_.add_lengths(options.seqlens);
    tensors_.page_table = inputs_.add_indices(options.page_table);
    tensors_.entry_page_table = inputs_.add_indices(options.entry_page_table);
    const bool is_trusted =
        !options.cu_seqlens && !options.seqlens && !options.page_table && options.new_tokens < 0;
    if (problem_.backend != ATTENTILE_BACKEND_CPU && !is_trusted) {
      tensors_.error_flag = error_flag(problem_.device);
    }
  }

  void run(const Tensor& x, const Tensor& entries) {
    entries.mutable_data_ptr();  // gives a copy-on-write tensor memory of its own
    const Operand target(entries);
    tensors_.x = add_rows(x);
    tensors_.entries = {target.data(), target.strides()};
    if (!target.has_contiguous_rows()) {
      reject("out has strides ", sizes_text(entries.strides()),
             "; its last axis must be contiguous");
    }
    const attentile_stream stream = current_stream(problem_.device);
    check(attentile_nsa_compress_run(plan_.get(), &tensors_, &stream));
  }

  void run_backward(const Tensor& d_x, const Tensor& d_entries) {
    attentile_nsa_compress_gradients gradients;
    attentile_nsa_compress_gradients_init(&gradients, sizeof(gradients));
    gradients.d_entries = add_rows(d_entries);
    gradients.d_x = {d_x.mutable_data_ptr(), Operand(d_x).strides()};
    const attentile_stream stream = current_stream(problem_.device);
    check(attentile_nsa_compress_backward_run(plan_.get(), &tensors_, &gradients, &stream));
  }

 private:
  attentile_input add_rows(const Tensor& rows) {
    return inputs_.add_input(Operand(rows), {rows.scalar_type(), problem_.dim});
  }

  void check_vector(const char* name, const Optional& vector, const char* axes,
                    int64_t size) const {
    if (!vector) return;
    check_device(name, *vector, problem_.device, "x");
    check_dtype(name, *vector, kLengthTypes);
    check_shape(name, *vector, axes, std::array{size});
  }

  // Returns a sequence's room.
  int64_t describe_pool(const Tensor& pool, const Tensor& table, int64_t& pages,
                        int64_t& page_size) const {
    check_device("a page table", table, problem_.device, "x");
    if (pool.dim() != 4 || pool.size(1) == 0) {
      reject_shape("a paged tensor", pool, "it must be [pages, page_size, heads, head_dim]");
    }
    pages = pool.size(0);
    page_size = pool.size(1);
    return check_page_table(table, problem_.batch, page_size);
  }

  void describe(const Options& options, const Tensor& x, const Tensor& entries) {
    attentile_nsa_compress_problem_init(&problem_, sizeof(problem_));
    problem_.device = x.device();
    check_dtype("x", x, kInputTypes);
    problem_.dtype = api_dtype(x.scalar_type());
    problem_.batch = count_sequences("x", x, "cu_seqlens", options.cu_seqlens);
    problem_.tokens = x.sizes().last(3)[0];
    problem_.heads = x.sizes().last(3)[1];
    problem_.dim = x.sizes().back();
    if (const Optional& table = options.page_table) {
      problem_.batch = table->dim() > 0 ? table->size(0) : 0;
      problem_.tokens = describe_pool(x, *table, problem_.pages, problem_.page_size);
    }
    describe_entries(options, entries, x.scalar_type());
    check_vector("cu_seqlens", options.cu_seqlens, "[batch + 1]", problem_.batch + 1);
    check_vector("cu_entries", options.cu_entries, "[batch + 1]", problem_.batch + 1);
    check_vector("seqlens", options.seqlens, "[batch]", problem_.batch);
    problem_.length = options.length;
    problem_.stride = options.stride;
    problem_.new_tokens = options.new_tokens;
    if (problem_.device == ATTENTILE_DEVICE_CPU) {
      problem_.cpu_threads = static_cast<int32_t>(torch::stable::get_num_threads());
    }
    check(attentile_select_backend(ATTENTILE_BACKEND_AUTO, problem_.device, &problem_.backend));
  }

  void describe_entries(const Options& options, const Tensor& entries, ScalarType dtype) {
    check_device("out", entries, problem_.device, "x");
    check_dtype("out", entries, std::array{dtype});
    const int64_t batch = count_sequences("out", entries, "cu_entries", options.cu_entries);
    const Sizes sizes = entries.sizes().last(3);
    if (sizes[1] != problem_.heads || sizes[2] != problem_.dim ||
        (batch != problem_.batch && !options.entry_page_table)) {
      reject_shape("out", entries, "it must have x's ", problem_.batch, " sequences, ",
                   problem_.heads, " heads and ", problem_.dim, " channels");
    }
    problem_.entries = sizes[0];
    if (const Optional& table = options.entry_page_table) {
      problem_.entries =
          describe_pool(entries, *table, problem_.entry_pages, problem_.entry_page_size);
    }
  }

  Inputs inputs_;
  attentile_nsa_compress_problem problem_{};
  attentile_nsa_compress_tensors tensors_{};
  std::unique_ptr<attentile_plan, decltype(&attentile_plan_destroy)> plan_{nullptr,
                                                                           attentile_plan_destroy};
};

// Like `other`, but with so many tokens or entries, and as many sequences as any table has.
Tensor allocate_side(const Tensor& other, int64_t rows, const Options& options) {
  count_sequences("x", other, "cu_seqlens", options.cu_seqlens);
  std::vector<int64_t> sizes(other.sizes().begin(), other.sizes().end());
  sizes[sizes.size() - 3] = rows;
  if (options.page_table && options.page_table->dim() > 0) sizes[0] = options.page_table->size(0);
  return allocate(sizes, other.scalar_type(), other.device());
}

void compress(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  StackReader reader(stack);
  const auto x = reader.take<Tensor>();
  const auto rows = reader.take<int64_t>();
  const Options options(reader);
  Tensor entries = allocate_side(x, rows, options);
  CompressCall(options, x, entries).run(x, entries);
  stack[0] = boxed(std::move(entries));
}

void compress_into(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  StackReader reader(stack);
  const auto entries = reader.take<Tensor>();
  auto table = reader.take<Optional>();
  const auto new_tokens = reader.take<int64_t>();
  const auto x = reader.take<Tensor>();
  Options options(reader);
  options.entry_page_table = std::move(table);
  options.new_tokens = new_tokens;
  check_no_overlap("out", entries);
  CompressCall(options, x, entries).run(x, entries);
}

void compress_backward(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  StackReader reader(stack);
  const auto d_entries = reader.take<Tensor>();
  const auto tokens = reader.take<int64_t>();
  const Options options(reader);
  Tensor d_x = allocate_side(d_entries, tokens, options);
  CompressCall(options, d_x, d_entries).run_backward(d_x, d_entries);
  stack[0] = boxed(std::move(d_x));
}

void implement_on_device(abi::StableLibrary& library) {
  library.impl("nsa_compress", compress);
  library.impl("nsa_compress_into", compress_into);
  library.impl("nsa_compress_backward", compress_backward);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(attentile, library) {
  const std::string parameters = kParameters;
  library.def(("nsa_compress(Tensor x, SymInt entries, " + parameters + ") -> Tensor").c_str());
  library.def(("nsa_compress_into(Tensor(a!) out, Tensor? out_page_table, SymInt new_tokens, "
               "Tensor x, " +
               parameters + ") -> ()")
                  .c_str());
  library.def(
      ("nsa_compress_backward(Tensor d_entries, SymInt tokens, " + parameters + ") -> Tensor")
          .c_str());
}

STABLE_TORCH_LIBRARY_IMPL(attentile, CPU, library) { implement_on_device(library); }

STABLE_TORCH_LIBRARY_IMPL(attentile, CUDA, library) { implement_on_device(library); }

}  // namespace attentile::binding
