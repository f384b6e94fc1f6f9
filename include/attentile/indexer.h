/* DeepSeek's lightning indexer, and exact top-k. See docs/v32-indexer.md.
 *
 * Both work on batch * tokens rows, each with a range of keys from its start to before its end. A
 * range that ends at or before its start is empty. One that leaves the keys, or is longer than
 * max_seqlen_k, counts as empty and is an error, as is a page outside the pool. A GPU run sets the
 * error flag for these, and a CPU run returns INVALID_ARGUMENT. No output may overlap an input or
 * the workspace. */
#ifndef ATTENTILE_INDEXER_H_
#define ATTENTILE_INDEXER_H_

#include "attentile/attentile.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A bit of the error flag. */
enum { ATTENTILE_BAD_KEY_RANGE = 1 << 12 };

/* logit[row, j] = k_scale[j] * sum over heads of weights[row, h] * max(0, q[row, h] . k[j]) */
typedef struct attentile_indexer_problem {
  size_t struct_size;
  attentile_backend backend;
  int32_t device;      /* default: ATTENTILE_DEVICE_CPU */
  int32_t cpu_threads; /* default 1 */

  int32_t topk;     /* 0: `out` is the logits. Up to 4096: it is their top-k, as attentile_topk's */
  int64_t batch;    /* at most 1 without pages; default 1 */
  int64_t tokens;   /* of each sequence */
  int64_t heads;    /* up to 64, of 128 channels each */
  int64_t k_tokens; /* all the keys, or with pages a sequence's room */
  int64_t pages;    /* of the pool */
  int64_t page_size; /* 0: the keys are not paged. A GPU takes multiples of 8 */

  /* A bound on the ranges' lengths; default -1: none. With it the logits have this many columns,
   * and key j is at column j - start. For top-k it shrinks the workspace. */
  int64_t max_seqlen_k;
  int32_t fill;  /* logits outside the range become -infinity, and not unwritten; default 1 */
  int32_t slots; /* top-k gives each key's row of k, or its slot page * page_size + offset */
} attentile_indexer_problem;

/* On a GPU, the addresses and strides of q, k and k_scale must be multiples of 16 bytes. */
typedef struct attentile_indexer_tensors {
  size_t struct_size;
  attentile_input q;       /* FP8_E4M3 [batch, tokens, heads, 128] */
  attentile_input weights; /* FP32 [batch, tokens, heads]; the batch and token strides are read */
  /* FP8_E4M3 [k_tokens, 128], whose token stride is read. Or pages, whose batch stride is read:
   * each has page_size * 128 codes and then page_size FP32 scales. */
  attentile_input k;
  const float* k_scale;       /* [k_tokens], without pages */
  attentile_input page_table; /* as attention's, with pages */
  const int32_t* starts;      /* [batch * tokens], without pages; null: 0 */
  const int32_t* ends;        /* [batch * tokens]; null: k_tokens */
  /* [batch], in place of `ends`: token i of a sequence sees its keys up to seqlens_k - tokens + i
   */
  const int32_t* seqlens_k;
  /* FP32 [batch, tokens, k_tokens or max_seqlen_k], or INT32 [batch, tokens, topk]. The batch and
   * token strides are read. */
  attentile_output out;
  uint32_t* error_flag; /* device memory that the caller clears; may be null */
} attentile_indexer_tensors;

/* Finds the `topk` largest scores in each row's range, and lists where they are in ascending order,
 * counted from the range's start, and then -1s. Of equal scores the earlier wins, -0 equals +0, and
 * NaN ranks lowest. */
typedef struct attentile_topk_problem {
  size_t struct_size;
  attentile_backend backend;
  int32_t device;      /* default: ATTENTILE_DEVICE_CPU */
  int32_t cpu_threads; /* default 1 */

  int32_t topk;  /* 1 to 4096 */
  int64_t batch; /* default 1 */
  int64_t tokens;
  int64_t k_tokens;  /* the columns of the scores */
  int64_t page_size; /* if not 0, each chosen column is listed as its slot in the cache */
} attentile_topk_problem;

typedef struct attentile_topk_tensors {
  size_t struct_size;
  attentile_input scores; /* FP32 [batch, tokens, k_tokens]; the batch and token strides are read */
  const int32_t* starts;  /* [batch * tokens]; null: 0 */
  const int32_t* ends;    /* [batch * tokens]; null: k_tokens */
  attentile_input page_table; /* as attention's, with page_size */
  attentile_output out;       /* INT32 [batch, tokens, topk]; strides as for the scores */
  uint32_t* error_flag;       /* device memory that the caller clears; may be null */
} attentile_topk_tensors;

ATTENTILE_API void attentile_indexer_problem_init(attentile_indexer_problem* problem,
                                                  size_t struct_size);
ATTENTILE_API void attentile_indexer_tensors_init(attentile_indexer_tensors* tensors,
                                                  size_t struct_size);

ATTENTILE_API attentile_status attentile_indexer_plan(const attentile_indexer_problem* problem,
                                                      attentile_plan** plan);

/* 0 for logits. For top-k it holds the logits of as many rows as fit under 256 MiB, or of one. */
ATTENTILE_API size_t attentile_indexer_workspace_bytes(const attentile_plan* plan);

ATTENTILE_API attentile_status attentile_indexer_run(const attentile_plan* plan,
                                                     const attentile_indexer_tensors* tensors,
                                                     void* workspace, size_t workspace_bytes,
                                                     const attentile_stream* stream);

ATTENTILE_API void attentile_topk_problem_init(attentile_topk_problem* problem, size_t struct_size);
ATTENTILE_API void attentile_topk_tensors_init(attentile_topk_tensors* tensors, size_t struct_size);

ATTENTILE_API attentile_status attentile_topk_plan(const attentile_topk_problem* problem,
                                                   attentile_plan** plan);

ATTENTILE_API attentile_status attentile_topk_run(const attentile_plan* plan,
                                                  const attentile_topk_tensors* tensors,
                                                  const attentile_stream* stream);

#ifdef __cplusplus
}
#endif

#endif /* ATTENTILE_INDEXER_H_ */
