// The forward operator: from PyTorch's tensors to a plan and a run.
#pragma once

#include "arguments.h"
#include "call.h"
#include "operand.h"

namespace attentile::binding {

Call plan_forward(const AttentionArguments& arguments);
Tensor allocate_out(const Call& call);

// Returns the LSE, or an empty tensor if it was not asked for.
Tensor run_forward(const Call& call, const Tensor& out);

}  // namespace attentile::binding
