#pragma once

#include "core/problem.h"

namespace attentile::cpu {

AttentionPlanner plan_attention;

}  // namespace attentile::cpu
