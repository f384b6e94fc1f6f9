/* attentile's C API. Each operator has a problem (shapes and options), a plan made from it once,
 * and a run that takes the tensors. A run never throws, prints, aborts, allocates or waits for the
 * device. Plans are immutable, so threads and streams may share one. See docs/c-api.md.
 *
 * Structs that begin with `struct_size` only ever grow at the end. Fill them through their init
 * function, and a program keeps working with every later release. */
#ifndef ATTENTILE_ATTENTILE_H_
#define ATTENTILE_ATTENTILE_H_

#include <stddef.h>
#include <stdint.h>

#define ATTENTILE_API __attribute__((visibility("default")))

/* C lets an enum hold any integer. C++ needs telling, or it could not even refuse a wrong one. */
#ifdef __cplusplus
#define ATTENTILE_ENUM_BASE : uint32_t
extern "C" {
#else
#define ATTENTILE_ENUM_BASE
#endif

typedef enum attentile_status ATTENTILE_ENUM_BASE {
  ATTENTILE_SUCCESS = 0,
  ATTENTILE_INVALID_ARGUMENT = 1, /* wrong on every back end */
  ATTENTILE_UNSUPPORTED = 2,      /* valid, but this back end, build or card cannot serve it */
  ATTENTILE_RUNTIME_ERROR = 3     /* CUDA failed, or memory ran out */
} attentile_status;

typedef enum attentile_dtype ATTENTILE_ENUM_BASE {
  ATTENTILE_DTYPE_NONE = 0,
  ATTENTILE_DTYPE_BF16 = 1,
  ATTENTILE_DTYPE_FP16 = 2,
  ATTENTILE_DTYPE_FP32 = 3,
  ATTENTILE_DTYPE_BOOL = 4,     /* one byte; nonzero is true */
  ATTENTILE_DTYPE_FP8_E4M3 = 5, /* no infinities; the largest is 448 */
  ATTENTILE_DTYPE_INT8 = 6
} attentile_dtype;

typedef enum attentile_backend ATTENTILE_ENUM_BASE {
  ATTENTILE_BACKEND_AUTO = 0, /* the ATTENTILE_BACKEND variable if set, else by device */
  ATTENTILE_BACKEND_CPU = 1,
  ATTENTILE_BACKEND_HOPPER = 2,
  ATTENTILE_BACKEND_EMULATED_HOPPER = 3, /* development builds only; takes host memory */
  ATTENTILE_BACKEND_PORTABLE = 4,        /* every GPU from Ampere on */
  ATTENTILE_BACKEND_EMULATED_PORTABLE = 5
} attentile_backend;

/* A device is a CUDA ordinal, or this. */
enum { ATTENTILE_DEVICE_CPU = -1 };

/* Where query i of M sits among N keys: at i + N - M, or at i. */
typedef enum attentile_align ATTENTILE_ENUM_BASE {
  ATTENTILE_ALIGN_BOTTOM_RIGHT = 0,
  ATTENTILE_ALIGN_TOP_LEFT = 1
} attentile_align;

/* Bits of `optional_inputs`: the tensors that every run of the plan passes. */
enum {
  ATTENTILE_INPUT_CU_SEQLENS_Q = 1 << 0,
  ATTENTILE_INPUT_CU_SEQLENS_K = 1 << 1,
  ATTENTILE_INPUT_SEQLENS_Q = 1 << 2,
  ATTENTILE_INPUT_SEQLENS_K = 1 << 3,
  ATTENTILE_INPUT_SINKS = 1 << 4,
  ATTENTILE_INPUT_ALIBI_SLOPES = 1 << 5,
  ATTENTILE_INPUT_KEY_MASK = 1 << 6,
  ATTENTILE_INPUT_KEY_BIAS = 1 << 7,
  ATTENTILE_INPUT_PAGE_TABLE = 1 << 8,
  ATTENTILE_INPUT_TREE_MASK = 1 << 9,
  ATTENTILE_INPUT_K_SCALE = 1 << 10,
  ATTENTILE_INPUT_V_SCALE = 1 << 11,
  ATTENTILE_INPUT_Q_LATENT = 1 << 12,
  ATTENTILE_INPUT_CU_SEQLENS = 1 << 13, /* this and ROTARY_POSITIONS are append_kv's alone */
  ATTENTILE_INPUT_ROTARY_POSITIONS = 1 << 14,
  ATTENTILE_INPUT_Q_SCALE = 1 << 15,
  ATTENTILE_INPUT_OUT_SCALE = 1 << 16
};

/* Bits of `optional_gradients`: what a backward run writes besides the gradients of q, k and v. */
enum {
  ATTENTILE_GRADIENT_SINKS = 1 << 0,
  ATTENTILE_GRADIENT_KEY_BIAS = 1 << 1,
  ATTENTILE_GRADIENT_MASK = 1 << 2
};

/* Bits that a GPU run sets in the caller's error flag. The sequence at fault counts as empty. */
enum {
  ATTENTILE_BAD_CU_SEQLENS_Q = 1 << 0,
  ATTENTILE_BAD_SEQLENS_Q = 1 << 1,
  ATTENTILE_BAD_MAX_SEQLEN_Q = 1 << 2,
  ATTENTILE_BAD_CU_SEQLENS_K = 1 << 3,
  ATTENTILE_BAD_SEQLENS_K = 1 << 4,
  ATTENTILE_BAD_MAX_SEQLEN_K = 1 << 5,
  ATTENTILE_BAD_PAGE_TABLE = 1 << 6, /* only that page's keys count as absent */
  ATTENTILE_BAD_SCHEDULE = 1 << 7,   /* the output is unspecified */
  ATTENTILE_BAD_CU_SEQLENS = 1 << 8, /* dense attention sets none from here on */
  ATTENTILE_BAD_CACHE_ROOM = 1 << 9, /* seqlens_k is negative, or the new tokens do not fit */
  ATTENTILE_BAD_ROTARY_POSITION = 1 << 10
};

/* Strides count elements and are never negative. An axis that a tensor lacks has its stride
 * ignored: `batch` of a packed tensor, for one. The remaining axis is contiguous. */
typedef struct attentile_strides {
  int64_t batch, token, head;
} attentile_strides;

typedef struct attentile_input {
  const void* data;
  attentile_strides strides;
} attentile_input;

typedef struct attentile_output {
  void* data;
  attentile_strides strides;
} attentile_output;

/* Calls task(argument, i) once for each i in [0, count), on any threads, and then returns. */
typedef void (*attentile_parallel_for)(void* context, int32_t count,
                                       void (*task)(void* argument, int32_t index), void* argument);

/* Where a run executes. A null pointer means CUDA's default stream, or the calling thread. */
typedef struct attentile_stream {
  void* cuda_stream;
  attentile_parallel_for parallel_for;
  void* parallel_context;
  void* reserved[5]; /* must be zero */
} attentile_stream;

typedef struct attentile_attention_problem {
  size_t struct_size;
  attentile_backend backend;
  int32_t device;      /* default: ATTENTILE_DEVICE_CPU */
  int32_t cpu_threads; /* how many tasks a CPU run hands to parallel_for at most; default 1 */
  int32_t sm_margin;   /* multiprocessors left free for other kernels */

  attentile_dtype dtype; /* of q, and by default of k, v and out. FP8_E4M3 is forward only */
  uint32_t optional_inputs;
  int64_t batch;
  int64_t q_tokens; /* of each sequence, or of all together with cu_seqlens_q */
  int64_t k_tokens; /* likewise */
  int64_t q_heads;
  int64_t k_heads;
  int64_t head_dim;     /* of q and k */
  int64_t value_dim;    /* of v and out */
  int64_t max_seqlen_q; /* a bound on the lengths in use, which guides tiling; default -1: none */
  int64_t max_seqlen_k;

  int32_t causal;
  attentile_align align;
  int64_t window_left; /* keys visible on each side of the query's own; default -1: all */
  int64_t window_right;
  int64_t chunk;    /* a query sees only its own run of this many positions; 0: off */
  int64_t q_offset; /* added to the positions that masks and ALiBi see */
  int64_t k_offset;

  int32_t has_scale; /* 0: 1 / sqrt(head_dim) */
  float scale;
  float softcap; /* 0: off */

  attentile_dtype mask_dtype; /* NONE; BOOL, where true is visible; FP32 or `dtype`, added */
  int64_t mask_batch;         /* the mask's extents: each 1 (shared) or the problem's own */
  int64_t mask_heads;
  int64_t mask_tokens;

  float dropout;               /* the share of weights that are dropped, from 0 to under 1 */
  int32_t deterministic;       /* backward only: the same bits from every run */
  uint32_t optional_gradients; /* backward only */
  int32_t reserved;            /* must be zero */

  /* Up to reserved_2, these are forward only. */
  attentile_dtype kv_dtype; /* of k and v: FP8_E4M3, or by default NONE, which means `dtype` */
  int32_t num_splits;       /* at most this many parts of a sequence's keys; 0: automatic */
  int32_t batch_invariant;  /* a sequence's bits depend on no other sequence, nor on its place */
  int32_t tree_tokens;      /* tree_mask's extent, which also bounds every sequence's queries */
  int64_t pages;            /* with page_table: of the pool. k_tokens is then a sequence's room */
  int64_t page_size;

  /* FP8_E4M3, or by default NONE, which means `dtype`. For an FP8 q, NONE means BF16, and FP16 is
   * allowed too. */
  attentile_dtype out_dtype;
  int32_t reserved_2; /* must be zero */

  /* NSA's compression attention, forward and backward; 0 and 0: off. Key c then stands for the
   * tokens from c * stride on, and a query sees it once it has seen the last of them. Query i is
   * token i + q_offset. seqlens_k counts tokens and not keys, and with it the queries are a
   * sequence's last tokens. This rule takes the place of `causal` and `align`. */
  int64_t compression_length;
  int64_t compression_stride;

  /* Custom masks, forward and backward, for batched input without lengths or pages. A key must be
   * visible under each that is given, and under every other option. See docs/masks.md. */
  int32_t key_range_count;     /* of each query in key_ranges, up to 8; 0: off */
  int32_t mask_block_size;     /* of block_mask: 64 or 128; 0: off */
  int32_t custom_per_sequence; /* 0: all sequences share the two, whose batch strides are ignored */
  int32_t custom_per_head;     /* likewise for query heads */
} attentile_attention_problem;

typedef struct attentile_attention_tensors {
  size_t struct_size;
  attentile_input q;            /* [batch, q_tokens, q_heads, head_dim] */
  attentile_input k;            /* [batch, k_tokens, k_heads, head_dim] */
  attentile_input v;            /* [batch, k_tokens, k_heads, value_dim] */
  attentile_output out;         /* [batch, q_tokens, q_heads, value_dim] */
  attentile_output lse;         /* FP32 [batch, q_tokens, q_heads], any strides; may be null */
  const int32_t* cu_seqlens_q;  /* [batch + 1] */
  const int32_t* cu_seqlens_k;  /* [batch + 1] */
  const int32_t* seqlens_q;     /* [batch] */
  const int32_t* seqlens_k;     /* [batch] */
  const float* sinks;           /* [q_heads] */
  attentile_input alibi_slopes; /* FP32 [batch, q_heads]; only the batch stride is read */
  attentile_input key_mask;     /* BOOL [batch, k_tokens]; only the batch stride is read */
  attentile_input key_bias;     /* FP32 [batch, k_tokens]; only the batch stride is read */
  attentile_input mask;         /* [mask_batch, mask_tokens, mask_heads, k_tokens] */
  uint32_t* error_flag;         /* device memory that the caller clears; may be null */
  const uint64_t* dropout_seed; /* one random word in device memory, if there is dropout */

  /* INT32 [batch, ceil(k_tokens / page_size)]; only the batch stride is read. With it, k and v are
   * [pages, page_size, k_heads, ...], and their batch stride steps from page to page. */
  attentile_input page_table;
  /* BOOL [batch, tree_tokens, tree_tokens]. Of a sequence's last M keys, its query i of M sees key
   * j only where entry (i, j) is true. The batch and token strides are read. */
  attentile_input tree_mask;
  /* FP32 [batch, k_heads], for FP8: real = stored * scale. The batch and head strides are read. */
  attentile_input k_scale;
  attentile_input v_scale;
  /* [batch, q_tokens, q_heads, value_dim]. With it a score is q.k + q_latent.v, as in MLA. Then
   * head_dim may be 0, the default scale is 1 / sqrt(head_dim + value_dim), and v_scale is k's too.
   */
  attentile_input q_latent;
  const int32_t* schedule; /* from attentile_attention_schedule_run; may be null */

  /* As k_scale, so one for each key head, for an FP8 q and an FP8 out. The output is divided by its
   * scale, rounded to nearest and saturated at 448. A scale of 0 stores 0. */
  attentile_input q_scale;
  attentile_input out_scale;

  /* INT32 [batch, q_tokens, q_heads, key_range_count, 2]. A query sees the union of its
   * [start, end) ranges of keys, whatever they hold. */
  attentile_input key_ranges;
  /* INT32 [batch, blocks of queries, q_heads, blocks of keys]; the last block of each side may be
   * short. 1 shows a whole block, n from 2 up gives it pattern n - 2, and all else hides it. */
  attentile_input block_mask;
  /* [block_pattern_count, size, size / 32]. Query i of a block sees its key j if bit j % 32 of word
   * (i, j / 32) is set. */
  const uint32_t* block_patterns;
  int64_t block_pattern_count;
} attentile_attention_tensors;

/* How fp8_attention quantises and weighs. The defaults are the most accurate. See docs/fp8.md. */
typedef struct attentile_fp8_method {
  size_t struct_size;
  attentile_dtype qk_dtype; /* INT8, the default, or FP8_E4M3 */
  int32_t smooth_v;         /* takes the mean out of V's lopsided channels; default 1 */
  int32_t bit_exp;          /* a weight's byte is a linear function of its logit */
  int32_t lazy_rescale;     /* a row's reference weighs 1, and moves once a key weighs over 256 */
  int32_t diagonal_first;   /* each 128 queries start with the keys at their own place */
  float repair_tau;         /* undoes the rounding of weights from this size up; default -1: off */
} attentile_fp8_method;

/* Each has the shape and type of the tensor that it is named after, unless it says otherwise. */
typedef struct attentile_attention_gradients {
  size_t struct_size;
  attentile_input d_out;
  attentile_input d_lse; /* may be null */
  attentile_output d_q;
  attentile_output d_k;
  attentile_output d_v;
  float* d_sinks;
  attentile_output d_key_bias;
  attentile_output d_mask; /* FP32, summed over each axis that the mask shares */
} attentile_attention_gradients;

/* Writes each sequence's new keys and values into its cache, from token seqlens_k[b] on. */
typedef struct attentile_append_kv_problem {
  size_t struct_size;
  attentile_backend backend;
  int32_t device;      /* default: ATTENTILE_DEVICE_CPU */
  int32_t cpu_threads; /* default 1 */

  attentile_dtype dtype;       /* of k and v */
  attentile_dtype cache_dtype; /* FP8_E4M3, or by default NONE, which means `dtype` */
  uint32_t optional_inputs;    /* CU_SEQLENS, PAGE_TABLE, K_SCALE, V_SCALE, ROTARY_POSITIONS */
  int64_t batch;
  int64_t new_tokens;   /* of each sequence, or of all together with cu_seqlens */
  int64_t cache_tokens; /* a sequence's room */
  int64_t heads;
  int64_t head_dim;  /* of k; up to 576, or 0: there is no k */
  int64_t value_dim; /* of v; likewise */
  int64_t pages;     /* with page_table: of the pool */
  int64_t page_size;

  /* RoPE turns pair u of k's first rotary_dim channels from (a, b) into
   * (a cos - b sin, a sin + b cos), in FP32. */
  int64_t rotary_dim;           /* even; 0: off */
  int64_t rotary_tokens;        /* the positions in the tables */
  attentile_dtype rotary_dtype; /* of the tables: FP32, or by default NONE, which means `dtype` */
  int32_t rotary_interleaved;   /* pair u is channels (2u, 2u + 1), not (u, u + rotary_dim / 2) */
} attentile_append_kv_problem;

typedef struct attentile_append_kv_tensors {
  size_t struct_size;
  /* [batch, cache_tokens, heads, ...], or with page_table [pages, page_size, heads, ...]. They may
   * be parts of one allocation. */
  attentile_output k_cache;
  attentile_output v_cache;
  attentile_input k;          /* [batch, new_tokens, heads, head_dim] */
  attentile_input v;          /* [batch, new_tokens, heads, value_dim] */
  const int32_t* seqlens_k;   /* [batch]: the tokens in the cache. The caller advances them */
  const int32_t* cu_seqlens;  /* [batch + 1]: with it, k and v are packed */
  attentile_input page_table; /* as attention's */
  /* As attention's. stored = real / scale, rounded to nearest with ties to even, and saturated at
   * 448. A scale of 0 stores 0. Every back end stores the same numbers. */
  attentile_input k_scale;
  attentile_input v_scale;
  attentile_input rotary_cos; /* [rotary_tokens, rotary_dim / 2]; only the token stride is read */
  attentile_input rotary_sin;
  const int32_t* rotary_positions; /* [batch]: replaces seqlens_k for the angles */
  uint32_t* error_flag;            /* device memory that the caller clears; may be null */
} attentile_append_kv_tensors;

/* Turns the results of attention over disjoint sets of keys into the result over all of them:
 *
 *   lse = log(sum of exp(lses[p])),  w[p] = exp(lses[p] - lse),  out = sum of w[p] outs[p].
 *
 * A part whose LSE is infinite is empty: its w is 0, and its output may hold NaN. If all are empty,
 * out is 0 and lse is -infinity. There is no backward run. An empty part's gradients are 0, and
 *
 *   d_outs[p] = w[p] d_out,  d_lses[p] = w[p] (d_lse + d_out . (outs[p] - out)). */
typedef struct attentile_merge_states_problem {
  size_t struct_size;
  attentile_backend backend;
  int32_t device;      /* default: ATTENTILE_DEVICE_CPU */
  int32_t cpu_threads; /* default 1 */

  attentile_dtype dtype;     /* of outs: BF16, FP16 or FP32, on every back end */
  attentile_dtype out_dtype; /* likewise, or by default NONE, which means `dtype` */
  int32_t reserved;          /* must be zero */
  int64_t parts;
  int64_t batch;
  int64_t tokens;
  int64_t heads;
  int64_t value_dim;
} attentile_merge_states_problem;

typedef struct attentile_merge_states_tensors {
  size_t struct_size;
  attentile_input outs;     /* the first part's: [batch, tokens, heads, value_dim] */
  attentile_input lses;     /* likewise: FP32 [batch, tokens, heads], any strides */
  int64_t outs_part_stride; /* from one part to the next */
  int64_t lses_part_stride;
  attentile_output out; /* [batch, tokens, heads, value_dim] */
  attentile_output lse; /* FP32 [batch, tokens, heads], any strides; may be null */
} attentile_merge_states_tensors;

typedef struct attentile_plan attentile_plan;

ATTENTILE_API const char* attentile_version(void);

/* The back ends in this build, separated by spaces, as ATTENTILE_BACKEND spells them. */
ATTENTILE_API const char* attentile_built_backends(void);

/* The compute capabilities that the GPU kernels were built for, such as "80 90". Those for 80 also
 * run on 8.6 and 8.9. */
ATTENTILE_API const char* attentile_built_architectures(void);

/* Why this thread's latest failed call failed. Valid until its next failure. */
ATTENTILE_API const char* attentile_last_error(void);

/* SUCCESS for a clear error flag (copied to the host), else INVALID_ARGUMENT and a message. */
ATTENTILE_API attentile_status attentile_check_error_flag(uint32_t flag);

/* Each sets every default. Pass sizeof the struct. */
ATTENTILE_API void attentile_attention_problem_init(attentile_attention_problem* problem,
                                                    size_t struct_size);
ATTENTILE_API void attentile_attention_tensors_init(attentile_attention_tensors* tensors,
                                                    size_t struct_size);

ATTENTILE_API void attentile_attention_gradients_init(attentile_attention_gradients* gradients,
                                                      size_t struct_size);

/* Also the support check: a refusal says why, and leaves *plan null. */
ATTENTILE_API attentile_status attentile_attention_plan(const attentile_attention_problem* problem,
                                                        attentile_plan** plan);

/* The workspace is on the plan's device, aligned to 16 bytes, and may hold anything. Runs that
 * overlap in time need one each. */
ATTENTILE_API size_t attentile_attention_workspace_bytes(const attentile_plan* plan);

/* No output may overlap an input or the workspace.
 * On a GPU, the addresses and strides of q, k, v and out must be multiples of 16 bytes. */
ATTENTILE_API attentile_status attentile_attention_run(const attentile_plan* plan,
                                                       const attentile_attention_tensors* tensors,
                                                       void* workspace, size_t workspace_bytes,
                                                       const attentile_stream* stream);

/* Shares the keys out among the multiprocessors once, for runs that have the same lengths, and so
 * saves each of them that step. Of `tensors`, only the lengths are read. A schedule serves any plan
 * with the same batch: made for other lengths or options, it costs time but is never wrong. It is
 * on the plan's device, and runs only read it. */
ATTENTILE_API size_t attentile_attention_schedule_bytes(const attentile_plan* plan);

ATTENTILE_API attentile_status attentile_attention_schedule_run(
    const attentile_plan* plan, const attentile_attention_tensors* tensors, int32_t* schedule,
    size_t schedule_bytes, const attentile_stream* stream);

/* The backward pass takes the forward's problem and tensors. It reads `out` and `lse`, which must
 * both be there, and overwrites the gradients. On a GPU, the layout rule of q covers d_out, d_q,
 * d_k and d_v too. */
ATTENTILE_API attentile_status attentile_attention_backward_plan(
    const attentile_attention_problem* problem, attentile_plan** plan);

ATTENTILE_API size_t attentile_attention_backward_workspace_bytes(const attentile_plan* plan);

ATTENTILE_API attentile_status attentile_attention_backward_run(
    const attentile_plan* plan, const attentile_attention_tensors* tensors,
    const attentile_attention_gradients* gradients, void* workspace, size_t workspace_bytes,
    const attentile_stream* stream);

/* Attention that quantises q, k and v to 8 bits by itself, in the workspace. Forward only, for head
 * sizes up to 256. It takes attention's problem and tensors, with the lengths, causal, align, the
 * window, chunk, the offsets, scale, sinks, key_mask, key_bias and the custom masks, and refuses
 * other options. A key whose bias is -1e8 or less counts as masked. A null `method` means the
 * defaults. */
ATTENTILE_API void attentile_fp8_method_init(attentile_fp8_method* method, size_t struct_size);

ATTENTILE_API attentile_status
attentile_fp8_attention_plan(const attentile_attention_problem* problem,
                             const attentile_fp8_method* method, attentile_plan** plan);

ATTENTILE_API size_t attentile_fp8_attention_workspace_bytes(const attentile_plan* plan);

ATTENTILE_API attentile_status attentile_fp8_attention_run(
    const attentile_plan* plan, const attentile_attention_tensors* tensors, void* workspace,
    size_t workspace_bytes, const attentile_stream* stream);

/* append_kv and merge_states need no workspace, and are one launch each. They take any layout, and
 * are fastest where addresses and strides are multiples of 16 bytes, widths of 8 and rotary_dim of
 * 16. No output may overlap an input. */
ATTENTILE_API void attentile_append_kv_problem_init(attentile_append_kv_problem* problem,
                                                    size_t struct_size);
ATTENTILE_API void attentile_append_kv_tensors_init(attentile_append_kv_tensors* tensors,
                                                    size_t struct_size);

ATTENTILE_API attentile_status attentile_append_kv_plan(const attentile_append_kv_problem* problem,
                                                        attentile_plan** plan);

/* Never writes outside the caches. A GPU leaves out a sequence with bad offsets, too little room or
 * a position outside the rotary tables, and the tokens of a page outside the pool, and sets the
 * error flag. The CPU refuses the run, and writes nothing. Sequences must not write to one slot. */
ATTENTILE_API attentile_status attentile_append_kv_run(const attentile_plan* plan,
                                                       const attentile_append_kv_tensors* tensors,
                                                       const attentile_stream* stream);

ATTENTILE_API void attentile_merge_states_problem_init(attentile_merge_states_problem* problem,
                                                       size_t struct_size);
ATTENTILE_API void attentile_merge_states_tensors_init(attentile_merge_states_tensors* tensors,
                                                       size_t struct_size);

ATTENTILE_API attentile_status
attentile_merge_states_plan(const attentile_merge_states_problem* problem, attentile_plan** plan);

ATTENTILE_API attentile_status attentile_merge_states_run(
    const attentile_plan* plan, const attentile_merge_states_tensors* tensors,
    const attentile_stream* stream);

/* The back end that a problem's `backend` and `device` select. */
ATTENTILE_API attentile_status attentile_select_backend(attentile_backend requested, int32_t device,
                                                        attentile_backend* selected);

/* Names the back end, kernel, tiles and schedule, for people. Writes as snprintf does, and returns
 * the whole text's length. */
ATTENTILE_API size_t attentile_plan_describe(const attentile_plan* plan, char* text, size_t size);

ATTENTILE_API void attentile_plan_destroy(attentile_plan* plan);

#ifdef __cplusplus
}
#endif

#endif /* ATTENTILE_ATTENTILE_H_ */
