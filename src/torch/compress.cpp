// The operators of V4's compressor: v4_compress returns entries, v4_compress_into writes them to a
// cache, and v4_compress_backward. The Python package adds autograd and the fake kernels.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "attentile/v4_compress.h"
#include "checks.h"
#include "elementwise.h"
#include "inputs.h"
#include "stack.h"
#include "token_rows.h"

namespace attentile::binding {
namespace {

// Every schema ends with these, in the order of Arguments.
constexpr const char* kParameters =
    "Tensor content, Tensor gate, Tensor position_bias, Tensor? norm_weight, Tensor rotary_table, "
    "Tensor? cu_seqlens, float norm_eps";

struct Arguments {
  Tensor content, gate, position_bias;
  Optional norm_weight;
  Tensor rotary_table;
  Optional cu_seqlens;
  double norm_eps;
};

Arguments take_arguments(StackReader& reader) {
  return {.content = reader.take<Tensor>(),
          .gate = reader.take<Tensor>(),
          .position_bias = reader.take<Tensor>(),
          .norm_weight = reader.take<Optional>(),
          .rotary_table = reader.take<Tensor>(),
          .cu_seqlens = reader.take<Optional>(),
          .norm_eps = reader.take<double>()};
}

// Of [batch, tokens, width], or of [tokens, width].
template <class Rows>
Rows by_sequence(const Rows& rows) {
  return {rows.data, {rows.strides.token, rows.strides.head, 0}};
}

attentile_output output_of(const Tensor& tensor) {
  const Operand rows = writable(tensor);
  return by_sequence(attentile_output{rows.data(), rows.strides()});
}

class CompressCall {
 public:
  explicit CompressCall(StackReader& reader)
      : given_(take_arguments(reader)),
        check_("content", given_.content, given_.cu_seqlens ? 2 : 3,
               "[batch, tokens, width] without cu_seqlens, and [tokens, width] with it"),
        inputs_(given_.content.device()) {
    attentile_v4_compress_problem_init(&problem_, sizeof(problem_));
    attentile_v4_compress_tensors_init(&tensors_, sizeof(tensors_));
    describe_tokens();
    describe_parameters();
    tensors_.content = by_sequence(add_rows(inputs_, Operand(given_.content)));
    tensors_.gate = by_sequence(add_rows(inputs_, Operand(given_.gate)));
    tensors_.position_bias = add_bias();
    if (given_.norm_weight) {
      tensors_.norm_weight = add_rows(inputs_, Operand(*given_.norm_weight)).data;
    }
    tensors_.rotary_table = by_token(add_rows(inputs_, Operand(given_.rotary_table)));
    tensors_.cu_seqlens = inputs_.add_lengths(given_.cu_seqlens);
    tensors_.error_flag = error_flag(problem_.device);
  }

  Tensor return_entries(ScalarType dtype) {
    describe_entries(dtype);
    Tensor entries = allocate(entry_sizes(), dtype, problem_.device);
    if (given_.cu_seqlens) {
      torch::stable::Tensor rows = entries.stable();
      torch::stable::zero_(rows);
    }
    tensors_.cache = output_of(entries);
    run();
    return entries;
  }

  void add_pages(const Tensor& cache, const Optional& page_table) {
    const int64_t width = check_cache(cache);
    const bool is_index = problem_.head_dim == kIndexDim;
    const int64_t token_bytes = is_index ? kIndexTokenBytes : kV4TokenBytes;
    if (width == token_bytes) {
      check_whole_pages(cache, check_);
      problem_.format = is_index ? ATTENTILE_WRITE_INDEXER : ATTENTILE_WRITE_V4_584_BYTES;
    } else if (width == problem_.head_dim) {
      check_.kind("cache", cache, kInputTypes);
      problem_.out_dtype = api_dtype(cache.scalar_type());
    } else {
      reject_shape("cache", cache, "its last axis must be ", problem_.head_dim, " numbers, or ",
                   token_bytes, " bytes");
    }
    problem_.pages = cache.size(0);
    problem_.page_size = cache.size(1);
    if (page_table) {
      check_device("page_table", *page_table, problem_.device, "content");
      check_page_table(*page_table, problem_.batch, problem_.page_size);
      problem_.paged = 1;
      problem_.pages_per_sequence = page_table->size(1);
      tensors_.page_table = inputs_.add_indices(page_table);
    }
    tensors_.cache = {writable(cache).data(), {cache.stride(0), cache.stride(1), 0}};
  }

