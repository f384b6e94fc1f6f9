// The operators of the indexer's loss. The Python package adds their autograd and fake kernels.
#include "attentile/indexer_loss.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "checks.h"
#include "inputs.h"
#include "runtime.h"
#include "stack.h"

namespace attentile::binding {
namespace {

using Optional = std::optional<Tensor>;
using Problem = attentile_indexer_loss_problem;
using Tensors = attentile_indexer_loss_tensors;

constexpr int64_t kChannels = 128;
constexpr int64_t kMaxIndexHeads = 64;
constexpr int64_t kAlignment = 16;  // of rows on a GPU

constexpr const char* kParameters =
    "Tensor index_q, Tensor index_k, Tensor index_weights, Tensor? q, Tensor? k, Tensor? lse, "
    "Tensor? indices, Tensor? lengths, Tensor? starts, Tensor? ends, int? max_seqlen_k, "
    "float? scale, bool deterministic";

// In the order of kParameters. The backward pass over lists has no q, k or lse.
struct Arguments {
  explicit Arguments(StackReader& reader)
      : index_q(reader.take<Tensor>()),
        index_k(reader.take<Tensor>()),
        index_weights(reader.take<Tensor>()),
        q(reader.take<Optional>()),
        k(reader.take<Optional>()),
        lse(reader.take<Optional>()),
        indices(reader.take<Optional>()),
        lengths(reader.take<Optional>()),
        starts(reader.take<Optional>()),
        ends(reader.take<Optional>()),
        max_seqlen_k(reader.take<std::optional<int64_t>>()),
        scale(reader.take<std::optional<double>>()),
        deterministic(reader.take<bool>()) {}

  Tensor index_q, index_k, index_weights;
  Optional q, k, lse, indices, lengths, starts, ends;
  std::optional<int64_t> max_seqlen_k;
  std::optional<double> scale;
  bool deterministic;
};

void check_kind(const char* name, const Tensor& tensor, Dtypes dtypes, const Problem& problem) {
  check_device(name, tensor, problem.device, "index_q");
  check_dtype(name, tensor, dtypes);
}

void check_per_token(const char* name, const Tensor& tensor, Dtypes dtypes,
                     const Problem& problem) {
  check_kind(name, tensor, dtypes, problem);
  check_shape(name, tensor, "[tokens]", std::array{problem.tokens});
}

void describe_indexer(const Arguments& arguments, Problem& problem) {
  const Tensor& q = arguments.index_q;
  const Tensor& k = arguments.index_k;
  check_dtype("index_q", q, kInputTypes);
  if (q.dim() != 3 || q.size(1) < 1 || q.size(1) > kMaxIndexHeads || q.size(2) != kChannels) {
    reject_shape("index_q", q, "it must be [tokens, heads, 128], with 1 to 64 heads");
  }
  check_kind("index_k", k, std::array{q.scalar_type()}, problem);
  if (k.dim() != 2 || k.size(1) != kChannels) reject_shape("index_k", k, "it must be [keys, 128]");
  check_kind("index_weights", arguments.index_weights, kInputTypes, problem);
  check_shape("index_weights", arguments.index_weights, "index_q's without its last axis",
              q.sizes().first(2));
  problem.dtype = api_dtype(q.scalar_type());
  problem.tokens = q.size(0);
  problem.index_heads = q.size(1);
  problem.k_tokens = k.size(0);
}

void describe_target(const Arguments& arguments, Problem& problem) {
  const std::array dtype{arguments.index_q.scalar_type()};
  if (const Optional& q = arguments.q) {
    check_kind("q", *q, dtype, problem);
    if (q->dim() != 3 || q->size(0) != problem.tokens || q->size(1) == 0 ||
        (q->size(2) != 576 && q->size(2) != 512)) {
      reject_shape("q", *q, "it must be [tokens, heads, 576 or 512], with index_q's ",
                   problem.tokens, " tokens and at least one head");
    }
    problem.heads = q->size(1);
    problem.head_dim = q->size(2);
  }
  if (arguments.k) {
    check_kind("k", *arguments.k, dtype, problem);
    check_shape("k", *arguments.k, "[index_k's keys, q's width]",
                std::array{problem.k_tokens, problem.head_dim});
  }
  if (arguments.lse) {
    check_kind("lse", *arguments.lse, kFloat32Type, problem);
    check_shape("lse", *arguments.lse, "[heads, tokens]",
                std::array{problem.heads, problem.tokens});
  }
  problem.has_scale = static_cast<int32_t>(arguments.scale.has_value());
  problem.scale = static_cast<float>(arguments.scale.value_or(0));
}

void describe_lists(const Arguments& arguments, const Tensor& indices, Problem& problem) {
  for (const auto& [name, given] : {std::pair{"starts", arguments.starts.has_value()},
                                    {"ends", arguments.ends.has_value()},
                                    {"max_seqlen_k", arguments.max_seqlen_k.has_value()}}) {
    if (given) reject(name, " was given with indices; tokens have either lists or ranges");
  }
  check_kind("indices", indices, kLengthTypes, problem);
  if (indices.dim() != 2 || indices.size(0) != problem.tokens) {
    reject_shape("indices", indices, "it must be a list for each of ", problem.tokens, " tokens");
  }
  if (arguments.lengths) check_per_token("lengths", *arguments.lengths, kLengthTypes, problem);
  problem.entries = indices.size(1);
}

void describe_ranges(const Arguments& arguments, Problem& problem) {
  if (arguments.lengths) reject("lengths was given without indices; a range has starts and ends");
  if (arguments.starts) check_per_token("starts", *arguments.starts, kLengthTypes, problem);
  if (arguments.ends) check_per_token("ends", *arguments.ends, kLengthTypes, problem);
  if (const auto& bound = arguments.max_seqlen_k) {
    if (*bound < 0) reject("max_seqlen_k is ", *bound, "; it must not be negative");
    problem.max_seqlen_k = *bound;
  }
}

Problem describe_problem(const Arguments& arguments) {
  Problem problem;
  attentile_indexer_loss_problem_init(&problem, sizeof(problem));
  problem.device = arguments.index_q.device();
  describe_indexer(arguments, problem);
  describe_target(arguments, problem);
  if (arguments.indices) {
    describe_lists(arguments, *arguments.indices, problem);
  } else {
    describe_ranges(arguments, problem);
  }
  problem.deterministic = static_cast<int32_t>(arguments.deterministic);
  if (problem.device == ATTENTILE_DEVICE_CPU) {
    problem.cpu_threads = static_cast<int32_t>(torch::stable::get_num_threads());
  }
  check(attentile_select_backend(ATTENTILE_BACKEND_AUTO, problem.device, &problem.backend));
  return problem;
}

// Of a tensor whose only outer axis is its tokens.
template <class Matrix>
Matrix by_token(const Matrix& matrix) {
  return {matrix.data, {0, matrix.strides.head, 0}};
}

attentile_output output_of(const Tensor& tensor) {
  return {tensor.mutable_data_ptr(), Operand(tensor).strides()};
}

// A call's arguments, checked and planned.
class LossCall {
 public:
  explicit LossCall(StackReader& reader)
      : arguments_(reader), problem_(describe_problem(arguments_)), inputs_(problem_.device) {
    attentile_plan* made = nullptr;
    check(attentile_indexer_loss_plan(&problem_, &made));
    plan_.reset(made);
  }

