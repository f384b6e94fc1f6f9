// The operators that prepare DeepSeek's queries and write its caches. The Python package allocates
// the outputs, and adds the fake kernels.
#include "attentile/preparation.h"

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>

#include "checks.h"
#include "elementwise.h"
#include "inputs.h"
#include "stack.h"
#include "token_rows.h"

namespace attentile::binding {
namespace {

constexpr int64_t kLatentDim = 512;
constexpr int64_t kSparseTokenBytes = 656;

const void* add_numbers(Inputs& inputs, const Tensor& numbers) {
  return inputs.add_input(Operand(numbers), {numbers.scalar_type(), numbers.size(0)}).data;
}

// An output, which is written through a copy if its layout or an overlap requires that. The copy
// starts with the output's contents, so that a token that is left out keeps them.
class Destination {
 public:
  Destination(const Tensor& tensor, int64_t alignment, const Inputs& inputs)
      : given_(writable(tensor)), written_(given_) {
    const RowFormat format{given_.dtype(), given_.size(Operand::kRow), alignment};
    if (given_.has_format(format) && !inputs.may_overlap_inputs(given_)) return;
    written_ = Operand::allocate_rows(given_.sizes(), format, inputs.device());
    written_.copy_from(given_);
  }

  attentile_output rows() const { return {written_.data(), written_.strides()}; }

  void finish() const {
    if (written_.owner()) given_.copy_from(written_);
  }

