// The decode kernels' part of a plan: the instantiation, the splitting, and the launches.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "core/problem.h"
#include "core/splitting.h"
#include "core/status.h"
#include "gpu/decode_call.h"
#include "gpu/decode_params.h"
#include "gpu/plan_parts.h"

namespace attentile::gpu {

class DecodePlan {
 public:
  // Sequences of more than `most_queries` queries are left to an earlier kernel, as are the unused
  // rows if there may be any such.
  DecodePlan(const AttentionProblem& problem, const DecodeKernel& kernel, int multiprocessors,
             int32_t most_queries);

  size_t workspace_bytes() const { return workspace_.bytes(); }
  std::string describe() const;
  Status run(const AttentionTensors& tensors, void* workspace, const Stream& stream) const;
  Status make_schedule(const AttentionTensors& tensors, int32_t* schedule,
                       const Stream& stream) const;

 private:
  void use_clusters_if_they_fit(int64_t most_blocks);
  void plan_parts(int64_t most_blocks);
  Status map_sources(DecodeParams& params) const;
  int32_t blocks() const { return splitting_.team.value() * splitting_.teams.value(); }
  bool cuts_at_shares() const { return splitting_.fixed.most == 0; }

  AttentionProblem problem_;
  const DecodeKernel& kernel_;
  int multiprocessors_;
  Splitting splitting_;  // but for the lengths
  MergeParams merge_{};  // but for the tensors
  int32_t part_rows_ = 0;
  int32_t cluster_parts_ = 1;
  WorkspaceLayout workspace_;
  size_t schedule_offset_ = 0;
  size_t cut_units_offset_ = 0;
  size_t sums_offset_ = 0;
  size_t values_offset_ = 0;
};

// Of the narrowest that serve the problem, the first that fits the card.
Status choose_decode_kernel(const AttentionProblem& problem, const ptx::DeviceInfo& device,
                            const DecodeKernel*& chosen);

Status plan_decode(const AttentionProblem& problem, const ptx::DeviceInfo& device,
                   int32_t most_queries, std::unique_ptr<DecodePlan>& plan);

}  // namespace attentile::gpu
