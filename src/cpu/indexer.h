#pragma once

#include "core/indexer.h"
#include "core/topk.h"

namespace attentile::cpu {

IndexerBackendPlan::Planner plan_indexer;
TopkBackendPlan::Planner plan_topk;

}  // namespace attentile::cpu