 private:
  Operand given_;
  Operand written_;
};

// The schemas of both preparations start with these, in the order of PrepareArguments.
constexpr const char* kPrepareParameters =
    "(Tensor(a!) out, Tensor(b!)? index_q_out, Tensor(c!)? index_weights_out, "
    "Tensor q_rope, Tensor positions, Tensor rotary_table, Tensor? q_latent, Tensor? q_scale, "
    "float? q_scale_value, Tensor? index_q, Tensor? index_weights, Tensor? index_rotary_table, "
    "bool index_interleaved, float index_weight_scale";

struct PrepareArguments {
  Tensor out;
  Optional index_q_out, index_weights_out;
  Tensor q_rope, positions, rotary_table;
  Optional q_latent, q_scale;
  std::optional<double> q_scale_value;
  Optional index_q, index_weights, index_rotary_table;
  bool index_interleaved;
  double index_weight_scale;
};

PrepareArguments take_prepare_arguments(StackReader& reader) {
  return {.out = reader.take<Tensor>(),
          .index_q_out = reader.take<Optional>(),
          .index_weights_out = reader.take<Optional>(),
          .q_rope = reader.take<Tensor>(),
          .positions = reader.take<Tensor>(),
          .rotary_table = reader.take<Tensor>(),
          .q_latent = reader.take<Optional>(),
          .q_scale = reader.take<Optional>(),
          .q_scale_value = reader.take<std::optional<double>>(),
          .index_q = reader.take<Optional>(),
          .index_weights = reader.take<Optional>(),
          .index_rotary_table = reader.take<Optional>(),
          .index_interleaved = reader.take<bool>(),
          .index_weight_scale = reader.take<double>()};
}

// The indexer's tensors, which come all together.
struct IndexArguments {
  const Tensor &q, &weights, &table, &q_out, &weights_out;
};

std::optional<IndexArguments> find_index_arguments(const PrepareArguments& given) {
  if (!given.index_q) return {};
  if (!given.index_weights || !given.index_q_out || !given.index_weights_out) {
    reject("index_q needs index_weights, index_q_out and index_weights_out");
  }
  return IndexArguments{*given.index_q, *given.index_weights,
                        given.index_rotary_table ? *given.index_rotary_table : given.rotary_table,
                        *given.index_q_out, *given.index_weights_out};
}

// What does not depend on the format.
attentile_prepare_query_problem describe_prepare(const PrepareArguments& given,
                                                 const Checker& check) {
  attentile_prepare_query_problem problem;
  attentile_prepare_query_problem_init(&problem, sizeof(problem));
  problem.device = given.q_rope.device();
  problem.dtype = api_dtype(check.dtype());
  problem.tokens = check.tokens();
  problem.heads = given.q_rope.size(1);
  problem.int64_positions = check.numbers("positions", given.positions);
  problem.rotary_dtype = check.table("rotary_table", given.rotary_table);
  problem.rotary_tokens = given.rotary_table.size(0);
  problem.index_interleaved = static_cast<int32_t>(given.index_interleaved);
  problem.index_weight_scale = given.index_weight_scale;
  return problem;
}

void describe_mla(const PrepareArguments& given, const Checker& check,
                  attentile_prepare_query_problem& problem) {
  const int64_t tokens = problem.tokens;
  const int64_t heads = problem.heads;
  check_shape("q_rope", given.q_rope, "[tokens, heads, 64]", std::array{tokens, heads, kRopeDim});
  if (given.q_latent) {
    problem.latent_dim = kLatentDim;
    check.rows("q_latent", *given.q_latent, std::array{check.dtype()}, "[tokens, heads, 512]",
               {tokens, heads, kLatentDim});
  }
  check.rows("out", given.out, std::array{check.dtype(), kFp8},
             "[tokens, heads, 576 with q_latent and else 64]",
             {tokens, heads, problem.latent_dim + kRopeDim});
  problem.out_dtype = api_dtype(given.out.scalar_type());
  check.scale("q_scale", given.q_scale, given.q_scale_value, problem.out_dtype, "out");
}

void describe_index(const IndexArguments& index, const Checker& check,
                    attentile_prepare_query_problem& problem) {
  const char* axes = "[tokens, index heads, 128]";
  if (index.q.dim() != 3) reject_shape("index_q", index.q, "it must be ", axes);
  const int64_t tokens = check.tokens();
  const int64_t heads = problem.index_heads = index.q.size(1);
  check.rows("index_q", index.q, std::array{check.dtype()}, axes, {tokens, heads, kIndexDim});
  check.rows("index_q_out", index.q_out, std::array{kFp8}, axes, {tokens, heads, kIndexDim});
  axes = "[tokens, index heads]";
  check.rows("index_weights", index.weights, kInputTypes, axes, {tokens, heads});
  check.rows("index_weights_out", index.weights_out, kFloat32Type, axes, {tokens, heads});
  check_no_overlap("index_q_out", index.q_out);
  check_no_overlap("index_weights_out", index.weights_out);
  problem.index_weights_dtype = api_dtype(index.weights.scalar_type());
  problem.index_rotary_dtype = check.table("index_rotary_table", index.table);
  problem.index_rotary_tokens = index.table.size(0);
}

bool is_same_view(const Tensor& first, const Tensor& second) {
  return first.const_data_ptr() == second.const_data_ptr() &&
         first.scalar_type() == second.scalar_type() &&
         std::ranges::equal(first.sizes(), second.sizes()) &&
         std::ranges::equal(first.strides(), second.strides());
}

void prepare(const PrepareArguments& given, const Checker& check,
             attentile_prepare_query_problem& problem) {
  check_no_overlap("out", given.out);
  const std::optional<IndexArguments> index = find_index_arguments(given);
  if (index) describe_index(*index, check, problem);

  Inputs inputs(problem.device);
  attentile_prepare_query_tensors tensors;
  attentile_prepare_query_tensors_init(&tensors, sizeof(tensors));
  const bool in_place = is_same_view(given.q_rope, given.out);
  if (!in_place) tensors.q_rope = add_rows(inputs, Operand(given.q_rope));
  if (given.q_latent) tensors.q_latent = add_rows(inputs, Operand(*given.q_latent));
  tensors.positions = add_numbers(inputs, given.positions);
  tensors.rotary_table = by_token(add_rows(inputs, Operand(given.rotary_table)));
  tensors.q_scale =
      static_cast<const float*>(inputs.add_scale(given.q_scale, given.q_scale_value).data);
  std::optional<Destination> index_q_out;
  std::optional<Destination> index_weights_out;
  if (index && problem.index_heads > 0) {
    tensors.index_q = add_rows(inputs, Operand(index->q));
    tensors.index_rotary_table = by_token(add_rows(inputs, Operand(index->table)));
    const Sizes strides = index->weights.strides();
    tensors.index_weights = {inputs.keep(Operand(index->weights)).data,
                             {0, strides[0], strides[1]}};
    tensors.index_q_out = index_q_out.emplace(index->q_out, kRowAlignment, inputs).rows();
    tensors.index_weights_out =
        by_token(index_weights_out.emplace(index->weights_out, 1, inputs).rows());
    tensors.index_weights_out.strides.head = 1;
  }
  const Destination out(given.out, kRowAlignment, inputs);
  tensors.out = out.rows();
  if (in_place) tensors.q_rope = {tensors.out.data, tensors.out.strides};
  if (problem.format == ATTENTILE_QUERY_V4 && problem.tokens * problem.heads > 0) {
    tensors.q_latent = tensors.q_rope;
    tensors.q_rope.data = static_cast<const char*>(tensors.q_latent.data) +
                          problem.latent_dim * given.q_rope.element_bytes();
  }
  tensors.error_flag = error_flag(problem.device);

  plan_and_run(attentile_prepare_query_plan, attentile_prepare_query_run, problem, tensors);
  out.finish();
  if (index_q_out) index_q_out->finish();
  if (index_weights_out) index_weights_out->finish();
}

void prepare_query(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  StackReader reader(stack);
  const PrepareArguments given = take_prepare_arguments(reader);
  const Checker check("q_rope", given.q_rope, 3, "[tokens, heads, 64]");
  attentile_prepare_query_problem problem = describe_prepare(given, check);
  describe_mla(given, check, problem);
  prepare(given, check, problem);
}

// The whole query comes as q_rope.
void prepare_v4_query(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  StackReader reader(stack);
  const PrepareArguments given = take_prepare_arguments(reader);
  const char* axes = "[tokens, heads, 512]";
  const Checker check("q", given.q_rope, 3, axes);
  attentile_prepare_query_problem problem = describe_prepare(given, check);
  problem.format = ATTENTILE_QUERY_V4;
  problem.latent_dim = kV4Dim - kRopeDim;
  problem.norm_eps = static_cast<float>(reader.take<double>());
  check_shape("q", given.q_rope, axes, std::array{problem.tokens, problem.heads, kV4Dim});
  check.rows("out", given.out, std::array{check.dtype()}, axes,
             {problem.tokens, problem.heads, kV4Dim});
  prepare(given, check, problem);
}

// The schemas of the writers start with these, in the order of WriteArguments.
constexpr const char* kWriteParameters =
    "(Tensor(a!) cache, Tensor k, Tensor slots, Tensor positions, Tensor rotary_table, "
    "Tensor? norm_weight, float norm_eps";

struct WriteArguments {
  Tensor cache, k, slots, positions, rotary_table;
  Optional norm_weight;
  double norm_eps;
};

WriteArguments take_write_arguments(StackReader& reader) {
  return {.cache = reader.take<Tensor>(),
          .k = reader.take<Tensor>(),
          .slots = reader.take<Tensor>(),
          .positions = reader.take<Tensor>(),
          .rotary_table = reader.take<Tensor>(),
          .norm_weight = reader.take<Optional>(),
          .norm_eps = reader.take<double>()};
}

// All but the format and its options.
attentile_write_cache_problem describe_write(const WriteArguments& given, const Checker& check) {
  attentile_write_cache_problem problem;
  attentile_write_cache_problem_init(&problem, sizeof(problem));
  problem.device = given.k.device();
  problem.dtype = api_dtype(check.dtype());
  problem.tokens = check.tokens();
  problem.int64_slots = check.numbers("slots", given.slots);
  problem.int64_positions = check.numbers("positions", given.positions);
  problem.rotary_dtype = check.table("rotary_table", given.rotary_table);
  problem.rotary_tokens = given.rotary_table.size(0);
  problem.pages = given.cache.size(0);
  problem.page_size = given.cache.size(1);
  problem.norm_eps = static_cast<float>(given.norm_eps);
  if (given.norm_weight) {
    problem.norm_dtype = check.parameter("norm_weight", *given.norm_weight);
    check_shape("norm_weight", *given.norm_weight, "[channels]", given.k.sizes().last(1));
  }
  return problem;
}

// The tensors of one run of either writer.
class WriteScope : public Inputs {
 public:
  explicit WriteScope(const WriteArguments& given)
      : Inputs(given.k.device()), cache_(writable(given.cache)) {
    attentile_write_cache_tensors_init(&tensors, sizeof(tensors));
    tensors.cache = {cache_.data(), {given.cache.stride(0), given.cache.stride(1), 0}};
    tensors.k = add_tokens(given.k);
    tensors.slots = add_numbers(*this, given.slots);
    tensors.positions = add_numbers(*this, given.positions);
    tensors.rotary_table = by_token(add_rows(*this, Operand(given.rotary_table)));
    tensors.norm_weight = add_parameter(given.norm_weight);
    tensors.error_flag = error_flag(device());
  }

