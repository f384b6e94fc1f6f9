// The operators of sparse attention. The Python package adds their fake kernels.
#include "attentile/sparse.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "checks.h"
#include "inputs.h"
#include "runtime.h"
#include "stack.h"

namespace attentile::binding {
namespace {

using Problem = attentile_sparse_attention_problem;

constexpr int64_t kValueDim = 512;
constexpr int64_t kQuantisedKeyBytes = 656;
constexpr int64_t kAlignment = 16;  // of a workspace, and of rows on Hopper
constexpr std::array kByteTypes{ScalarType::Byte, ScalarType::Char, ScalarType::Float8_e4m3fn};

constexpr const char* kParameters =
    "Tensor q, Tensor cache, Tensor indices, Tensor? lengths, Tensor? sinks, float? scale, "
    "int num_splits, int sm_margin, bool return_lse, bool as_flash_mla";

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
        as_flash_mla(reader.take<bool>()) {}

  bool is_packed() const { return q.dim() == 3; }
  Sizes tokens() const { return q.sizes().first(q.dim() - 2); }

  Tensor q, cache, indices;
  std::optional<Tensor> lengths, sinks;
  std::optional<double> scale;
  int64_t num_splits, sm_margin;
  bool return_lse;
  bool as_flash_mla;  // its LSE, and for a packed q also its layout and its largest logits
};

int32_t small_count(const char* name, int64_t value) {
  if (!std::in_range<int32_t>(value)) reject(name, " is ", value, "; it must fit in 32 bits");
  return static_cast<int32_t>(value);
}

void describe_cache(const Tensor& cache, const Tensor& q, Problem& problem) {
  const Sizes sizes = cache.sizes();
  if (sizes.size() < 2 || sizes.size() > 4 || (sizes.size() == 4 && sizes[2] != 1)) {
    reject_shape("cache", cache,
                 "it must be [slots, width], [pages, page_size, width] or "
                 "[pages, page_size, 1, width]");
  }
  const bool has_bytes = std::ranges::find(kByteTypes, cache.scalar_type()) != kByteTypes.end();
  if (!has_bytes) check_dtype("cache", cache, std::array{q.scalar_type(), ScalarType::Byte});
  const int64_t width = has_bytes ? kQuantisedKeyBytes : problem.head_dim;
  if (sizes.back() != width) {
    reject_shape("cache", cache, "in ", dtype_text(cache.scalar_type()), " its last axis must be ",
                 width);
  }
  problem.key_format = has_bytes ? ATTENTILE_KEYS_656_BYTES : ATTENTILE_KEYS_PLAIN;
  const int64_t page_size = sizes.size() == 2 ? 1 : sizes[1];
  problem.keys.pages = page_size > 0 ? sizes[0] : 0;
  problem.keys.page_size = std::max<int64_t>(page_size, 1);
}

void check_lists(const Arguments& arguments) {
  const Sizes tokens = arguments.tokens();
  const Tensor& indices = arguments.indices;
  check_dtype("indices", indices, kLengthTypes);
  if (indices.dim() != arguments.q.dim() - 1 ||
      !std::ranges::equal(indices.sizes().first(tokens.size()), tokens)) {
    reject_shape("indices", indices, "it must be a list for each of q's ", sizes_text(tokens),
                 " tokens");
  }
  if (!arguments.lengths) return;
  const Tensor& lengths = *arguments.lengths;
  check_device("lengths", lengths, arguments.q.device());
  check_dtype("lengths", lengths, kLengthTypes);
  if (!std::ranges::equal(lengths.sizes(), tokens.first(1))) {
    check_shape("lengths", lengths,
                arguments.is_packed() ? "[tokens]" : "[batch] or [batch, tokens]", tokens);
  }
}

Problem describe_problem(const Arguments& arguments) {
  const Tensor& q = arguments.q;
  Problem problem;
  attentile_sparse_attention_problem_init(&problem, sizeof(problem));
  problem.device = q.device();
  check_device("cache", arguments.cache, problem.device);
  check_device("indices", arguments.indices, problem.device);
  check_dtype("q", q, kInputTypes);
  if (q.dim() != 3 && q.dim() != 4) {
    reject_shape("q", q, "it must be [batch, tokens, heads, width] or [tokens, heads, width]");
  }
  const Sizes sizes = q.sizes().last(3);
  problem.dtype = api_dtype(q.scalar_type());
  problem.batch = arguments.is_packed() ? 1 : q.size(0);
  problem.tokens = sizes[0];
  problem.heads = sizes[1];
  problem.head_dim = sizes[2];
  describe_cache(arguments.cache, q, problem);
  check_lists(arguments);
  problem.keys.entries = arguments.indices.sizes().back();
  if (arguments.sinks) {
    check_device("sinks", *arguments.sinks, problem.device);
    check_dtype("sinks", *arguments.sinks, kInputTypes);
    check_shape("sinks", *arguments.sinks, "[heads]", sizes.subspan(1, 1));
  }
  problem.has_scale = static_cast<int32_t>(arguments.scale.has_value());
  problem.scale = static_cast<float>(arguments.scale.value_or(0));
  problem.num_splits = small_count("num_splits", arguments.num_splits);
  problem.sm_margin = small_count("sm_margin", arguments.sm_margin);
  problem.flash_mla_lse = static_cast<int32_t>(arguments.as_flash_mla);
  if (problem.device == ATTENTILE_DEVICE_CPU) {
    problem.cpu_threads = static_cast<int32_t>(torch::stable::get_num_threads());
  }
  check(attentile_select_backend(ATTENTILE_BACKEND_AUTO, problem.device, &problem.backend));
  return problem;
}

// A call's arguments, checked and planned. These plans take less time to make than to look up.
class SparseCall {
 public:
  explicit SparseCall(StackReader& reader)
      : arguments_(reader), problem_(describe_problem(arguments_)) {
    attentile_plan* made = nullptr;
    check(attentile_sparse_attention_plan(&problem_, &made));
    plan_.reset(made);
  }

