/* Sparse MLA: each token attends to the slots of a cache that its own list names. The rules of
 * attentile.h hold here too. See docs/v32-attention.md. */
#ifndef ATTENTILE_SPARSE_H_
#define ATTENTILE_SPARSE_H_

#include "attentile/attentile.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum attentile_key_format ATTENTILE_ENUM_BASE {
  ATTENTILE_KEYS_PLAIN = 0, /* head_dim elements of q's type */
  /* 512 E4M3 codes, an FP32 scale for each 128 of them, and 64 BF16. q is not FP16. */
  ATTENTILE_KEYS_656_BYTES = 1,
  /* A page holds each token's 448 E4M3 codes and 64 BF16, and then for each token a UE8M0 scale
   * for every 64 codes and a byte of padding. Only the page stride is read. q is not FP16. */
  ATTENTILE_KEYS_584_BYTES = 2
} attentile_key_format;

typedef struct attentile_key_list_shape {
  int64_t pages; /* a slot is page * page_size + token; there are fewer than 2^31 */
  int64_t page_size;
  int64_t entries; /* of each token's list */
} attentile_key_list_shape;

/* An entry counts if it lies before its list's length and names a slot of the cache, as often as it
 * occurs. No other slot is read. Only the batch and token strides are read. */
typedef struct attentile_key_list {
  attentile_input cache;   /* [pages, page_size, a key]; a quantised one's strides count bytes */
  attentile_input indices; /* INT32 [batch, tokens, entries] */
  attentile_input lengths; /* INT32 [batch, tokens]; may be null */
} attentile_key_list;

/* All heads of a token share its keys, whose first 512 channels are also the values. */
typedef struct attentile_sparse_attention_problem {
  size_t struct_size;
  attentile_backend backend;
  int32_t device;      /* default: ATTENTILE_DEVICE_CPU */
  int32_t cpu_threads; /* default 1 */
  int32_t sm_margin;   /* multiprocessors left free for other kernels */

  attentile_dtype dtype; /* of q and out */
  attentile_key_format key_format;
  int64_t batch;
  int64_t tokens;
  int64_t heads;
  int64_t head_dim; /* 576 or 512 */
  attentile_key_list_shape keys;

  int32_t has_scale; /* 0: 1 / sqrt(head_dim) */
  float scale;       /* positive */
  /* At most this many parts of a list, and then a token's bits depend on no other token.
   * 0: automatic. */
  int32_t num_splits;
  /* As FlashMLA's, the LSE leaves out the sinks, and is +infinity for a row without keys. */
  int32_t flash_mla_lse;
  /* A second list in the same softmax, with a cache of its own in the same format. It has entries
   * only if head_dim is 512. */
  attentile_key_list_shape extra_keys;
  int32_t deterministic; /* the backward pass gives the same bits in every run */
  int32_t reserved;      /* must be zero */
} attentile_sparse_attention_problem;

typedef struct attentile_sparse_attention_tensors {
  size_t struct_size;
  attentile_input q; /* [batch, tokens, heads, head_dim] */
  attentile_key_list keys;
  const float* sinks;          /* [heads]; may be null */
  attentile_output out;        /* [batch, tokens, heads, 512] */
  attentile_output lse;        /* FP32 [batch, tokens, heads], any strides; may be null */
  attentile_output max_logits; /* likewise: the largest among a row's keys, or -infinity */
  /* With these, or with the 584-byte format, max_logits is null. */
  attentile_key_list extra_keys;
} attentile_sparse_attention_tensors;

/* Each has the shape and type of the tensor that it is named after. */
typedef struct attentile_sparse_attention_gradients {
  size_t struct_size;
  attentile_input d_out;
  attentile_input d_lse; /* may be null */
  attentile_output d_q;
  attentile_output d_cache;       /* every slot is written */
  attentile_output d_extra_cache; /* likewise */
  float* d_sinks;                 /* may be null */
} attentile_sparse_attention_gradients;

ATTENTILE_API void attentile_sparse_attention_problem_init(
    attentile_sparse_attention_problem* problem, size_t struct_size);
ATTENTILE_API void attentile_sparse_attention_tensors_init(
    attentile_sparse_attention_tensors* tensors, size_t struct_size);

ATTENTILE_API attentile_status attentile_sparse_attention_plan(
    const attentile_sparse_attention_problem* problem, attentile_plan** plan);

ATTENTILE_API size_t attentile_sparse_attention_workspace_bytes(const attentile_plan* plan);

/* No output may overlap an input or the workspace.
 * On a GPU, the addresses and strides of q, the cache and out must be multiples of 16 bytes. */
ATTENTILE_API attentile_status attentile_sparse_attention_run(
    const attentile_plan* plan, const attentile_sparse_attention_tensors* tensors, void* workspace,
    size_t workspace_bytes, const attentile_stream* stream);

/* The backward pass, for PLAIN keys. See docs/v4-training.md. */
ATTENTILE_API void attentile_sparse_attention_gradients_init(
    attentile_sparse_attention_gradients* gradients, size_t struct_size);

ATTENTILE_API attentile_status attentile_sparse_attention_backward_plan(
    const attentile_sparse_attention_problem* problem, attentile_plan** plan);

ATTENTILE_API size_t
attentile_sparse_attention_backward_workspace_bytes(const attentile_plan* plan);

/* `tensors` is as the forward run left it, with its out and lse, and is only read. On a GPU, the
 * rule of 16 bytes also holds for their gradients. */
ATTENTILE_API attentile_status attentile_sparse_attention_backward_run(
    const attentile_plan* plan, const attentile_sparse_attention_tensors* tensors,
    const attentile_sparse_attention_gradients* gradients, void* workspace, size_t workspace_bytes,
    const attentile_stream* stream);

#ifdef __cplusplus
}
#endif

#endif /* ATTENTILE_SPARSE_H_ */
