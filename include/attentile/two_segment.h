/* Attention over compressed entries and a window, under one softmax. The rules of attentile.h hold
 * here too. See docs/v4-two-segment.md. */
#ifndef ATTENTILE_TWO_SEGMENT_H_
#define ATTENTILE_TWO_SEGMENT_H_

#include "attentile/attentile.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum attentile_sink_mode ATTENTILE_ENUM_BASE {
  ATTENTILE_SINK_DENOMINATOR = 0, /* a logit that joins the softmax and has no value */
  ATTENTILE_SINK_WINDOW_BIAS = 1  /* added to the logit of each key of the window */
} attentile_sink_mode;

/* All heads and tokens of a batch item share its keys and values. The compressed entries come
 * first and the window follows. Later keys take no part, and may hold NaN. */
typedef struct attentile_two_segment_attention_problem {
  size_t struct_size;
  attentile_backend backend;
  int32_t device;      /* default: ATTENTILE_DEVICE_CPU */
  int32_t cpu_threads; /* default 1 */

  attentile_dtype dtype; /* of q, k, v and out */
  int64_t batch;
  int64_t tokens;
  int64_t heads;
  int64_t head_dim; /* 64, 128, 256 or 512 */
  int64_t keys;
  int64_t n_compressed;
  int64_t window_len; /* at most keys - n_compressed */

  /* Token t sees the window's key u only if u <= t, or at the bottom right (the default) only if
   * u <= t + window_len - tokens. Every token sees every compressed entry. */
  int32_t causal;
  attentile_align align;
  attentile_sink_mode sink_mode;
  int32_t has_scale; /* 0: 1 / sqrt(head_dim) */
  float scale;       /* positive */
  int32_t reserved;  /* must be zero */
} attentile_two_segment_attention_problem;

typedef struct attentile_two_segment_attention_tensors {
  size_t struct_size;
  attentile_input q; /* [batch, tokens, heads, head_dim] */
  attentile_input k; /* [batch, keys, head_dim]; the head stride is not read */
  /* [batch, keys, head_dim], whose head stride steps from one channel to the next. Either that is
   * 1, or V is transposed and its token stride is. */
  attentile_input v;
  attentile_input sinks; /* FP32 [batch, tokens, heads], any strides; may be null */
  attentile_output out;  /* like q */
  attentile_output lse;  /* FP32 [batch, tokens, heads], any strides; may be null */
} attentile_two_segment_attention_tensors;

ATTENTILE_API void attentile_two_segment_attention_problem_init(
    attentile_two_segment_attention_problem* problem, size_t struct_size);
ATTENTILE_API void attentile_two_segment_attention_tensors_init(
    attentile_two_segment_attention_tensors* tensors, size_t struct_size);

ATTENTILE_API attentile_status attentile_two_segment_attention_plan(
    const attentile_two_segment_attention_problem* problem, attentile_plan** plan);

ATTENTILE_API size_t attentile_two_segment_attention_workspace_bytes(const attentile_plan* plan);

/* No output may overlap an input or the workspace.
 * On a GPU, the addresses and strides of q, k, v and out must be multiples of 16 bytes, except for
 * a transposed V. Each of its rows is read from the multiple of 16 bytes at or before its start. */
ATTENTILE_API attentile_status attentile_two_segment_attention_run(
    const attentile_plan* plan, const attentile_two_segment_attention_tensors* tensors,
    void* workspace, size_t workspace_bytes, const attentile_stream* stream);

#ifdef __cplusplus
}
#endif

#endif /* ATTENTILE_TWO_SEGMENT_H_ */