  size_t workspace_bytes() const { return attentile_sparse_attention_workspace_bytes(plan_.get()); }

  std::string explain() const {
    std::string text(attentile_plan_describe(plan_.get(), nullptr, 0), '\0');
    attentile_plan_describe(plan_.get(), text.data(), text.size() + 1);
    return text;
  }

  Tensor allocate_out() const {
    return allocate(out_sizes(), arguments_.q.scalar_type(), problem_.device);
  }

  void check_destinations(const Tensor& out, const std::optional<Tensor>& workspace) const {
    check_device("out", out, problem_.device);
    check_dtype("out", out, std::array{arguments_.q.scalar_type()});
    check_shape("out", out, "q's with 512 channels", out_sizes());
    check_no_overlap("out", out);
    if (!workspace) return;
    check_device("workspace", *workspace, problem_.device);
    check_dtype("workspace", *workspace, std::array{ScalarType::Byte});
    if (workspace->dim() != 1 || !workspace->is_contiguous()) {
      reject_shape("workspace", *workspace, "it must be a contiguous vector");
    }
  }

  // Leaves the LSE and the largest logits in `results`.
  void run(const Tensor& out, const std::optional<Tensor>& workspace, StableIValue* results) const {
    Inputs inputs(problem_.device);
    attentile_sparse_attention_tensors tensors;
    attentile_sparse_attention_tensors_init(&tensors, sizeof(tensors));
    tensors.q = inputs.add_input(Operand(arguments_.q), format(problem_.head_dim));
    tensors.keys = add_keys(inputs);
    tensors.sinks =
        static_cast<const float*>(inputs.add_vectors(arguments_.sinks, ScalarType::Float).data);

    out.mutable_data_ptr();  // gives a copy-on-write tensor memory of its own
    const Operand destination(out);
    const bool in_place =
        destination.has_format(format(kValueDim)) && !inputs.may_overlap_inputs(destination);
    const Operand written = in_place ? destination : Operand(allocate_out());
    tensors.out = {written.data(), written.strides()};
    const bool tokens_first = arguments_.as_flash_mla && arguments_.is_packed();
    Tensor lse = allocate_statistic(arguments_.return_lse, tokens_first, tensors.lse);
    Tensor max_logits = allocate_statistic(tokens_first, tokens_first, tensors.max_logits);

    const std::array needed{static_cast<int64_t>(workspace_bytes())};
    const Tensor scratch =
        workspace ? *workspace : allocate(needed, ScalarType::Byte, problem_.device);
    void* const scratch_data = scratch.mutable_data_ptr();
    if (inputs.may_overlap_inputs(Operand(scratch)) || destination.may_overlap(Operand(scratch))) {
      reject("workspace overlaps an input or out; it needs memory of its own");
    }
    const attentile_stream stream = current_stream(problem_.device);
    check(attentile_sparse_attention_run(plan_.get(), &tensors, scratch_data, scratch.numel(),
                                         &stream));
    if (!in_place) destination.copy_from(written);
    results[0] = boxed(std::move(lse));
    results[1] = boxed(std::move(max_logits));
  }

