// The lightning indexer: where its keys lie, and how selection takes its rows in chunks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "attentile/indexer.h"
#include "core/cache_formats.h"
#include "core/key_source.h"
#include "core/numeric.h"
#include "core/problem.h"
#include "core/scored_rows.h"
#include "core/status.h"
#include "core/topk.h"

namespace attentile {

using IndexerProblem = attentile_indexer_problem;
using IndexerTensors = attentile_indexer_tensors;

inline constexpr int kMaxIndexHeads = 64;

Status validate_problem(IndexerProblem& problem);
Status validate_tensors(const IndexerProblem& problem, IndexerTensors& tensors);

// Keys that are not paged are one page. Strides count bytes.
struct IndexKeys {
  const uint8_t* codes;
  const uint8_t* scales;
  int64_t page_stride;
  int64_t key_stride;
  PageTable table;

  ATTENTILE_HOST_DEVICE const Fp8* codes_at(KeyPlace at) const {
    return reinterpret_cast<const Fp8*>(codes + at.slab * page_stride + at.token * key_stride);
  }
  ATTENTILE_HOST_DEVICE const float* scale_at(KeyPlace at) const {
    return reinterpret_cast<const float*>(scales + at.slab * page_stride) + at.token;
  }
};

// One launch, or one pass of the CPU.
struct LogitsCall {
  RowRanges ranges;
  Range rows;
  int32_t heads;
  attentile_input q;
  RowTensor<const float> weights;
  IndexKeys keys;
  RowTensor<float> out;
  bool from_start;           // column 0 is the range's first key, not key 0
  int32_t filled_columns;    // those that become -infinity outside the range
  int32_t longest_unscored;  // top-k takes all of such a range, whatever its logits
  uint32_t* error_flag;

  // The keys whose logits are wanted.
  ATTENTILE_HOST_DEVICE Range scored(RowPlace at, uint32_t& errors) const {
    if (!rows.contains(ranges.row(at))) return {};
    const Range range = ranges.of(at, errors);
    return range.size() > longest_unscored ? range : Range{};
  }

  ATTENTILE_HOST_DEVICE const Fp8* query(RowPlace at, int32_t head) const {
    return static_cast<const Fp8*>(q.data) + offset_of(q.strides, at.batch, at.token, head);
  }

  ATTENTILE_HOST_DEVICE Range columns(Range range) const {
    return from_start ? Range{0, range.size()} : range;
  }
};

// How many rows' logits a back end likes to hold at once.
struct ChunkRule {
  int64_t most_bytes;
  int32_t rows_in_wave;  // a chunk is a multiple of this if it can be,
  int32_t rows_in_tile;  // or else of this
};

class IndexerBackendPlan : public BackendPlan {
 public:
  // Each back end has one function of this type.
  using Planner = Status(const IndexerProblem& problem, std::unique_ptr<IndexerBackendPlan>& plan);

  IndexerBackendPlan(const IndexerProblem& problem, const ChunkRule& rule);

  const IndexerProblem& problem() const { return problem_; }
  int32_t chunk_rows() const { return chunk_rows_; }
  size_t workspace_bytes() const final;
  Status run(const IndexerTensors& tensors, void* workspace, const Stream& stream) const;

 private:
  virtual Status score(const LogitsCall& call, const Stream& stream) const = 0;
  virtual Status choose(const TopkCall& call, const Stream& stream) const = 0;

  IndexerProblem problem_;
  int32_t longest_;
  int64_t row_stride_ = 0;  // in the workspace
  int32_t chunk_rows_;
};

}  // namespace attentile
