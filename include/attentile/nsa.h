/* Native Sparse Attention. Its compression and window branches are attentile.h's attention, with
 * compression_length and with window_left. The rules of that header hold here too. See docs/nsa.md.
 */
#ifndef ATTENTILE_NSA_H_
#define ATTENTILE_NSA_H_

#include "attentile/attentile.h"
#include "attentile/v4_attention.h" /* for ATTENTILE_BAD_COMPRESSED */

#ifdef __cplusplus
extern "C" {
#endif

/* Entry c of a sequence is the mean of its `length` tokens from token c * stride. */
typedef struct attentile_nsa_compress_problem {
  size_t struct_size;
  attentile_backend backend;
  int32_t device;      /* default: ATTENTILE_DEVICE_CPU */
  int32_t cpu_threads; /* default 1 */

  attentile_dtype dtype; /* BF16, FP16 or FP32, on every back end */
  int64_t batch;
  int64_t tokens;  /* a sequence's room, or that of all together with cu_seqlens */
  int64_t entries; /* likewise, with cu_entries */
  int64_t heads;
  int64_t dim;
  int64_t length; /* default 32 */
  int64_t stride; /* default 16 */

  /* By default, -1, every row of `entries` is written, and those that no sequence fills are zeros.
   * Otherwise only the entries that end within a sequence's last `new_tokens` tokens are. */
  int64_t new_tokens;
  int64_t pages; /* of x's pool, if its page_size is not 0 */
  int64_t page_size;
  int64_t entry_pages; /* likewise for `entries`, which then needs new_tokens */
  int64_t entry_page_size;
} attentile_nsa_compress_problem;

typedef struct attentile_nsa_compress_tensors {
  size_t struct_size;
  attentile_input x;        /* [batch, tokens, heads, dim], or [pages, page_size, heads, dim] */
  attentile_output entries; /* likewise */
  /* Each of the next five may be null, but for the table of a pool. */
  const int32_t* cu_seqlens; /* [batch + 1]: with it, x is packed */
  const int32_t* cu_entries; /* [batch + 1]: with it, `entries` is */
  const int32_t* seqlens;    /* [batch]: the tokens in use */
  attentile_input page_table;
  attentile_input entry_page_table;
  uint32_t* error_flag; /* device memory that the caller clears; may be null */
} attentile_nsa_compress_tensors;

typedef struct attentile_nsa_compress_gradients {
  size_t struct_size;
  attentile_input d_entries;
  attentile_output d_x;
} attentile_nsa_compress_gradients;

/* Block J is the `block_size` keys from key J * block_size. Each token has a list of blocks for
 * each key head. */
typedef struct attentile_nsa_lists {
  size_t struct_size;
  int32_t block_size; /* a multiple of 16, up to 128; default 64 */
  int32_t count;      /* the entries of a list, up to 512; default 16 */
  /* Of those, a selection gives so many to a sequence's first blocks, and so many to the token's
   * own and those just before it. The defaults are 1 and 2. */
  int32_t first_blocks;
  int32_t local_blocks;
  int32_t gated;    /* selection attention takes gates, and joins the three branches */
  int32_t reserved; /* must be zero */
} attentile_nsa_lists;

/* Both are [batch, q_tokens, k_heads, count]. */
typedef struct attentile_nsa_select_outputs {
  size_t struct_size;
  attentile_output blocks; /* INT32: ascending, and then -1 */
  attentile_output scores; /* FP32: each block's importance, and then -infinity; may be null */
} attentile_nsa_select_outputs;

/* What selection attention takes besides attention's tensors. */
typedef struct attentile_nsa_selection_tensors {
  size_t struct_size;
  attentile_input blocks; /* INT32 [batch, q_tokens, k_heads, count] */
  attentile_input counts; /* INT32 [batch, q_tokens, k_heads]: the entries in use; may be null */
  attentile_output max_logits; /* FP32, like lse: each row's largest; may be null */

  /* Only if gated. `out` is then the sum of the branches' outputs, each times its gate. Those are
   * shaped like `out`, and either input may be null. */
  attentile_input gates; /* FP32 [batch, q_tokens, q_heads, 3]: compression, selection, window */
  attentile_input compression_out;
  attentile_input window_out;
  attentile_output selection_out; /* may be null, but a backward run reads it in place of `out` */
} attentile_nsa_selection_tensors;

/* Only if gated, and each for a tensor that is present. */
typedef struct attentile_nsa_selection_gradients {
  size_t struct_size;
  attentile_output d_gates;
  attentile_output d_compression_out;
  attentile_output d_window_out;
} attentile_nsa_selection_gradients;

ATTENTILE_API void attentile_nsa_compress_problem_init(attentile_nsa_compress_problem* problem,
                                                       size_t struct_size);
ATTENTILE_API void attentile_nsa_compress_tensors_init(attentile_nsa_compress_tensors* tensors,
                                                       size_t struct_size);
ATTENTILE_API void attentile_nsa_compress_gradients_init(
    attentile_nsa_compress_gradients* gradients, size_t struct_size);
ATTENTILE_API void attentile_nsa_lists_init(attentile_nsa_lists* lists, size_t struct_size);
ATTENTILE_API void attentile_nsa_select_outputs_init(attentile_nsa_select_outputs* outputs,
                                                     size_t struct_size);
ATTENTILE_API void attentile_nsa_selection_tensors_init(attentile_nsa_selection_tensors* tensors,
                                                        size_t struct_size);
ATTENTILE_API void attentile_nsa_selection_gradients_init(
    attentile_nsa_selection_gradients* gradients, size_t struct_size);

/* One plan serves both passes, which take any layout and no workspace. The backward one reads only
 * the lengths of `tensors`, and takes neither pages nor new_tokens. */
ATTENTILE_API attentile_status
attentile_nsa_compress_plan(const attentile_nsa_compress_problem* problem, attentile_plan** plan);

ATTENTILE_API attentile_status attentile_nsa_compress_run(
    const attentile_plan* plan, const attentile_nsa_compress_tensors* tensors,
    const attentile_stream* stream);

ATTENTILE_API attentile_status attentile_nsa_compress_backward_run(
    const attentile_plan* plan, const attentile_nsa_compress_tensors* tensors,
    const attentile_nsa_compress_gradients* gradients, const attentile_stream* stream);

/* Of any plan below. Their problems are attention's, with the lengths, pages, scale and sm_margin.
 * They refuse its other options, but for those that they name. */
ATTENTILE_API size_t attentile_nsa_workspace_bytes(const attentile_plan* plan);

/* Selects each token's most important blocks. It takes the problem and tensors of compression
 * attention after its run, and reads q, k and lse. */
ATTENTILE_API attentile_status attentile_nsa_select_plan(const attentile_attention_problem* problem,
                                                         const attentile_nsa_lists* lists,
                                                         attentile_plan** plan);

ATTENTILE_API attentile_status attentile_nsa_select_run(const attentile_plan* plan,
                                                        const attentile_attention_tensors* tensors,
                                                        const attentile_nsa_select_outputs* outputs,
                                                        void* workspace, size_t workspace_bytes,
                                                        const attentile_stream* stream);

/* Attention over the keys of each token's blocks, and with `causal` only up to its own. A block
 * counts once however often it is listed, and one outside the sequence not at all. */
ATTENTILE_API attentile_status
attentile_nsa_selection_plan(const attentile_attention_problem* problem,
                             const attentile_nsa_lists* lists, attentile_plan** plan);

ATTENTILE_API attentile_status
attentile_nsa_selection_run(const attentile_plan* plan, const attentile_attention_tensors* tensors,
                            const attentile_nsa_selection_tensors* selection, void* workspace,
                            size_t workspace_bytes, const attentile_stream* stream);

/* Always deterministic. */
ATTENTILE_API attentile_status
attentile_nsa_selection_backward_plan(const attentile_attention_problem* problem,
                                      const attentile_nsa_lists* lists, attentile_plan** plan);

ATTENTILE_API attentile_status attentile_nsa_selection_backward_run(
    const attentile_plan* plan, const attentile_attention_tensors* tensors,
    const attentile_nsa_selection_tensors* selection,
    const attentile_attention_gradients* gradients,
    const attentile_nsa_selection_gradients* selection_gradients, void* workspace,
    size_t workspace_bytes, const attentile_stream* stream);

#ifdef __cplusplus
}
#endif

#endif /* ATTENTILE_NSA_H_ */