  void add_state(const Tensor& state, const Optional& past_seqlens, const Optional& rows) {
    const int64_t members = problem_.ratio == 4 ? 8 : problem_.ratio;
    check_.kind("state", state, std::array{check_.dtype()});
    if (state.dim() != 4 || state.size(1) < members || state.size(2) != 2 ||
        state.size(3) != width()) {
      reject_shape("state", state, "it must be [rows, ", members, " or more, 2, ", width(), "]");
    }
    if (state.stride(3) != 1) {
      reject("state has strides ", sizes_text(state.strides()),
             "; it is never copied, so its last axis must be contiguous");
    }
    problem_.state_row_count = state.size(0);
    problem_.state_tokens = state.size(1);
    tensors_.past_seqlens = add_sequence_numbers("past_seqlens", past_seqlens);
    tensors_.state_rows = add_sequence_numbers("state_rows", rows);
    tensors_.state = {writable(state).data(), {state.stride(0), state.stride(1), state.stride(2)}};
  }

  // Engines keep caches and states in the pages of one pool, so those two may interleave.
  void check_apart(const Tensor& cache, const Optional& state) const {
    if (inputs_.may_overlap_inputs(Operand(cache))) {
      reject("cache overlaps an input; it needs memory of its own");
    }
    if (state && inputs_.may_overlap_inputs(Operand(*state))) {
      reject("state overlaps an input; it needs memory of its own");
    }
  }

  void run() const {
    plan_and_run(attentile_v4_compress_plan, attentile_v4_compress_run, problem_, tensors_);
  }

  // Leaves the gradients of content, gate, position_bias and norm_weight in `results`.
  void run_backward(const Tensor& d_entries, StableIValue* results) {
    check_.kind("d_entries", d_entries, kInputTypes);
    describe_entries(d_entries.scalar_type());
    check_shape("d_entries", d_entries, "like the entries", entry_sizes());
    const int32_t device = problem_.device;
    Tensor d_content = allocate(given_.content.sizes(), check_.dtype(), device);
    Tensor d_gate = allocate(given_.content.sizes(), check_.dtype(), device);
    Tensor d_bias = allocate(given_.position_bias.sizes(), ScalarType::Float, device);
    Tensor d_gains = given_.norm_weight
                         ? allocate(given_.norm_weight->sizes(), ScalarType::Float, device)
                         : allocate_absent(device);
    attentile_v4_compress_gradients gradients;
    attentile_v4_compress_gradients_init(&gradients, sizeof(gradients));
    gradients.d_entries = by_sequence(add_rows(inputs_, Operand(d_entries)));
    gradients.d_content = output_of(d_content);
    gradients.d_gate = output_of(d_gate);
    gradients.d_position_bias = static_cast<float*>(d_bias.mutable_data_ptr());
    if (given_.norm_weight) {
      gradients.d_norm_weight = static_cast<float*>(d_gains.mutable_data_ptr());
    }

    const auto plan = make_plan(attentile_v4_compress_backward_plan, problem_);
    const size_t bytes = attentile_v4_compress_backward_workspace_bytes(plan.get());
    const Tensor workspace =
        allocate(std::array{static_cast<int64_t>(bytes)}, ScalarType::Byte, device);
    const attentile_stream stream = current_stream(device);
    check(attentile_v4_compress_backward_run(plan.get(), &tensors_, &gradients,
                                             workspace.mutable_data_ptr(), bytes, &stream));
    results[0] = boxed(std::move(d_content));
    results[1] = boxed(std::move(d_gate));
    results[2] = boxed(std::move(d_bias));
    results[3] = boxed(std::move(d_gains));
  }

 private:
  int64_t width() const { return given_.content.sizes().back(); }

  void describe_tokens() {
    const Tensor& content = given_.content;
    problem_.device = content.device();
    problem_.dtype = api_dtype(check_.dtype());
    problem_.batch = content.size(0);
    problem_.tokens = content.size(content.dim() - 2);
    check_.kind("gate", given_.gate, std::array{check_.dtype()});
    check_shape("gate", given_.gate, "content's", content.sizes());
    if (!given_.cu_seqlens) return;
    const Tensor& starts = *given_.cu_seqlens;
    check_.kind("cu_seqlens", starts, kLengthTypes);
    if (starts.dim() != 1 || starts.size(0) == 0) {
      reject_shape("cu_seqlens", starts, "it must be [batch + 1]");
    }
    problem_.packed = 1;
    problem_.batch = starts.size(0) - 1;
  }

