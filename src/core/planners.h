// What makes a back end: a planner for each operator.
#pragma once

#include "core/append.h"
#include "core/compress.h"
#include "core/fp8.h"
#include "core/indexer.h"
#include "core/indexer_loss.h"
#include "core/key_segments.h"
#include "core/merge.h"
#include "core/nsa.h"
#include "core/pooling.h"
#include "core/preparation.h"
#include "core/problem.h"
#include "core/sparse_backward.h"
#include "core/topk.h"
#include "core/two_segment.h"

namespace attentile {

struct Planners {
  AttentionPlanner* attention;
  BackwardPlanner* backward;
  AppendPlan::Planner* append_kv;
  MergePlan::Planner* merge_states;
  Fp8Planner* fp8_attention;
  PreparePlan::Planner* prepare_query;
  WritePlan::Planner* write_cache;
  CompressPlan::Planner* compress;
  CompressBackwardPlan::Planner* compress_backward;
  IndexerBackendPlan::Planner* indexer;
  LossPlan::Planner* indexer_loss;
  TopkBackendPlan::Planner* topk;
  SparsePlan::Planner* sparse_attention;
  SparseBackwardPlan::Planner* sparse_backward;
  TwoSegmentPlan::Planner* two_segment_attention;
  PoolPlan::Planner* nsa_compress;
  SelectPlan::Planner* nsa_select;
  SelectionPlan::Planner* nsa_selection;
  SelectionBackwardPlan::Planner* nsa_selection_backward;
};

constexpr const char* backend_name(attentile_backend backend) {
  switch (backend) {
    case ATTENTILE_BACKEND_CPU:
      return "cpu";
    case ATTENTILE_BACKEND_HOPPER:
      return "hopper";
    case ATTENTILE_BACKEND_PORTABLE:
      return "portable";
    case ATTENTILE_BACKEND_EMULATED_HOPPER:
      return "emulated-hopper";
    case ATTENTILE_BACKEND_EMULATED_PORTABLE:
      return "emulated-portable";
    default:
      return "automatic";
  }
}

}  // namespace attentile
