#pragma once

#include "core/problem.h"

namespace attentile::cpu {

AttentionPlanner plan_attention;
BackwardPlanner plan_backward;

}  // namespace attentile::cpu
