// Decoding over few keys: what the host knows of its kernel, and when that is the one to take.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/problem.h"
#include "core/status.h"
#include "gpu/decode_params.h"
#include "gpu/plan_parts.h"
#include "ptx/host_types.h"

namespace attentile::gpu {

inline constexpr int kShortRows = 16;
inline constexpr int kShortWarpKeys = 32;
inline constexpr int kMostShortWarps = 8;

struct ShortDecodeParams : DecodeParams {
  Divisor units;  // of a sequence
  Divisor parts;  // the blocks of a unit
  int32_t warps;
};

constexpr size_t short_warp_bytes(int width) { return size_t{4} * kShortWarpKeys * width; }

// Where a cluster's block receives the others' parts of its own rows.
constexpr size_t short_inbox_bytes(int width) {
  return (kShortRows + kReadsInFlight) * (size_t{4} * width + 16);
}

// `width` is 64 or 128.
Status launch_short_decode(ptx::Launch launch, attentile_dtype dtype, int width,
                           const ShortDecodeParams& params);

class ShortDecodePlan {
 public:
  // None where the decode kernel is the quicker, or the only one with the problem's options.
  static std::optional<ShortDecodePlan> find(const AttentionProblem& problem,
                                             const ptx::DeviceInfo& device);

  size_t workspace_bytes() const { return workspace_.bytes(); }
  std::string describe() const;
  Status run(const AttentionTensors& tensors, void* workspace, const Stream& stream) const;

 private:
  ShortDecodePlan(const AttentionProblem& problem, const ptx::DeviceInfo& device);

  void share_out(const ptx::DeviceInfo& device);
  int32_t unit_rows() const {
    return lesser(splitting_.most_queries * splitting_.group.value(), kShortRows);
  }
  int64_t rounds_of(int64_t parts) const;
  int64_t rounds() const { return rounds_of(parts_); }
  int width() const { return greater(problem_.head_dim, problem_.value_dim) <= 64 ? 64 : 128; }
  int64_t blocks() const { return problem_.batch * units_ * parts_; }

  AttentionProblem problem_;
  Splitting splitting_;
  int32_t units_;  // of a sequence
  int32_t parts_ = 1;
  int32_t warps_ = kMostShortWarps / 2;
  bool in_clusters_ = false;
  int32_t part_rows_ = 0;  // of the workspace, for each block; 0 without a merge kernel
  WorkspaceLayout workspace_;
  size_t sums_offset_ = 0;
  size_t values_offset_ = 0;
};

}  // namespace attentile::gpu
