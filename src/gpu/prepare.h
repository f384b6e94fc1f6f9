// The small kernels that may run before an attention kernel.
#pragma once

#include <cstdint>

#include "core/mask_summary.h"
#include "core/problem.h"
#include "core/schedule.h"
#include "core/sequence.h"
#include "core/status.h"
#include "ptx/host_types.h"

namespace attentile::gpu {

// A tensor of 16-bit rows.
struct RowInput {
  attentile_input tensor;
  int32_t columns;

  ATTENTILE_HOST_DEVICE const uint16_t* row(int32_t slab, int32_t token, int32_t head) const {
    return static_cast<const uint16_t*>(tensor.data) + offset_of(tensor.strides, slab, token, head);
  }
};

// A 16-bit tensor with a row for each of a kernel's rows.
struct RowOutput {
  attentile_output tensor;
  int32_t columns;  // 0: there is none
};

struct RowOutputs {
  int32_t heads;
  RowOutput first;
  RowOutput second;
  attentile_output lse;
  attentile_output max_logits{};
};

// `queries` are the kernel's rows, and `keys` its columns.
struct ScheduleParams {
  ScheduleHeader* header;
  ListedSequence* listed;  // null: only the header is reset
  int32_t batch;
  Lengths queries;
  Lengths keys;
  Tiling tiling;
  uint32_t* error_flag;
  RowOutputs outputs;
  int32_t skipped_queries;  // sequences with no more than this are left out of the list
};

// Checks the lengths, lists the sequences, and gives the rows that none of them uses their result.
Status launch_schedule(ptx::Launch launch, const ScheduleParams& params);

struct SummaryParams {
  MaskSummary summary;
  attentile_input mask;
  attentile_dtype dtype;
  int32_t tokens;
  int32_t keys;
};

Status launch_mask_summary(ptx::Launch launch, const SummaryParams& params);

}  // namespace attentile::gpu
