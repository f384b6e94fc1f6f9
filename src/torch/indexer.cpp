// The operators of the indexer and of top-k. They write to a tensor that the Python package makes,
// which also adds their fake kernels.
#include "attentile/indexer.h"

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "checks.h"
#include "elementwise.h"
#include "inputs.h"
#include "stack.h"

namespace attentile::binding {
namespace {

using Optional = std::optional<Tensor>;
using Problem = attentile_indexer_problem;
using OwnedPlan = std::unique_ptr<attentile_plan, decltype(&attentile_plan_destroy)>;

constexpr int64_t kChannels = 128;
constexpr int64_t kTokenBytes = kChannels + 4;
constexpr int64_t kMaxTopk = 4096;
constexpr int64_t kAlignment = 16;
constexpr ScalarType kE4m3 = ScalarType::Float8_e4m3fn;

// In the order of Arguments.
constexpr const char* kParameters =
    "Tensor q, Tensor k, Tensor weights, Tensor? k_scale, Tensor? page_table, Tensor? starts, "
    "Tensor? ends, Tensor? seqlens_k, int? max_seqlen_k, int? topk, bool fill, bool slots";

struct Arguments {
  Tensor q, k, weights;
  Optional k_scale, page_table, starts, ends, seqlens_k;
  std::optional<int64_t> max_seqlen_k, topk;
  bool fill, slots;
};

Arguments take_arguments(StackReader& reader) {
  return {.q = reader.take<Tensor>(),
          .k = reader.take<Tensor>(),
          .weights = reader.take<Tensor>(),
          .k_scale = reader.take<Optional>(),
          .page_table = reader.take<Optional>(),
          .starts = reader.take<Optional>(),
          .ends = reader.take<Optional>(),
          .seqlens_k = reader.take<Optional>(),
          .max_seqlen_k = reader.take<std::optional<int64_t>>(),
          .topk = reader.take<std::optional<int64_t>>(),
          .fill = reader.take<bool>(),
          .slots = reader.take<bool>()};
}

int32_t checked_topk(const char* name, int64_t topk) {
  if (topk < 1 || topk > kMaxTopk) reject(name, " is ", topk, "; it must be from 1 to ", kMaxTopk);
  return static_cast<int32_t>(topk);
}

void check_lengths(const char* name, const Optional& lengths, const char* axes, Sizes sizes,
                   int32_t device, const char* owner) {
  if (!lengths) return;
  check_device(name, *lengths, device, owner);
  check_dtype(name, *lengths, kLengthTypes);
  check_shape(name, *lengths, axes, sizes);
}

// The C API takes one run of entries, with no stride.
const int32_t* add_bounds(Inputs& inputs, const Optional& bounds) {
  if (!bounds) return nullptr;
  Tensor dense = bounds->scalar_type() == ScalarType::Long ? saturate_lengths(*bounds) : *bounds;
  if (!dense.is_contiguous()) dense = Tensor(torch::stable::contiguous(dense.stable()));
  const int64_t count = dense.numel();
  const Operand run(view_as(dense, {1, 1, 1, count}, {0, 0, 0, 1}));
  return static_cast<const int32_t*>(inputs.add_input(run, {ScalarType::Int, count}).data);
}

// Of a tensor whose outer axes are [batch, tokens] or [tokens].
attentile_strides row_strides(const attentile_strides& outer) {
  return {outer.token, outer.head, 0};
}

attentile_input add_rows(Inputs& inputs, const Tensor& tensor) {
  const attentile_input input =
      inputs.add_input(Operand(tensor), {ScalarType::Float, tensor.sizes().back()});
  return {input.data, row_strides(input.strides)};
}

// Comes after all the inputs have been added.
Operand admit_out(const Tensor& out, ScalarType dtype, Sizes rows, int64_t columns,
                  const Inputs& inputs, const char* owner) {
  check_device("out", out, inputs.device(), owner);
  check_dtype("out", out, std::array{dtype});
  std::array<int64_t, 3> sizes{};
  *std::ranges::copy(rows, sizes.begin()).out = columns;
  check_shape("out", out, "the result's", Sizes(sizes).first(rows.size() + 1));
  check_no_overlap("out", out);
  out.mutable_data_ptr();  // gives a copy-on-write tensor memory of its own
  Operand written(out);
  if (!written.has_contiguous_rows()) {
    reject("out has strides ", sizes_text(out.strides()), "; its last axis must be contiguous");
  }
  if (inputs.may_overlap_inputs(written)) reject("out overlaps an input; it needs its own memory");
  return written;
}

Sizes row_axes(const Arguments& arguments) {
  return arguments.q.sizes().first(arguments.q.dim() - 2);
}

void describe_queries(const Arguments& arguments, Problem& problem) {
  const Tensor& q = arguments.q;
  check_dtype("q", q, std::array{kE4m3});
  if (q.dim() != (arguments.page_table ? 4 : 3) || q.sizes().back() != kChannels) {
    reject_shape("q", q,
                 "it must be [batch, tokens, heads, 128] with page_table, and [tokens, heads, 128] "
                 "without it");
  }
  problem.batch = arguments.page_table ? q.size(0) : 1;
  problem.tokens = q.size(q.dim() - 3);
  problem.heads = q.size(q.dim() - 2);
  check_device("weights", arguments.weights, problem.device);
  check_dtype("weights", arguments.weights, kFloat32Type);
  check_shape("weights", arguments.weights, "q's without its last axis",
              q.sizes().first(q.dim() - 1));
}

void describe_unpaged_keys(const Arguments& arguments, Problem& problem) {
  const Tensor& k = arguments.k;
  check_dtype("k", k, std::array{kE4m3});
  if (k.dim() != 2 || k.size(1) != kChannels) {
    reject_shape("k", k, "without page_table it must be [keys, 128]");
  }
  problem.k_tokens = k.size(0);
  if (!arguments.k_scale) reject("k_scale is None; keys that are not paged need their scales");
  check_device("k_scale", *arguments.k_scale, problem.device);
  check_dtype("k_scale", *arguments.k_scale, kFloat32Type);
  check_shape("k_scale", *arguments.k_scale, "[keys]", std::array{problem.k_tokens});
}

void describe_paged_keys(const Arguments& arguments, const Tensor& table, Problem& problem) {
  const Tensor& k = arguments.k;
  check_dtype("k", k, std::array{ScalarType::Byte, ScalarType::Char, kE4m3});
  const bool has_rank = k.dim() == 3 || (k.dim() == 4 && k.size(2) == 1);
  if (!has_rank || k.size(1) == 0 || k.sizes().back() != kTokenBytes) {
    reject_shape(
        "k", k, "with page_table it must be [pages, page_size, 132] or [pages, page_size, 1, 132]");
  }
  if (k.strides().back() != 1 || (k.size(1) > 1 && k.stride(1) != kTokenBytes)) {
    reject("k has strides ", sizes_text(k.strides()),
           "; a cache is never copied, so each page must be contiguous");
  }
  if (arguments.k_scale) reject("k_scale was given with page_table; a cache holds its own scales");
  problem.pages = k.size(0);
  problem.page_size = k.size(1);
  check_device("page_table", table, problem.device);
  problem.k_tokens = check_page_table(table, problem.batch, problem.page_size);
}

Problem describe_problem(const Arguments& arguments) {
  Problem problem;
  attentile_indexer_problem_init(&problem, sizeof(problem));
  problem.device = arguments.q.device();
  describe_queries(arguments, problem);
  check_device("k", arguments.k, problem.device);
  if (arguments.page_table) {
    describe_paged_keys(arguments, *arguments.page_table, problem);
  } else {
    describe_unpaged_keys(arguments, problem);
  }
  const Sizes rows = row_axes(arguments);
  check_lengths("starts", arguments.starts, "one for each token", rows, problem.device, "q");
  check_lengths("ends", arguments.ends, "one for each token", rows, problem.device, "q");
  check_lengths("seqlens_k", arguments.seqlens_k, "[batch]", std::array{problem.batch},
                problem.device, "q");
  if (arguments.max_seqlen_k) {
    problem.max_seqlen_k = *arguments.max_seqlen_k;
    if (problem.max_seqlen_k < 0) {
      reject("max_seqlen_k is ", problem.max_seqlen_k, "; it must not be negative");
    }
  }
  if (arguments.topk) problem.topk = checked_topk("topk", *arguments.topk);
  problem.fill = static_cast<int32_t>(arguments.fill);
  problem.slots = static_cast<int32_t>(arguments.slots);
  if (problem.device == ATTENTILE_DEVICE_CPU) {
    problem.cpu_threads = static_cast<int32_t>(torch::stable::get_num_threads());
  }
  return problem;
}

OwnedPlan make_plan(const Problem& problem) {
  attentile_plan* made = nullptr;
  check(attentile_indexer_plan(&problem, &made));
  return {made, attentile_plan_destroy};
}

attentile_indexer_tensors add_inputs(const Arguments& arguments, Inputs& inputs) {
  attentile_indexer_tensors tensors;
  attentile_indexer_tensors_init(&tensors, sizeof(tensors));
  const RowFormat codes{kE4m3, kChannels, kAlignment};
  tensors.q = inputs.add_input(Operand(arguments.q), codes);
  tensors.weights = add_rows(inputs, arguments.weights);
  if (arguments.k_scale) {
    tensors.k = inputs.add_input(Operand(arguments.k), codes);
    tensors.k.strides = row_strides(tensors.k.strides);
    const RowFormat scales{ScalarType::Float, arguments.k.size(0), kAlignment};
    tensors.k_scale =
        static_cast<const float*>(inputs.add_input(Operand(*arguments.k_scale), scales).data);
  } else {
    tensors.k = {inputs.keep(Operand(arguments.k)).data, {arguments.k.stride(0), 0, 0}};
    tensors.page_table = inputs.add_indices(arguments.page_table);
  }
  tensors.starts = add_bounds(inputs, arguments.starts);
  tensors.ends = add_bounds(inputs, arguments.ends);
  tensors.seqlens_k = inputs.add_lengths(arguments.seqlens_k);
  tensors.error_flag = error_flag(inputs.device());
  return tensors;
}

void* admit_workspace(const Tensor& workspace, size_t bytes, const Inputs& inputs,
                      const Operand& out) {
  check_device("workspace", workspace, inputs.device());
  check_dtype("workspace", workspace, std::array{ScalarType::Byte});
  if (workspace.dim() != 1 || !workspace.is_contiguous() ||
      std::cmp_less(workspace.size(0), bytes)) {
    reject_shape("workspace", workspace, "it must be one contiguous run of at least ", bytes,
                 " bytes");
  }
  void* data = workspace.mutable_data_ptr();
  if (const Operand given(workspace); inputs.may_overlap_inputs(given) || given.may_overlap(out)) {
    reject("workspace overlaps an input or out; it needs memory of its own");
  }
  return data;
}

void indexer(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  StackReader reader(stack);
  const auto out = reader.take<Tensor>();
  const auto workspace = reader.take<Optional>();
  const Arguments arguments = take_arguments(reader);
  const Problem problem = describe_problem(arguments);
  const OwnedPlan plan = make_plan(problem);

  Inputs inputs(problem.device);
  attentile_indexer_tensors tensors = add_inputs(arguments, inputs);
  const Operand written = admit_out(
      out, arguments.topk ? ScalarType::Int : ScalarType::Float, row_axes(arguments),
      arguments.topk.value_or(arguments.max_seqlen_k.value_or(problem.k_tokens)), inputs, "q");
  tensors.out = {written.data(), row_strides(written.strides())};

  const size_t bytes = attentile_indexer_workspace_bytes(plan.get());
  void* scratch = workspace ? admit_workspace(*workspace, bytes, inputs, written) : nullptr;
  Optional own;
  if (!workspace && bytes > 0) {
    const std::array size{static_cast<int64_t>(bytes)};
    scratch = own.emplace(allocate(size, ScalarType::Byte, problem.device)).mutable_data_ptr();
  }
  const attentile_stream stream = current_stream(problem.device);
  check(attentile_indexer_run(plan.get(), &tensors, scratch, bytes, &stream));
}

void indexer_workspace_bytes(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  StackReader reader(stack);
  const OwnedPlan plan = make_plan(describe_problem(take_arguments(reader)));
  stack[0] = abi::from(static_cast<int64_t>(attentile_indexer_workspace_bytes(plan.get())));
}

// A matrix of scores is a batch of sequences with one token each.
attentile_strides as_batch(const attentile_strides& strides, const Tensor& scores) {
  return scores.dim() == 3 ? strides : attentile_strides{strides.token, 0, 0};
}

void describe_pages(const Optional& table, std::optional<int64_t> page_size,
                    attentile_topk_problem& problem) {
  if (!table && !page_size) return;
  if (!table || !page_size) reject("page_table and page_size must both be given, or neither");
  if (*page_size < 1) reject("page_size is ", *page_size, "; it must be positive");
  check_device("page_table", *table, problem.device, "scores");
  if (check_page_table(*table, problem.batch, *page_size) < problem.k_tokens) {
    reject_shape("page_table", *table, "with pages of ", *page_size, " it must cover the scores' ",
                 problem.k_tokens, " columns");
  }
  problem.page_size = *page_size;
}

void topk(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  StackReader reader(stack);
  const auto out = reader.take<Tensor>();
  const auto scores = reader.take<Tensor>();
  const auto k = reader.take<int64_t>();
  const auto starts = reader.take<Optional>();
  const auto ends = reader.take<Optional>();
  const auto page_table = reader.take<Optional>();
  const auto page_size = reader.take<std::optional<int64_t>>();

  check_dtype("scores", scores, kInputTypes);
  if (scores.dim() != 2 && scores.dim() != 3) {
    reject_shape("scores", scores, "it must be [rows, keys] or [batch, tokens, keys]");
  }
  const Sizes rows = scores.sizes().first(scores.dim() - 1);
  attentile_topk_problem problem;
  attentile_topk_problem_init(&problem, sizeof(problem));
  problem.device = scores.device();
  problem.topk = checked_topk("k", k);
  problem.batch = rows[0];
  problem.tokens = rows.size() == 2 ? rows[1] : 1;
  problem.k_tokens = scores.sizes().back();
  check_lengths("starts", starts, "one for each row", rows, problem.device, "scores");
  check_lengths("ends", ends, "one for each row", rows, problem.device, "scores");
  describe_pages(page_table, page_size, problem);

  Inputs inputs(problem.device);
  attentile_topk_tensors tensors;
  attentile_topk_tensors_init(&tensors, sizeof(tensors));
  tensors.scores = add_rows(inputs, scores);
  tensors.scores.strides = as_batch(tensors.scores.strides, scores);
  tensors.starts = add_bounds(inputs, starts);
  tensors.ends = add_bounds(inputs, ends);
  tensors.page_table = inputs.add_indices(page_table);
  tensors.error_flag = error_flag(problem.device);
  const Operand written = admit_out(out, ScalarType::Int, rows, k, inputs, "scores");
  tensors.out = {written.data(), as_batch(row_strides(written.strides()), scores)};
  plan_and_run(attentile_topk_plan, attentile_topk_run, problem, tensors);
}

void implement_on_device(abi::StableLibrary& library) {
  library.impl("indexer", indexer);
  library.impl("indexer_workspace_bytes", indexer_workspace_bytes);
  library.impl("topk", topk);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(attentile, library) {
  const std::string parameters = kParameters;
  library.def(("indexer(Tensor(a!) out, Tensor(b!)? workspace, " + parameters + ") -> ()").c_str());
  library.def(("indexer_workspace_bytes(" + parameters + ") -> int").c_str());
  library.def(
      "topk(Tensor(a!) out, Tensor scores, int k, Tensor? starts, Tensor? ends, "
      "Tensor? page_table, int? page_size) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(attentile, CPU, library) { implement_on_device(library); }

STABLE_TORCH_LIBRARY_IMPL(attentile, CUDA, library) { implement_on_device(library); }

}  // namespace attentile::binding
