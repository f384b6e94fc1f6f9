/* DeepSeek-V4's attention: a window of recent tokens and compressed entries, under one softmax. The
 * rules of attentile.h hold here too. See docs/v4-attention.md. */
#ifndef ATTENTILE_V4_ATTENTION_H_
#define ATTENTILE_V4_ATTENTION_H_

#include "attentile/attentile.h"
#include "attentile/sparse.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A bit of the error flag: the offsets or the page table of the compressed entries are unsound, or
 * a sequence has too few of them. These runs also set ATTENTILE_BAD_CU_SEQLENS_Q, _CU_SEQLENS_K,
 * _SEQLENS_K, _PAGE_TABLE and _ROTARY_POSITION. */
enum { ATTENTILE_BAD_COMPRESSED = 1 << 13 };

/* Where entry j of sequence b lies. */
typedef enum attentile_entry_layout ATTENTILE_ENUM_BASE {
  ATTENTILE_ENTRIES_BATCHED = 0, /* at j in page b, of `batch` pages */
  ATTENTILE_ENTRIES_PACKED = 1,  /* at cu_seqlens[b] + j in the only page */
  ATTENTILE_ENTRIES_PAGED = 2,   /* at j % page_size in page page_table[b, j / page_size] */
  /* Only for compressed entries with indices, which are then slots: page * page_size + place. */
  ATTENTILE_ENTRIES_SLOTS = 3
} attentile_entry_layout;

typedef struct attentile_entries_shape {
  attentile_entry_layout layout;
  int64_t pages; /* there are fewer than 2^31 slots */
  int64_t page_size;
  int64_t pages_per_sequence; /* for PAGED */
} attentile_entries_shape;

typedef struct attentile_entries {
  attentile_input cache;      /* [pages, page_size, an entry], as in attentile_key_list */
  attentile_input page_table; /* for PAGED: INT32 [batch, pages_per_sequence] */
  const int32_t* cu_seqlens;  /* for PACKED: [batch + 1] */
} attentile_entries;

/* An entry has 512 channels, and is the key and the value of all heads. The queries are the last
 * tokens of their sequence. The one at position p sees the tokens of `kv` from p - window + 1 to p,
 * and the compressed entries under (p + 1) / ratio, or those of them that its indices name. */
typedef struct attentile_v4_attention_problem {
  size_t struct_size;
  attentile_backend backend;
  int32_t device;      /* default: ATTENTILE_DEVICE_CPU */
  int32_t cpu_threads; /* default 1 */
  int32_t sm_margin;   /* multiprocessors left free for other kernels */

  attentile_dtype dtype;           /* of q and out */
  attentile_key_format key_format; /* of both caches: PLAIN or 584_BYTES */
  int32_t packed_q;                /* q, indices and the results have no batch axis */
  int32_t has_indices;
  int64_t batch;
  int64_t tokens; /* of each sequence, or with packed_q of all */
  int64_t heads;
  int64_t topk; /* indices for each token */

  attentile_entries_shape kv;
  attentile_entries_shape compressed;
  int64_t window;   /* default 128 */
  int64_t ratio;    /* 0: there are no compressed entries */
  int64_t k_offset; /* the position of each sequence's first token in kv */

  int64_t rotary_tokens;        /* the positions in the table */
  attentile_dtype rotary_dtype; /* FP32 or `dtype`; by default NONE: the output is not turned */
  int32_t has_scale;            /* 0: 1 / sqrt(512) */
  float scale;                  /* positive */
  /* At most this many parts of a token's keys, and then its bits depend on no other token.
   * 0: automatic. */
  int32_t num_splits;
  int32_t deterministic; /* the backward pass gives the same bits in every run */
  int32_t reserved;      /* must be zero */
} attentile_v4_attention_problem;

typedef struct attentile_v4_attention_tensors {
  size_t struct_size;
  attentile_input q; /* [batch, tokens, heads, 512] */
  attentile_entries kv;
  attentile_entries compressed;
  attentile_input indices;     /* INT32 [batch, tokens, topk] */
  const int32_t* cu_seqlens_q; /* for packed_q: [batch + 1] */
  const int32_t* seqlens_k;    /* [batch]: the tokens in kv, with the queries'; null means all */
  const float* sinks;          /* [heads]; may be null */
  /* [rotary_tokens, 64]: 32 cosines, then 32 sines. The output's last 64 channels, in interleaved
   * pairs, are turned back by row p. */
  attentile_input rotary_table;
  attentile_output out; /* like q */
  attentile_output lse; /* FP32 [batch, tokens, heads], any strides; may be null */
  uint32_t* error_flag; /* device memory that the caller clears; may be null */
} attentile_v4_attention_tensors;

/* Each has the shape and type of the tensor that it is named after. */
typedef struct attentile_v4_attention_gradients {
  size_t struct_size;
  attentile_input d_out;
  attentile_input d_lse; /* may be null */
  attentile_output d_q;
  attentile_output d_kv;         /* every slot is written */
  attentile_output d_compressed; /* likewise */
  float* d_sinks;                /* may be null */
} attentile_v4_attention_gradients;

ATTENTILE_API void attentile_v4_attention_problem_init(attentile_v4_attention_problem* problem,
                                                       size_t struct_size);
ATTENTILE_API void attentile_v4_attention_tensors_init(attentile_v4_attention_tensors* tensors,
                                                       size_t struct_size);

ATTENTILE_API attentile_status
attentile_v4_attention_plan(const attentile_v4_attention_problem* problem, attentile_plan** plan);

ATTENTILE_API size_t attentile_v4_attention_workspace_bytes(const attentile_plan* plan);

/* No output may overlap an input or the workspace.
 * On a GPU, the addresses and strides of q, the caches and out must be multiples of 16 bytes. */
ATTENTILE_API attentile_status attentile_v4_attention_run(
    const attentile_plan* plan, const attentile_v4_attention_tensors* tensors, void* workspace,
    size_t workspace_bytes, const attentile_stream* stream);

/* The backward pass, for PLAIN keys. See docs/v4-training.md. */
ATTENTILE_API void attentile_v4_attention_gradients_init(
    attentile_v4_attention_gradients* gradients, size_t struct_size);

ATTENTILE_API attentile_status attentile_v4_attention_backward_plan(
    const attentile_v4_attention_problem* problem, attentile_plan** plan);

ATTENTILE_API size_t attentile_v4_attention_backward_workspace_bytes(const attentile_plan* plan);

/* `tensors` is as the forward run left it, with its out and lse, and is only read. On a GPU, the
 * rule of 16 bytes also holds for their gradients. */
ATTENTILE_API attentile_status attentile_v4_attention_backward_run(
    const attentile_plan* plan, const attentile_v4_attention_tensors* tensors,
    const attentile_v4_attention_gradients* gradients, void* workspace, size_t workspace_bytes,
    const attentile_stream* stream);

#ifdef __cplusplus
}
#endif

#endif /* ATTENTILE_V4_ATTENTION_H_ */
