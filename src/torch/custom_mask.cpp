#include "custom_mask.h"

#include <array>
#include <cstdint>
#include <utility>

#include "checks.h"
#include "errors.h"

namespace attentile::binding {
namespace {

using Problem = attentile_attention_problem;

constexpr std::array kWordType{ScalarType::Int};
constexpr int64_t kMostRanges = 8;

void describe_planes(const char* name, const Tensor& tensor, Dtypes dtypes, Problem& problem) {
  check_device(name, tensor, problem.device);
  check_dtype(name, tensor, dtypes);
  if (tensor.dim() != 4) reject_shape(name, tensor, "it must have four axes");
  const auto varies = [&](int axis, int64_t full, const char* what) {
    if (tensor.size(axis) != 1 && tensor.size(axis) != full) {
      reject(name, " was made for ", tensor.size(axis), what, "; it must be for 1, or q's ", full);
    }
    return static_cast<int32_t>(tensor.size(axis) != 1 && tensor.stride(axis) != 0);
  };
  problem.custom_per_sequence |= varies(0, problem.batch, " sequences");
  problem.custom_per_head |= varies(1, problem.q_heads, " heads");
}

void describe_ranges(const Tensor& ranges, Problem& problem) {
  describe_planes("key_ranges", ranges, kLengthTypes, problem);
  if (ranges.size(2) != problem.q_tokens) {
    reject("key_ranges was made for ", ranges.size(2), " queries; q has ", problem.q_tokens);
  }
  const int64_t count = ranges.size(3) / 2;
  if (count < 1 || count > kMostRanges || ranges.size(3) % 2 != 0) {
    reject("key_ranges has ", count, " ranges for each query; it takes 1 to ", kMostRanges);
  }
  problem.key_range_count = static_cast<int32_t>(count);
}

void describe_blocks(const Tensor& blocks, const Tensor& patterns, Problem& problem) {
  check_device("block_mask.patterns", patterns, problem.device);
  check_dtype("block_mask.patterns", patterns, kWordType);
  const int64_t size = patterns.dim() == 3 ? patterns.size(1) : 0;
  if ((size != 64 && size != 128) || patterns.size(2) != size / 32 || !patterns.is_contiguous()) {
    reject_shape("block_mask.patterns", patterns,
                 "it must be contiguous, and [patterns, 64, 2] or [patterns, 128, 4]");
  }
  describe_planes("block_mask", blocks, kWordType, problem);
  check_shape("block_mask.blocks", blocks, "[batch, heads, blocks of queries, blocks of keys]",
              std::array{blocks.size(0), blocks.size(1), (problem.q_tokens + size - 1) / size,
                         (problem.k_tokens + size - 1) / size});
  problem.mask_block_size = static_cast<int32_t>(size);
}

attentile_input add_planes(Inputs& inputs, const Operand& planes) {
  attentile_input input = inputs.add_input(planes, {ScalarType::Int, planes.size(Operand::kRow)});
  std::swap(input.strides.token, input.strides.head);
  return input;
}

}  // namespace

void describe_custom_mask(const AttentionArguments& arguments, Problem& problem) {
  if (arguments.key_ranges) describe_ranges(*arguments.key_ranges, problem);
  if (arguments.block_mask && arguments.block_patterns) {
    describe_blocks(*arguments.block_mask, *arguments.block_patterns, problem);
  } else if (arguments.block_mask || arguments.block_patterns) {
    reject("block_mask and block_patterns must be given together");
  }
}

void add_custom_mask(const AttentionArguments& arguments, Inputs& inputs,
                     attentile_attention_tensors& tensors) {
  if (const auto& ranges = arguments.key_ranges) {
    const bool is_wide = ranges->scalar_type() == ScalarType::Long;
    tensors.key_ranges =
        add_planes(inputs, is_wide ? Operand(saturate_lengths(*ranges)) : Operand(*ranges));
  }
  if (arguments.block_mask && arguments.block_patterns) {
    tensors.block_mask = add_planes(inputs, Operand(*arguments.block_mask));
    tensors.block_patterns =
        static_cast<const uint32_t*>(inputs.keep(Operand(*arguments.block_patterns)).data);
    tensors.block_pattern_count = arguments.block_patterns->size(0);
  }
}

}  // namespace attentile::binding