  // Leaves the losses and the logits' gradients in `results`.
  void run(bool keeps_logit_gradients, StableIValue* results) {
    Tensors tensors = add_tensors();
    Tensor loss = allocate(std::array{problem_.tokens}, ScalarType::Float, problem_.device);
    Tensor kept = keeps_logit_gradients && arguments_.indices
                      ? allocate(arguments_.indices->sizes(), ScalarType::Float, problem_.device)
                      : allocate_absent(problem_.device);
    tensors.loss = static_cast<float*>(loss.mutable_data_ptr());
    if (kept.numel() > 0) tensors.logit_gradients = static_cast<float*>(kept.mutable_data_ptr());
    const Tensor workspace = allocate_bytes(attentile_indexer_loss_workspace_bytes(plan_.get()));
    const attentile_stream stream = current_stream(problem_.device);
    check(attentile_indexer_loss_run(plan_.get(), &tensors, workspace.mutable_data_ptr(),
                                     workspace.numel(), &stream));
    results[0] = boxed(std::move(loss));
    results[1] = boxed(std::move(kept));
  }

  // Leaves the gradients of the indexer's queries, keys and weights in `results`.
  void run_backward(const Tensor& d_loss, const Tensor& logit_gradients, StableIValue* results) {
    check_per_token("d_loss", d_loss, kFloat32Type, problem_);
    Tensors tensors = add_tensors();
    if (arguments_.indices) {
      check_kind("logit_gradients", logit_gradients, kFloat32Type, problem_);
      check_shape("logit_gradients", logit_gradients, "indices'", arguments_.indices->sizes());
      const Operand dense(Tensor(torch::stable::contiguous(logit_gradients.stable())));
      inputs_.keep(dense);
      tensors.logit_gradients = static_cast<float*>(dense.data());
    }
    const ScalarType dtype = arguments_.index_q.scalar_type();
    Tensor d_q = allocate(arguments_.index_q.sizes(), dtype, problem_.device);
    Tensor d_k = allocate(arguments_.index_k.sizes(), dtype, problem_.device);
    Tensor d_weights =
        allocate(arguments_.index_weights.sizes(), ScalarType::Float, problem_.device);
    attentile_indexer_loss_gradients gradients;
    attentile_indexer_loss_gradients_init(&gradients, sizeof(gradients));
    gradients.d_loss = static_cast<const float*>(add_rows(Operand(d_loss), ScalarType::Float).data);
    gradients.d_index_q = output_of(d_q);
    gradients.d_index_k = by_token(output_of(d_k));
    gradients.d_index_weights = by_token(output_of(d_weights));

    const Tensor workspace =
        allocate_bytes(attentile_indexer_loss_backward_workspace_bytes(plan_.get()));
    const attentile_stream stream = current_stream(problem_.device);
    check(attentile_indexer_loss_backward_run(plan_.get(), &tensors, &gradients,
                                              workspace.mutable_data_ptr(), workspace.numel(),
                                              &stream));
    results[0] = boxed(std::move(d_q));
    results[1] = boxed(std::move(d_k));
    results[2] = boxed(std::move(d_weights));
  }

