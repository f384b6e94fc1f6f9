// What the host knows of the forward kernels: their shapes, their parameters, and how to start one.
#pragma once

#include <cstdint>
#include <span>

#include "core/mask_summary.h"
#include "core/problem.h"
#include "core/schedule.h"
#include "core/score.h"
#include "ptx/host_types.h"

namespace attentile::hopper {

// One row of kernels.cmake.
struct ForwardShape {
  attentile_dtype dtype;
  int head_dim;
  int value_dim;
  int rows;
  int keys;
  int q_stages;
  int kv_stages;
  bool q_in_registers;
  bool general;  // applies every score option; the others only scale and apply the band
};

struct ForwardSchedule {
  Tiling tiling;
  ScheduleHeader* header;  // null: block b takes works b, b + blocks, and so on
  ListedSequence* listed;  // null: all sequences have the lengths below
  int32_t queries;
  int32_t keys;
  int32_t works;
  SectionOrder order;
};

struct ForwardParams {
  ptx::TensorMap q;
  ptx::TensorMap k;
  ptx::TensorMap v;
  attentile_output out;
  attentile_output lse;
  int32_t value_dim;
  ForwardSchedule schedule;
  SoftmaxScale softmax_scale;
  Score score;
  MaskSummary mask_summary;
};

struct ForwardKernel {
  const char* name;
  ForwardShape shape;
  // Fills in the launch's threads and shared memory.
  Status (*launch)(ptx::Launch launch, const ForwardParams& params);
};

// The kernels in this build.
std::span<const ForwardKernel* const> forward_kernels();

}  // namespace attentile::hopper
