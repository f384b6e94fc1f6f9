/* What comes before DeepSeek's attention: preparing its queries, and writing its caches. Neither
 * needs a workspace, and each is one launch. See docs/v32-preparation.md and docs/v4-attention.md.
 *
 * Arithmetic is FP32, rounded once to the stored type: to nearest, ties to even, and for E4M3
 * saturated at 448. A row of a rotary table holds 32 cosines and then 32 sines, and turns pair u
 * from (a, b) into (a cos - b sin, a sin + b cos). Interleaved, pair u is channels (2u, 2u + 1),
 * and otherwise (u, u + 32).
 *
 * No tensor has a batch axis. On a GPU, `dtype` is BF16 or FP16, and the addresses and strides of
 * rows are multiples of 16 bytes. There, a token with a position outside a rotary table, or a slot
 * past the cache, is left out and sets the error flag. The CPU refuses the run, and writes nothing.
 */
#ifndef ATTENTILE_PREPARATION_H_
#define ATTENTILE_PREPARATION_H_

#include "attentile/attentile.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A bit of the error flag. These runs also set ATTENTILE_BAD_ROTARY_POSITION. */
enum { ATTENTILE_BAD_SLOT = 1 << 11 };

typedef enum attentile_query_format ATTENTILE_ENUM_BASE {
  ATTENTILE_QUERY_MLA = 0,
  /* DeepSeek-V4's. latent_dim is 448, and each head [q_latent | q_rope] first gets an RMS norm
   * without gains. `out` is not FP8, and may be exactly that head. The indexer's heads have their
   * last 64 channels turned, in interleaved pairs whatever index_interleaved is. */
  ATTENTILE_QUERY_V4 = 1
} attentile_query_format;

/* out = [q_latent | q_rope, turned in interleaved pairs], times 1 / q_scale if it is FP8.
 *
 * Each of the indexer's heads has its first 64 channels turned, and is divided by the least power
 * of two s, from 2^-22 up, that brings it within 448. Its weight becomes
 * (weight * s) * index_weight_scale. */
typedef struct attentile_prepare_query_problem {
  size_t struct_size;
  attentile_backend backend;
  int32_t device;      /* default: ATTENTILE_DEVICE_CPU */
  int32_t cpu_threads; /* default 1 */

  attentile_dtype dtype;     /* of q_rope, q_latent and index_q */
  attentile_dtype out_dtype; /* FP8_E4M3, or by default NONE, which means `dtype` */
  int32_t int64_positions;   /* else they are int32 */
  int64_t tokens;
  int64_t heads;
  int64_t latent_dim;           /* 512, or 0: there is no q_latent */
  int64_t rotary_tokens;        /* the positions in the table */
  attentile_dtype rotary_dtype; /* FP32, or by default NONE, which means `dtype` */

  attentile_dtype index_rotary_dtype; /* likewise */
  int64_t index_rotary_tokens;
  int64_t index_heads; /* 0: there is no indexer */
  int32_t index_interleaved;
  attentile_dtype index_weights_dtype; /* BF16, FP16, FP32, or by default NONE: `dtype` */
  double index_weight_scale;           /* rounded to FP32; default 1 */

  attentile_query_format format;
  float norm_eps; /* for V4; default 1e-6 */
} attentile_prepare_query_problem;

/* No output may overlap another or an input, except that `out` may be exactly `q_rope`. */
typedef struct attentile_prepare_query_tensors {
  size_t struct_size;
  const void* positions;        /* [tokens] */
  attentile_input q_rope;       /* [tokens, heads, 64] */
  attentile_input q_latent;     /* [tokens, heads, latent_dim] */
  attentile_input rotary_table; /* [rotary_tokens, 64] */
  const float* q_scale;         /* one, for FP8; null means 1; 0 or a subnormal stores 0 */
  attentile_output out;         /* [tokens, heads, latent_dim + 64] */

  attentile_input index_q;            /* [tokens, index_heads, 128] */
  attentile_input index_weights;      /* [tokens, index_heads], any strides */
  attentile_input index_rotary_table; /* [index_rotary_tokens, 64] */
  attentile_output index_q_out;       /* FP8_E4M3, like index_q */
  attentile_output index_weights_out; /* FP32, like index_weights */
  uint32_t* error_flag;               /* device memory that the caller clears; may be null */
} attentile_prepare_query_tensors;

/* What write_cache stores for a token. c is k after an RMS norm, and r is k_rope, turned in
 * interleaved pairs. */
