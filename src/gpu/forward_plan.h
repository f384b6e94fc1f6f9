// The forward kernel's part of a plan: its instantiation, its workspace, and its launches.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "core/problem.h"
#include "core/status.h"
#include "gpu/forward_params.h"
#include "gpu/plan_parts.h"
#include "gpu/tile_choice.h"
#include "ptx/host_types.h"

namespace attentile::gpu {

class ForwardPlan {
 public:
  ForwardPlan(const AttentionProblem& problem, const Choice<ForwardKernel>& choice,
              int multiprocessors, int32_t skipped_queries);

  size_t workspace_bytes() const { return workspace_.bytes(); }
  std::string describe() const;
  Status run(const AttentionTensors& tensors, void* workspace, const Stream& stream) const;

 private:
  Status map_inputs(const AttentionTensors& tensors, ForwardParams& params) const;

  AttentionProblem problem_;
  const ForwardKernel& kernel_;
  int multiprocessors_;
  WorkspaceLayout workspace_;
  SchedulePlan schedule_;
  MaskSummaryPlan summary_;
  MaskTilesPlan mask_tiles_;
};

// `device` comes from admit_problem. Sequences of at most `skipped_queries` queries are left to a
// later kernel; it is 0 unless their lengths are on the device. The plan still checks all lengths
// and clears all unused rows.
Status plan_forward(const AttentionProblem& problem, const ptx::DeviceInfo& device,
                    int32_t skipped_queries, std::unique_ptr<ForwardPlan>& plan);

}  // namespace attentile::gpu