 private:
  Tensor allocate_bytes(size_t bytes) const {
    return allocate(std::array{static_cast<int64_t>(bytes)}, ScalarType::Byte, problem_.device);
  }

  attentile_input add_rows(const Operand& rows, ScalarType dtype, int64_t alignment = 1) {
    return inputs_.add_input(rows, {dtype, rows.size(Operand::kRow), alignment});
  }

  attentile_input add_channels(const Tensor& tensor) {
    const bool on_cpu = problem_.backend == ATTENTILE_BACKEND_CPU;
    return add_rows(Operand(tensor), tensor.scalar_type(), on_cpu ? 1 : kAlignment);
  }

  Tensors add_tensors() {
    Tensors tensors;
    attentile_indexer_loss_tensors_init(&tensors, sizeof(tensors));
    tensors.index_q = add_channels(arguments_.index_q);
    tensors.index_k = by_token(add_channels(arguments_.index_k));
    tensors.index_weights =
        by_token(add_rows(Operand(arguments_.index_weights), ScalarType::Float));
    if (arguments_.q) tensors.q = add_channels(*arguments_.q);
    if (arguments_.k) tensors.k = by_token(add_channels(*arguments_.k));
    if (const Optional& lse = arguments_.lse) {
      tensors.lse = {lse->const_data_ptr(), {0, lse->stride(1), lse->stride(0)}};
    }
    const attentile_input indices = inputs_.add_indices(arguments_.indices);
    tensors.indices = {indices.data, {0, indices.strides.batch, 0}};
    tensors.lengths = inputs_.add_lengths(arguments_.lengths);
    tensors.starts = inputs_.add_lengths(arguments_.starts);
    tensors.ends = inputs_.add_lengths(arguments_.ends);
    tensors.error_flag = error_flag(problem_.device);
    return tensors;
  }

  Arguments arguments_;
  Problem problem_;
  Inputs inputs_;
  std::unique_ptr<attentile_plan, decltype(&attentile_plan_destroy)> plan_{nullptr,
                                                                           attentile_plan_destroy};
};

void indexer_loss(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  StackReader reader(stack);
  const auto keeps_logit_gradients = reader.take<bool>();
  LossCall(reader).run(keeps_logit_gradients, stack);
}

void indexer_loss_backward(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  StackReader reader(stack);
  const auto d_loss = reader.take<Tensor>();
  const auto logit_gradients = reader.take<Tensor>();
  LossCall(reader).run_backward(d_loss, logit_gradients, stack);
}

void implement_on_device(abi::StableLibrary& library) {
  library.impl("indexer_loss", indexer_loss);
  library.impl("indexer_loss_backward", indexer_loss_backward);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(attentile, library) {
  const std::string parameters = kParameters;
  library.def(
      ("indexer_loss(bool keeps_logit_gradients, " + parameters + ") -> (Tensor, Tensor)").c_str());
  library.def(("indexer_loss_backward(Tensor d_loss, Tensor logit_gradients, " + parameters +
               ") -> (Tensor, Tensor, Tensor)")
                  .c_str());
}

STABLE_TORCH_LIBRARY_IMPL(attentile, CPU, library) { implement_on_device(library); }

STABLE_TORCH_LIBRARY_IMPL(attentile, CUDA, library) { implement_on_device(library); }

}  // namespace attentile::binding