 private:
  RowFormat format(int64_t width) const {
    const bool on_cpu = problem_.backend == ATTENTILE_BACKEND_CPU;
    return {arguments_.q.scalar_type(), width, on_cpu ? 1 : kAlignment};
  }

  std::vector<int64_t> out_sizes() const {
    std::vector<int64_t> sizes(arguments_.q.sizes().begin(), arguments_.q.sizes().end());
    sizes.back() = kValueDim;
    return sizes;
  }

  Tensor allocate_statistic(bool wanted, bool tokens_first, attentile_output& described) const {
    if (!wanted) return allocate_absent(problem_.device);
    const int64_t tokens = problem_.tokens;
    const int64_t heads = problem_.heads;
    const std::array sizes{problem_.batch, tokens_first ? tokens : heads,
                           tokens_first ? heads : tokens};
    Tensor statistic =
        allocate(Sizes(sizes).last(arguments_.q.dim() - 1), ScalarType::Float, problem_.device);
    described = {statistic.mutable_data_ptr(),
                 {tokens * heads, tokens_first ? heads : 1, tokens_first ? 1 : tokens}};
    return statistic;
  }

  // `lists` has a row for each token.
  static attentile_input add_lists(Inputs& inputs, const Tensor& lists) {
    const bool is_wide = lists.scalar_type() == ScalarType::Long;
    const Operand rows = is_wide ? Operand(saturate_lengths(lists)) : Operand(lists);
    const attentile_input input =
        inputs.add_input(rows, {ScalarType::Int, rows.size(Operand::kRow)});
    return {input.data, {input.strides.token, input.strides.head, 0}};
  }

  attentile_key_list add_keys(Inputs& inputs) const {
    const Tensor& cache = arguments_.cache;
    if (cache.numel() > 0 && cache.strides().back() != 1) {
      reject("cache has strides ", sizes_text(cache.strides()),
             "; a cache is never copied, so its last axis must be contiguous");
    }
    attentile_key_list keys{};
    keys.cache = {inputs.keep(Operand(cache)).data, {cache.stride(0), cache.stride(1), 0}};
    keys.indices = add_lists(inputs, arguments_.indices);
    if (const auto& lengths = arguments_.lengths) {
      const bool by_token = arguments_.is_packed() || lengths->dim() == 2;
      const Operand::Axes sizes{1, problem_.batch, problem_.tokens, 1};
      const Operand::Axes strides{0, arguments_.is_packed() ? 0 : lengths->stride(0),
                                  by_token ? lengths->strides().back() : 0, 1};
      keys.lengths = add_lists(inputs, view_as(*lengths, sizes, strides));
    }
    return keys;
  }

  Arguments arguments_;
  Problem problem_;
  std::unique_ptr<attentile_plan, decltype(&attentile_plan_destroy)> plan_{nullptr,
                                                                           attentile_plan_destroy};
};

void sparse_attention(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  StackReader reader(stack);
  const SparseCall call(reader);
  Tensor out = call.allocate_out();
  call.run(out, std::nullopt, stack + 1);
  stack[0] = boxed(std::move(out));
}

void sparse_attention_out(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  StackReader reader(stack);
  const auto out = reader.take<Tensor>();
  const auto workspace = reader.take<std::optional<Tensor>>();
  const SparseCall call(reader);
  call.check_destinations(out, workspace);
  call.run(out, workspace, stack);
}

void explain_sparse_attention(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  StackReader reader(stack);
  const SparseCall call(reader);
  stack[0] = abi::from(call.explain());
  stack[1] = abi::from(static_cast<int64_t>(call.workspace_bytes()));
}

void implement_on_device(abi::StableLibrary& library) {
  library.impl("sparse_attention", sparse_attention);
  library.impl("sparse_attention_out", sparse_attention_out);
  library.impl("explain_sparse_attention", explain_sparse_attention);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(attentile, library) {
  const std::string parameters = kParameters;
  library.def(("sparse_attention(" + parameters + ") -> (Tensor, Tensor, Tensor)").c_str());
  library.def(("sparse_attention_out(Tensor(a!) out, Tensor(b!)? workspace, " + parameters +
               ") -> (Tensor, Tensor)")
                  .c_str());
  library.def(("explain_sparse_attention(" + parameters + ") -> (str, int)").c_str());
}

STABLE_TORCH_LIBRARY_IMPL(attentile, CPU, library) { implement_on_device(library); }

STABLE_TORCH_LIBRARY_IMPL(attentile, CUDA, library) { implement_on_device(library); }

}  // namespace attentile::binding
