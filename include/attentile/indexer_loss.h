/* The loss that trains DeepSeek's lightning indexer, and its gradients. The rules of attentile.h
 * hold here too. See docs/v4-indexer-loss.md.
 *
 * Over a token's keys j,
 *   logit[j] = sum over g of index_weights[g] * max(0, index_q[g] . index_k[j])
 *   mass[j]  = sum over h of exp(scale * q[h] . k[j] - lse[h])
 *   loss     = KL(mass / sum of mass || softmax(logit))
 * A token's keys are a list, as in sparse.h, or a range, as in indexer.h. No other key is read. */
#ifndef ATTENTILE_INDEXER_LOSS_H_
#define ATTENTILE_INDEXER_LOSS_H_

#include "attentile/attentile.h"
#include "attentile/indexer.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct attentile_indexer_loss_problem {
  size_t struct_size;
  attentile_backend backend;
  int32_t device;      /* default: ATTENTILE_DEVICE_CPU */
  int32_t cpu_threads; /* default 1 */

  attentile_dtype dtype; /* of all queries and keys, and of their gradients */
  int64_t tokens;
  int64_t k_tokens;
  int64_t index_heads;  /* 1 to 64, of 128 channels each */
  int64_t heads;        /* of the main attention; default 1 */
  int64_t head_dim;     /* 576, the default, or 512 */
  int64_t entries;      /* of each token's list; default -1: tokens have ranges */
  int64_t max_seqlen_k; /* a bound on the ranges' lengths; default -1: none */

  int32_t has_scale;     /* 0: 1 / sqrt(head_dim) */
  float scale;           /* positive */
  int32_t deterministic; /* d_index_k has the same bits on every run, as all else always has */
} attentile_indexer_loss_problem;

/* Batch strides are not read. On a GPU, the addresses and strides of queries, keys and their
 * gradients must be multiples of 16 bytes. */
typedef struct attentile_indexer_loss_tensors {
  size_t struct_size;
  attentile_input index_q;       /* [tokens, index_heads, 128] */
  attentile_input index_k;       /* [k_tokens, 128] */
  attentile_input index_weights; /* FP32 [tokens, index_heads]; the token stride is read */
  attentile_input q;             /* [tokens, heads, head_dim] */
  attentile_input k;             /* [k_tokens, head_dim] */
  attentile_input lse;     /* FP32 [tokens, heads], any strides; null: that of the token's keys */
  attentile_input indices; /* INT32 [tokens, entries], with lists */
  const int32_t* lengths;  /* [tokens], with lists; null: entries */
  const int32_t* starts;   /* [tokens], with ranges; null: 0 */
  const int32_t* ends;     /* [tokens], with ranges; null: k_tokens */
  float* loss;             /* [tokens]; the backward run leaves it alone */
  /* [tokens, entries], with lists: each loss's derivatives by its logits. The forward run writes
   * them unless this is null. The backward run reads them, and not q, k or lse. */
  float* logit_gradients;
  uint32_t* error_flag; /* device memory that the caller clears; may be null */
} attentile_indexer_loss_tensors;

/* Each output is written whole. */
typedef struct attentile_indexer_loss_gradients {
  size_t struct_size;
  const float* d_loss; /* [tokens] */
  attentile_output d_index_q;
  attentile_output d_index_k;
  attentile_output d_index_weights; /* FP32; the token stride is read */
} attentile_indexer_loss_gradients;

ATTENTILE_API void attentile_indexer_loss_problem_init(attentile_indexer_loss_problem* problem,
                                                       size_t struct_size);
ATTENTILE_API void attentile_indexer_loss_tensors_init(attentile_indexer_loss_tensors* tensors,
                                                       size_t struct_size);
ATTENTILE_API void attentile_indexer_loss_gradients_init(
    attentile_indexer_loss_gradients* gradients, size_t struct_size);

/* One plan serves both runs. */
ATTENTILE_API attentile_status
attentile_indexer_loss_plan(const attentile_indexer_loss_problem* problem, attentile_plan** plan);

ATTENTILE_API size_t attentile_indexer_loss_workspace_bytes(const attentile_plan* plan);
ATTENTILE_API size_t attentile_indexer_loss_backward_workspace_bytes(const attentile_plan* plan);

/* No output may overlap an input or the workspace, which keeps nothing between runs. */
ATTENTILE_API attentile_status attentile_indexer_loss_run(
    const attentile_plan* plan, const attentile_indexer_loss_tensors* tensors, void* workspace,
    size_t workspace_bytes, const attentile_stream* stream);

ATTENTILE_API attentile_status attentile_indexer_loss_backward_run(
    const attentile_plan* plan, const attentile_indexer_loss_tensors* tensors,
    const attentile_indexer_loss_gradients* gradients, void* workspace, size_t workspace_bytes,
    const attentile_stream* stream);

#ifdef __cplusplus
}
#endif

#endif /* ATTENTILE_INDEXER_LOSS_H_ */