typedef enum attentile_write_format ATTENTILE_ENUM_BASE {
  ATTENTILE_WRITE_MLA = 0,     /* [c | r], 576 of `dtype` */
  ATTENTILE_WRITE_MLA_FP8 = 1, /* [c | r] / cache_scale, 576 of E4M3 */
  /* 656 bytes: c's 512 E4M3 codes, an FP32 scale for each 128 of them, and r in BF16. */
  ATTENTILE_WRITE_SPARSE_MLA = 2,
  /* 132 bytes: k after a layer norm, turned and quantised as index_q is. A page holds 128 codes
   * for each of its tokens, and then an FP32 scale for each. */
  ATTENTILE_WRITE_INDEXER = 3,
  /* c with its last 64 channels turned, in interleaved pairs: 512 of `dtype`. */
  ATTENTILE_WRITE_V4_PLAIN = 4,
  /* The same, rounded to BF16, in 584 bytes. A page holds each token's 448 E4M3 codes and 64 turned
   * channels in BF16, and then for each token a UE8M0 scale for every 64 codes, and a zero byte. */
  ATTENTILE_WRITE_V4_584_BYTES = 5
} attentile_write_format;

typedef struct attentile_write_cache_problem {
  size_t struct_size;
  attentile_backend backend;
  int32_t device;      /* default: ATTENTILE_DEVICE_CPU */
  int32_t cpu_threads; /* default 1 */

  attentile_write_format format;
  attentile_dtype dtype;        /* of k and k_rope */
  attentile_dtype norm_dtype;   /* FP32 or `dtype`; by default NONE: k is not normalised */
  attentile_dtype rotary_dtype; /* FP32, or by default NONE, which means `dtype` */
  float norm_eps;               /* default 1e-6 */
  int32_t int64_positions;      /* else they are int32 */
  int32_t int64_slots;          /* likewise */
  int32_t index_interleaved;    /* for INDEXER */
  int32_t tight_scales; /* for SPARSE_MLA: the largest magnitude / 448, not a power of two */
  int64_t tokens;
  int64_t pages;
  int64_t page_size;
  int64_t rotary_tokens; /* the positions in the table */
} attentile_write_cache_problem;

/* The cache may not overlap an input, and no two tokens may have one slot. */
typedef struct attentile_write_cache_tensors {
  size_t struct_size;
  /* [pages, page_size, ...]. INDEXER's has only the batch stride, which on every back end is a
   * multiple of 4 bytes, as its address and SPARSE_MLA's strides are. A GPU needs no more of it.
   * The same holds for V4_584_BYTES, with 8 bytes. */
  attentile_output cache;
  const void* slots;            /* [tokens]: page * page_size + offset; negative for padding */
  const void* positions;        /* [tokens]; those of padding may be anything */
  attentile_input k;            /* [tokens, 512], or for INDEXER [tokens, 128] */
  attentile_input k_rope;       /* [tokens, 64]; INDEXER and V4's formats have none */
  attentile_input rotary_table; /* [rotary_tokens, 64] */
  const void* norm_weight;      /* one for each channel of k */
  const void* norm_bias;        /* likewise, for INDEXER; null means 0 */
  const float* cache_scale;     /* one, for MLA_FP8; null means 1, and 0 stores 0 */
  uint32_t* error_flag;         /* device memory that the caller clears; may be null */
} attentile_write_cache_tensors;

ATTENTILE_API void attentile_prepare_query_problem_init(attentile_prepare_query_problem* problem,
                                                        size_t struct_size);
ATTENTILE_API void attentile_prepare_query_tensors_init(attentile_prepare_query_tensors* tensors,
                                                        size_t struct_size);
ATTENTILE_API attentile_status
attentile_prepare_query_plan(const attentile_prepare_query_problem* problem, attentile_plan** plan);
ATTENTILE_API attentile_status attentile_prepare_query_run(
    const attentile_plan* plan, const attentile_prepare_query_tensors* tensors,
    const attentile_stream* stream);

ATTENTILE_API void attentile_write_cache_problem_init(attentile_write_cache_problem* problem,
                                                      size_t struct_size);
ATTENTILE_API void attentile_write_cache_tensors_init(attentile_write_cache_tensors* tensors,
                                                      size_t struct_size);
ATTENTILE_API attentile_status
attentile_write_cache_plan(const attentile_write_cache_problem* problem, attentile_plan** plan);
ATTENTILE_API attentile_status
attentile_write_cache_run(const attentile_plan* plan, const attentile_write_cache_tensors* tensors,
                          const attentile_stream* stream);

#ifdef __cplusplus
}
#endif

#endif /* ATTENTILE_PREPARATION_H_ */
