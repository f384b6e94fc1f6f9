#pragma once

#include "core/problem.h"

namespace attentile::hopper {

AttentionPlanner plan_attention;

}  // namespace attentile::hopper
