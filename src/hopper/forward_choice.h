// Which forward kernel serves a problem, with what tiling: a function of shapes alone.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "core/schedule.h"
#include "core/status.h"
#include "hopper/forward_params.h"
#include "ptx/host_types.h"

namespace attentile::hopper {

struct ForwardChoice {
  const ForwardKernel* kernel;
  Tiling tiling;
  int64_t works;  // at most, where lengths are on the device
  bool uneven;    // the works differ in length
};

Status choose_forward(const AttentionProblem& problem, const ptx::DeviceInfo& device,
                      ForwardChoice& choice);

}  // namespace attentile::hopper
