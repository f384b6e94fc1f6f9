/* The header as a C99 program sees it. */
#include <stdlib.h>

#include "attentile/attentile.h"
#include "attentile/indexer_loss.h"
#include "attentile/nsa.h"
#include "attentile/preparation.h"
#include "attentile/two_segment.h"
#include "attentile/v4_compress.h"

/* One query over two equal keys, so the output is the mean of `values`. */
attentile_status mean_in_c99(const float values[2], float* mean) {
  const float query = 1;
  const float keys[2] = {3, 3};
  attentile_attention_problem problem;
  attentile_attention_problem_init(&problem, sizeof problem);
  problem.backend = ATTENTILE_BACKEND_CPU;
  problem.dtype = ATTENTILE_DTYPE_FP32;
  problem.batch = problem.q_tokens = problem.q_heads = problem.k_heads = 1;
  problem.head_dim = problem.value_dim = 1;
  problem.k_tokens = 2;

  attentile_plan* plan = NULL;
  attentile_status status = attentile_attention_plan(&problem, &plan);
  if (status != ATTENTILE_SUCCESS) return status;

  attentile_attention_tensors tensors;
  attentile_attention_tensors_init(&tensors, sizeof tensors);
  tensors.q.data = &query;
  tensors.k = (attentile_input){keys, {.token = 1}};
  tensors.v = (attentile_input){values, {.token = 1}};
  tensors.out.data = mean;
  void* workspace = malloc(attentile_attention_workspace_bytes(plan));
  status = attentile_attention_run(plan, &tensors, workspace,
                                   attentile_attention_workspace_bytes(plan), NULL);
  free(workspace);
  attentile_plan_destroy(plan);
  return status;
}
