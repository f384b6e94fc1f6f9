// What the forward and the backward plan are both made of.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "core/mask_summary.h"
#include "core/problem.h"
#include "core/schedule.h"
#include "core/status.h"
#include "gpu/device.h"
#include "gpu/kernels.h"
#include "gpu/mask_tiles.h"
#include "gpu/prepare.h"
#include "gpu/tile_choice.h"
#include "ptx/host_types.h"

namespace attentile::gpu {

// Refuses what this back end cannot serve. Leaves out the margin from the device's multiprocessors.
Status admit_problem(const AttentionProblem& problem, ptx::DeviceInfo& device);

// The same for another operator's problem.
template <class Problem>
Status admit_operator(const Problem& problem, int32_t sm_margin, ptx::DeviceInfo& device) {
  AttentionProblem dense{};
  dense.backend = problem.backend;
  dense.device = problem.device;
  dense.sm_margin = sm_margin;
  dense.dtype = problem.dtype;
  return admit_problem(dense, device);
}

Status check_layout(const char* name, const void* data, const Strides& strides,
                    int element_bytes = 2);

template <class Tensor>
Status check_layout(const char* name, const Tensor& tensor, int element_bytes = 2) {
  return check_layout(name, tensor.data, tensor.strides, element_bytes);
}

// Of all the rows that a forward kernel moves.
Status check_forward_layouts(const AttentionProblem& problem, const AttentionTensors& tensors);

// For one block a multiprocessor; each launcher sets its own threads.
ptx::Launch base_launch(const AttentionProblem& problem, int multiprocessors, const Stream& stream);

// Maps tensors of one side for boxes of `heads` by `tokens`. Tokens below 0 are outside a map, so a
// packed sequence reads zeros there, not its neighbour.
class TensorMapper {
 public:
  // An empty side is never read inside, but its map still needs some memory, `spare`, to describe.
  TensorMapper(const AttentionProblem& problem, RowAxis side, int heads, int tokens,
               const void* spare);
  Status map(const attentile_input& tensor, int64_t columns, ptx::TensorMap& map) const;

 private:
  ptx::TensorLayout layout_;
  bool empty_;
};

// Hands out consecutive parts of a workspace, each aligned to 16 bytes.
class WorkspaceLayout {
 public:
  size_t add(size_t bytes) {
    const size_t offset = round_up<size_t>(bytes_, 16);
    if (bytes > 0) bytes_ = offset + bytes;
    return offset;
  }
  size_t bytes() const { return bytes_; }

 private:
  size_t bytes_ = 0;
};

template <class T>
T* part_of(void* workspace, size_t offset) {
  return reinterpret_cast<T*>(static_cast<std::byte*>(workspace) + offset);
}

// One kernel's schedule.
class SchedulePlan {
 public:
  SchedulePlan(const AttentionProblem& problem, const TiledProblem& tiled, int multiprocessors,
               WorkspaceLayout& workspace, int32_t skipped_queries = 0);

  int64_t blocks() const { return blocks_; }
  bool is_static() const { return !shared_queue_; }
  std::string describe(const char* kernel, const TileShape& shape) const;

  // Launches the kernel that makes the schedule, if one is needed, and describes the result.
  Status prepare(const ptx::Launch& launch, const AttentionProblem& problem,
                 const AttentionTensors& tensors, const RowOutputs& outputs, void* workspace,
                 Schedule& schedule) const;

 private:
  TiledProblem tiled_;
  int64_t blocks_;
  int32_t skipped_queries_;
  bool listed_;        // the lengths are on the device
  bool shared_queue_;  // blocks claim works from one counter
  size_t offset_ = 0;
};

class MaskSummaryPlan {
 public:
  MaskSummaryPlan(const AttentionProblem& problem, WorkspaceLayout& workspace)
      : shape_(mask_summary_shape(problem)), offset_(workspace.add(shape_.size())) {}

  Status prepare(const ptx::Launch& launch, const AttentionProblem& problem,
                 const AttentionTensors& tensors, void* workspace, MaskSummary& summary) const;

 private:
  MaskSummary shape_;
  size_t offset_;
};

// For one kernel, whose blocks have `columns`.
class MaskTilesPlan {
 public:
  MaskTilesPlan(const AttentionProblem& problem, const TiledProblem& tiled, int32_t columns,
                WorkspaceLayout& workspace);

  Status prepare(const ptx::Launch& launch, const CustomMask& mask, void* workspace,
                 MaskTiles& tiles) const;

 private:
  MaskTilesParams shape_{};
  size_t cells_ = 0;
  size_t counted_ = 0;
  size_t ranked_ = 0;
};

}  // namespace attentile::gpu
