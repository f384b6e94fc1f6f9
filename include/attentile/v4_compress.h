/* DeepSeek-V4's compressor, which pools each `ratio` tokens into one entry. The rules of
 * preparation.h hold here too, but a GPU also takes FP32. See docs/v4-compress.md.
 *
 * Entry i is, channel by channel, the mean of its members' content under a softmax of their gates
 * plus position_bias[position % ratio]. It then gets an RMS norm, and has its last 64 channels
 * turned, in interleaved pairs, by row i * ratio of the table.
 *
 *   ratio  width         members of entry i
 *   128    head_dim      tokens 128i to 128i + 127
 *   4      2 * head_dim  the first halves of tokens 4i - 4 to 4i - 1, where there are any,
 *                        and the second halves of tokens 4i to 4i + 3
 */
#ifndef ATTENTILE_V4_COMPRESS_H_
#define ATTENTILE_V4_COMPRESS_H_

#include "attentile/attentile.h"
#include "attentile/preparation.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Bits of the error flag. These runs also set ATTENTILE_BAD_CU_SEQLENS, _PAGE_TABLE and
 * _ROTARY_POSITION. A GPU leaves out the entry of a bad page, and otherwise the whole sequence. */
enum {
  ATTENTILE_BAD_PAST_SEQLENS = 1 << 14, /* negative, or the new entries do not fit */
  ATTENTILE_BAD_STATE_ROW = 1 << 15
};

typedef struct attentile_v4_compress_problem {
  size_t struct_size;
  attentile_backend backend;
  int32_t device;      /* default: ATTENTILE_DEVICE_CPU */
  int32_t cpu_threads; /* default 1 */

  attentile_dtype dtype;        /* of content, gate and state; like the next three, a float type */
  attentile_dtype out_dtype;    /* for V4_PLAIN; by default NONE, which means `dtype` */
  attentile_dtype rotary_dtype; /* by default NONE, which means `dtype` */
  attentile_dtype norm_dtype;   /* by default NONE: there is no norm */
  float norm_eps;               /* default 1e-6 */

  int32_t packed; /* content and gate have no batch axis, and come with cu_seqlens */
  int64_t batch;
  int64_t tokens;        /* of each sequence, or if packed of all */
  int64_t ratio;         /* 4 or 128 */
  int64_t head_dim;      /* 512 or 128 */
  int64_t rotary_tokens; /* the positions in the table */

  int64_t state_row_count;
  int64_t state_tokens; /* 0: there is no state. Else at least an entry's members, 8 or 128 */

  /* V4_PLAIN, the default. V4_584_BYTES needs a head_dim of 512, and INDEXER one of 128; both
   * quantise the entry after rounding it to BF16. */
  attentile_write_format format;
  /* With neither of these, entry i of sequence b is at place i in page b. */
  int32_t paged;          /* it is at i % page_size in page page_table[b, i / page_size] */
  int32_t packed_entries; /* it is at cu_seqlens[b] / ratio + i in the only page; needs no state */
  int64_t pages;
  int64_t page_size;
  int64_t pages_per_sequence; /* if paged */
} attentile_v4_compress_problem;

/* No byte that the cache or the state uses may be in another tensor, and no two sequences may share
 * a row of the state or a slot. Slots that get no entry are left as they are. */
typedef struct attentile_v4_compress_tensors {
  size_t struct_size;
  attentile_input content;      /* [batch, tokens, width] */
  attentile_input gate;         /* likewise */
  const float* position_bias;   /* [ratio, width], contiguous */
  const void* norm_weight;      /* [head_dim] */
  attentile_input rotary_table; /* [rotary_tokens, 64] */
  const int32_t* cu_seqlens;    /* [batch + 1], if packed */

  /* [state_rows, state_tokens, 2, width]: the content and the gate of a sequence's latest tokens,
   * each at position % state_tokens. It needs no initialising. */
  attentile_output state;
  const int32_t* past_seqlens; /* [batch], with a state: the tokens before these; null means 0 */
  /* [batch], with a state: each sequence's row, or for padding a negative one. Null means b. */
  const int32_t* state_rows;

  attentile_output cache;     /* [pages, page_size, ...], as write_cache takes it */
  attentile_input page_table; /* INT32 [batch, pages_per_sequence], if paged */
  uint32_t* error_flag;       /* device memory that the caller clears; may be null */
} attentile_v4_compress_tensors;

/* Every element of each output is written. */
typedef struct attentile_v4_compress_gradients {
  size_t struct_size;
  attentile_input d_entries;  /* like the cache */
  attentile_output d_content; /* like content */
  attentile_output d_gate;    /* likewise */
  float* d_position_bias;     /* like position_bias */
  float* d_norm_weight;       /* [head_dim], if there is a norm */
} attentile_v4_compress_gradients;

ATTENTILE_API void attentile_v4_compress_problem_init(attentile_v4_compress_problem* problem,
                                                      size_t struct_size);
ATTENTILE_API void attentile_v4_compress_tensors_init(attentile_v4_compress_tensors* tensors,
                                                      size_t struct_size);
ATTENTILE_API void attentile_v4_compress_gradients_init(attentile_v4_compress_gradients* gradients,
                                                        size_t struct_size);

ATTENTILE_API attentile_status
attentile_v4_compress_plan(const attentile_v4_compress_problem* problem, attentile_plan** plan);
ATTENTILE_API attentile_status
attentile_v4_compress_run(const attentile_plan* plan, const attentile_v4_compress_tensors* tensors,
                          const attentile_stream* stream);

/* The problem is a forward pass's, with V4_PLAIN, no state and no page table. The run ignores
 * `cache`. On one device, the same inputs give the same bits. */
ATTENTILE_API attentile_status attentile_v4_compress_backward_plan(
    const attentile_v4_compress_problem* problem, attentile_plan** plan);
ATTENTILE_API size_t attentile_v4_compress_backward_workspace_bytes(const attentile_plan* plan);
ATTENTILE_API attentile_status attentile_v4_compress_backward_run(
    const attentile_plan* plan, const attentile_v4_compress_tensors* tensors,
    const attentile_v4_compress_gradients* gradients, void* workspace, size_t workspace_bytes,
    const attentile_stream* stream);

#ifdef __cplusplus
}
#endif

#endif /* ATTENTILE_V4_COMPRESS_H_ */
