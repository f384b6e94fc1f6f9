// The backward operator.
#pragma once

#include "arguments.h"
#include "operand.h"

namespace attentile::binding {

// The last three are float32, and empty unless they were asked for. The mask's has four axes, and
// one entry for each key even if the mask has only one for all.
struct Gradients {
  Tensor q, k, v, sinks, key_bias, mask;
};

Gradients run_backward(const AttentionArguments& arguments, const BackwardArguments& backward);

}  // namespace attentile::binding