  // New tokens may be a view of the cache itself.
  attentile_input add_tokens(const Tensor& tensor) {
    Operand rows(tensor);
    if (rows.may_overlap(cache_)) rows = Operand(Tensor(torch::stable::clone(tensor.stable())));
    return by_token(add_rows(*this, rows));
  }

  const void* add_parameter(const Optional& tensor) {
    return tensor ? add_rows(*this, Operand(*tensor)).data : nullptr;
  }

  attentile_write_cache_tensors tensors{};

 private:
  Operand cache_;
};

attentile_write_format find_mla_format(const Tensor& cache, int64_t width, const Checker& check) {
  if (width == kSparseTokenBytes) {
    check.kind("cache", cache, kByteTypes);
    return ATTENTILE_WRITE_SPARSE_MLA;
  }
  if (width != kLatentDim + kRopeDim) {
    reject_shape("cache", cache, "its last axis must be 576 numbers, or 656 bytes");
  }
  check.kind("cache", cache, std::array{check.dtype(), kFp8});
  return cache.scalar_type() == kFp8 ? ATTENTILE_WRITE_MLA_FP8 : ATTENTILE_WRITE_MLA;
}

void write_mla_cache(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  StackReader reader(stack);
  const WriteArguments given = take_write_arguments(reader);
  const auto k_rope = reader.take<Tensor>();
  const auto scale = reader.take<Optional>();
  const auto scale_value = reader.take<std::optional<double>>();
  const auto tight_scales = reader.take<bool>();

  const Checker check("latent", given.k, 2, "[tokens, 512]");
  check_shape("latent", given.k, "[tokens, 512]", std::array{check.tokens(), kLatentDim});
  check.rows("k_rope", k_rope, std::array{check.dtype()}, "[tokens, 64]",
             {check.tokens(), kRopeDim});
  const int64_t width = check_cache(given.cache);
  attentile_write_cache_problem problem = describe_write(given, check);
  problem.format = find_mla_format(given.cache, width, check);
  problem.tight_scales = static_cast<int32_t>(tight_scales);
  if (problem.format == ATTENTILE_WRITE_SPARSE_MLA && (scale || scale_value)) {
    reject("cache_scale was given, but a 656-byte cache holds its own scales");
  }
  check.scale("cache_scale", scale, scale_value, api_dtype(given.cache.scalar_type()), "the cache");

  WriteScope scope(given);
  scope.tensors.k_rope = scope.add_tokens(k_rope);
  scope.tensors.cache_scale = static_cast<const float*>(scope.add_scale(scale, scale_value).data);
  plan_and_run(attentile_write_cache_plan, attentile_write_cache_run, problem, scope.tensors);
}

void write_index_cache(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  StackReader reader(stack);
  const WriteArguments given = take_write_arguments(reader);
  const auto norm_bias = reader.take<Optional>();
  const auto interleaved = reader.take<bool>();

  const Checker check("k", given.k, 2, "[tokens, 128]");
  check_shape("k", given.k, "[tokens, 128]", std::array{check.tokens(), kIndexDim});
  const Tensor& cache = given.cache;
  if (check_cache(cache) != kIndexTokenBytes) {
    reject_shape("cache", cache, "its last axis must be 132 bytes");
  }
  check_whole_pages(cache, check);
  attentile_write_cache_problem problem = describe_write(given, check);
  problem.format = ATTENTILE_WRITE_INDEXER;
  problem.index_interleaved = static_cast<int32_t>(interleaved);
  if (norm_bias) {
    if (!given.norm_weight) reject("norm_bias was given without norm_weight");
    check.rows("norm_bias", *norm_bias, std::array{given.norm_weight->scalar_type()}, "[channels]",
               {kIndexDim});
  }

  WriteScope scope(given);
  scope.tensors.norm_bias = scope.add_parameter(norm_bias);
  plan_and_run(attentile_write_cache_plan, attentile_write_cache_run, problem, scope.tensors);
}

void write_v4_cache(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  StackReader reader(stack);
  const WriteArguments given = take_write_arguments(reader);
  const Checker check("k", given.k, 2, "[tokens, 512]");
  check_shape("k", given.k, "[tokens, 512]", std::array{check.tokens(), kV4Dim});
  const int64_t width = check_cache(given.cache);
  if (width == kV4TokenBytes) {
    check_whole_pages(given.cache, check);
  } else if (width == kV4Dim) {
    check.kind("cache", given.cache, std::array{check.dtype()});
  } else {
    reject_shape("cache", given.cache, "its last axis must be 512 numbers, or 584 bytes");
  }
  attentile_write_cache_problem problem = describe_write(given, check);
  problem.format = width == kV4Dim ? ATTENTILE_WRITE_V4_PLAIN : ATTENTILE_WRITE_V4_584_BYTES;
  const WriteScope scope(given);
  plan_and_run(attentile_write_cache_plan, attentile_write_cache_run, problem, scope.tensors);
}

void implement_on_device(abi::StableLibrary& library) {
  library.impl("prepare_query", prepare_query);
  library.impl("write_mla_cache", write_mla_cache);
  library.impl("write_index_cache", write_index_cache);
  library.impl("prepare_v4_query", prepare_v4_query);
  library.impl("write_v4_cache", write_v4_cache);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(attentile, library) {
  const auto define = [&](const char* name, const char* shared, const char* own = "") {
    library.def((std::string(name) + shared + own + ") -> ()").c_str());
  };
  define("prepare_query", kPrepareParameters);
  define("prepare_v4_query", kPrepareParameters, ", float norm_eps");
  define("write_mla_cache", kWriteParameters,
         ", Tensor k_rope, Tensor? cache_scale, float? cache_scale_value, bool tight_scales");
  define("write_index_cache", kWriteParameters, ", Tensor? norm_bias, bool interleaved");
  define("write_v4_cache", kWriteParameters);
}

STABLE_TORCH_LIBRARY_IMPL(attentile, CPU, library) { implement_on_device(library); }

STABLE_TORCH_LIBRARY_IMPL(attentile, CUDA, library) { implement_on_device(library); }

}  // namespace attentile::binding