  void describe_parameters() {
    const Tensor& bias = given_.position_bias;
    check_.kind("position_bias", bias, kInputTypes);
    if (bias.dim() != 2 || (bias.size(0) != 4 && bias.size(0) != 128) || bias.size(1) != width()) {
      reject_shape("position_bias", bias, "it must be [ratio, ", width(),
                   "], with a ratio of 4 or 128");
    }
    problem_.ratio = bias.size(0);
    const int64_t halves = problem_.ratio == 4 ? 2 : 1;
    if (width() != halves * kV4Dim && width() != halves * kIndexDim) {
      reject_shape("content", given_.content, "with a ratio of ", problem_.ratio,
                   " its last axis must be ", halves * kV4Dim, " or ", halves * kIndexDim);
    }
    problem_.head_dim = width() / halves;
    problem_.norm_eps = static_cast<float>(given_.norm_eps);
    if (given_.norm_weight) {
      check_.rows("norm_weight", *given_.norm_weight, kInputTypes, "[channels]",
                  {problem_.head_dim});
      problem_.norm_dtype = api_dtype(given_.norm_weight->scalar_type());
    }
    const Tensor& table = given_.rotary_table;
    check_table_shape("rotary_table", table);
    check_.kind("rotary_table", table, kInputTypes);
    problem_.rotary_dtype = api_dtype(table.scalar_type());
    problem_.rotary_tokens = table.size(0);
  }

  void describe_entries(ScalarType dtype) {
    problem_.out_dtype = api_dtype(dtype);
    problem_.packed_entries = problem_.packed;
    problem_.pages = problem_.packed != 0 ? 1 : problem_.batch;
    problem_.page_size = problem_.tokens / problem_.ratio;
    entry_sizes_ = {problem_.pages, problem_.page_size, problem_.head_dim};
  }

  Sizes entry_sizes() const { return Sizes(entry_sizes_).last(given_.content.dim()); }

  // The C API takes it without strides.
  const float* add_bias() {
    const Tensor& bias = given_.position_bias;
    const RowFormat format{ScalarType::Float, width(), kRowAlignment};
    Operand rows(bias);
    if (!bias.is_contiguous() || !rows.has_format(format)) {
      const Operand copy =
          Operand::allocate_rows({1, 1, problem_.ratio, width()}, format, problem_.device);
      copy.copy_from(rows);
      rows = copy;
    }
    return static_cast<const float*>(inputs_.keep(rows).data);
  }

  const int32_t* add_sequence_numbers(const char* name, const Optional& numbers) {
    if (numbers) check_.rows(name, *numbers, kLengthTypes, "[batch]", {problem_.batch});
    return inputs_.add_lengths(numbers);
  }

  Arguments given_;
  Checker check_;
  Inputs inputs_;
  attentile_v4_compress_problem problem_{};
  attentile_v4_compress_tensors tensors_{};
  std::array<int64_t, 3> entry_sizes_{};
};

void compress(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  StackReader reader(stack);
  const auto dtype = reader.take<ScalarType>();
  stack[0] = boxed(CompressCall(reader).return_entries(dtype));
}

void compress_into(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  StackReader reader(stack);
  const auto cache = reader.take<Tensor>();
  const auto state = reader.take<Optional>();
  const auto page_table = reader.take<Optional>();
  const auto past_seqlens = reader.take<Optional>();
  const auto state_rows = reader.take<Optional>();
  CompressCall call(reader);
  call.add_pages(cache, page_table);
  if (state) call.add_state(*state, past_seqlens, state_rows);
  call.check_apart(cache, state);
  call.run();
}

void compress_backward(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  StackReader reader(stack);
  const auto d_entries = reader.take<Tensor>();
  CompressCall(reader).run_backward(d_entries, stack);
}

void implement_on_device(abi::StableLibrary& library) {
  library.impl("v4_compress", compress);
  library.impl("v4_compress_into", compress_into);
  library.impl("v4_compress_backward", compress_backward);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(attentile, library) {
  const std::string parameters = kParameters;
  library.def(("v4_compress(ScalarType out_dtype, " + parameters + ") -> Tensor").c_str());
  library.def(("v4_compress_into(Tensor(a!) cache, Tensor(b!)? state, Tensor? page_table, "
               "Tensor? past_seqlens, Tensor? state_rows, " +
               parameters + ") -> ()")
                  .c_str());
  library.def(("v4_compress_backward(Tensor d_entries, " + parameters +
               ") -> (Tensor, Tensor, Tensor, Tensor)")
                  .c_str());
}

STABLE_TORCH_LIBRARY_IMPL(attentile, CPU, library) { implement_on_device(library); }

STABLE_TORCH_LIBRARY_IMPL(attentile, CUDA, library) { implement_on_device(library); }

}  // namespace attentile::binding
