#pragma once

#include "core/problem.h"

namespace attentile::hopper {

AttentionPlanner plan_attention;
BackwardPlanner plan_backward;

}  // namespace attentile::hopper
