// The arguments of a custom mask. The Python package gives the ranges as [batch, heads, queries,
// 2 × ranges] and the blocks as [batch, heads, down, across], with 1 for an axis that is shared.
#pragma once

#include "arguments.h"
#include "attentile/attentile.h"
#include "inputs.h"

namespace attentile::binding {

void describe_custom_mask(const AttentionArguments& arguments,
                          attentile_attention_problem& problem);

void add_custom_mask(const AttentionArguments& arguments, Inputs& inputs,
                     attentile_attention_tensors& tensors);

}  // namespace attentile::binding
