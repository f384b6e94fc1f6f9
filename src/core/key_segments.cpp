#include "core/key_segments.h"

#include <cstdint>
#include <utility>

namespace attentile {
namespace {

KeySegment list_of_slots(const attentile_key_list_shape& shape, const attentile_key_list& tensors) {
  return {.list = {shape, tensors},
          .table = make_page_table({}, 0, 1),
          .starts = nullptr,
          .room = 0,
          .batch_slots = 0,
          .bad_page = 0,
          .is_listed = true,
          .names_slots = true};
}

void number_by_sequence(const attentile_entries_shape& shape, const attentile_entries& tensors,
                        KeySegment& segment) {
  segment.names_slots = shape.layout == ATTENTILE_ENTRIES_SLOTS;
  if (segment.names_slots) return;
  segment.room = narrow(sequence_room(shape));
  segment.batch_slots = shape.layout == ATTENTILE_ENTRIES_BATCHED ? segment.room : 0;
  segment.starts = tensors.cu_seqlens;
  if (segment.room > 0) {
    segment.table = make_page_table(tensors.page_table, shape.pages, shape.page_size);
  }
}

}  // namespace

KeySegments::KeySegments(const SegmentedProblem& problem, const SegmentedTensors& tensors)
    : segments_{list_of_slots(problem.keys, tensors.keys),
                list_of_slots(problem.extra_keys, tensors.extra_keys)},
      tokens_(narrow(problem.tokens)) {
  if (!problem.v4) {
    // A GPU walks a long list more quickly as the second segment.
    if (problem.extra_keys.entries == 0) std::swap(segments_[0], segments_[1]);
    return;
  }
  const V4Problem& v4 = *problem.v4;
  number_by_sequence(v4.kv, tensors.v4.kv, segments_[0]);
  number_by_sequence(v4.compressed, tensors.v4.compressed, segments_[1]);
  segments_[0].bad_page = ATTENTILE_BAD_PAGE_TABLE;
  segments_[1].bad_page = ATTENTILE_BAD_COMPRESSED;
  for (int segment = 0; segment < kSegments; ++segment) {
    segments_[segment].is_listed = problem.is_listed(segment);
  }
  query_starts_ = tensors.v4.cu_seqlens_q;
  lengths_ = tensors.v4.seqlens_k;
  sequences_ = narrow(v4.batch);
  window_ = narrow(v4.window);
  has_compressed_ = v4.ratio > 0;
  ratio_ = Divisor(greater(narrow(v4.ratio), 1));
  k_offset_ = narrow(v4.k_offset);
  if (v4.rotary_dtype != ATTENTILE_DTYPE_NONE) positions_ = narrow(v4.rotary_tokens);
}

OutputRotation::OutputRotation(const SegmentedProblem& problem, const SegmentedTensors& tensors) {
  if (!problem.v4) return;
  table_ = static_cast<const char*>(tensors.v4.rotary_table.data);
  row_bytes_ = tensors.v4.rotary_table.strides.token * element_bytes(problem.v4->rotary_dtype);
  is_fp32_ = problem.v4->rotary_dtype == ATTENTILE_DTYPE_FP32;
}

}  // namespace attentile
