"""Every drop-in has its original's parameter names, order and defaults."""

import inspect

import pytest

from attentile.compat import cudnn_nsa, dsv4, fla_nsa, flash_mla, mslk, triton_fp8
from attentile.compat import flash_attn as fa2
from attentile.compat import flash_attn_3 as fa3
from attentile.compat import sageattention as sage

T2 = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
    "alibi_slopes=None, deterministic=False, return_attn_probs=False"
)
CU = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
DESCALES = "q_descale=None, k_descale=None, v_descale=None"
WINDOW = "window_size=(-1, -1), attention_chunk=0, softcap=0.0"
T3 = (
    f"softmax_scale=None, causal=False, qv=None, {DESCALES}, {WINDOW}, num_splits=1, "
    "pack_gqa=None, deterministic=False, sm_margin=0, return_attn_probs=False"
)
CACHE = (
    "rotary_cos=None, rotary_sin=None, cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None"
)
MLA_CU = "cu_seqlens_qo, cu_seqlens_kv, max_seqlen_qo, max_seqlen_kv"
MLA = "dropout_p=0.0, softmax_scale=None, causal=False, deterministic=False, is_varlen=True"
MSLK_CU = "cu_seqlens_q=None, cu_seqlens_k=None, max_seq_len_q=None, max_seq_len_k=None"
CUTE = (
    "softmax_scale=None, causal=False, window_size=(None, None), learnable_sink=None, softcap=0.0, "
    "num_splits=1, pack_gqa=None, deterministic=False"
)
SAGE = "q, k, v, tensor_layout='HND'"
SAGE_CUDA = f"{SAGE}, is_causal=False, qk_quant_gran='per_thread', sm_scale=None"
SAGE_END = "return_lse=False, **kwargs"
NSA_CU = "cum_seqlen_q_tensor=None, cum_seqlen_k_tensor=None"
NSA_OPTIONS = (
    "qk_acc_dtype=torch.float32, pv_acc_dtype=torch.float32, mma_tiler_mn=(128, 128), "
    "is_persistent=False, scale_q=1.0, scale_k=1.0, scale_v=1.0, inv_scale_o=1.0, "
    "scale_softmax=None"
)
NSA_QKV = "q_tensor, k_tensor, v_tensor"
RAGGED = ", ".join(f"{name}_ragged_offset_tensor=None" for name in (*"qkvo", "stats"))
SIGNATURES = {
    fa2.flash_attn_func: f"q, k, v, {T2}",
    fa2.flash_attn_kvpacked_func: f"q, kv, {T2}",
    fa2.flash_attn_qkvpacked_func: f"qkv, {T2}",
    fa2.flash_attn_varlen_func: f"q, k, v, {CU}, {T2}, block_table=None",
    fa2.flash_attn_varlen_kvpacked_func: f"q, kv, {CU}, {T2}",
    fa2.flash_attn_varlen_qkvpacked_func: f"qkv, cu_seqlens, max_seqlen, {T2}",
    fa2.bert_padding.unpad_input: "hidden_states, attention_mask, unused_mask=None",
    fa2.bert_padding.pad_input: "hidden_states, indices, batch, seqlen",
    fa2.bert_padding.index_first_axis: "input, indices",
    fa2.bert_padding.index_put_first_axis: "values, indices, first_axis_dim",
    fa2.layers.rotary.apply_rotary_emb: (
        "x, cos, sin, interleaved=False, inplace=False, seqlen_offsets=0, cu_seqlens=None, "
        "max_seqlen=None"
    ),
    fa3.flash_attn_func: f"q, k, v, {T3}",
    fa3.flash_attn_varlen_func: f"q, k, v, {CU}, seqused_q=None, seqused_k=None, {T3}",
    fa3.flash_attn_qkvpacked_func: (
        f"qkv, softmax_scale=None, causal=False, {DESCALES}, {WINDOW}, deterministic=False, "
        "num_heads_q=None, sm_margin=0, return_attn_probs=False"
    ),
    fa3.flash_attn_combine: "out_partial, lse_partial, out=None, out_dtype=None",
    fa2.flash_attn_with_kvcache: (
        f"q, k_cache, v_cache, k=None, v=None, {CACHE}, block_table=None, softmax_scale=None, "
        "causal=False, window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, "
        "alibi_slopes=None, num_splits=0, return_softmax_lse=False"
    ),
    fa3.flash_attn_with_kvcache: (
        f"q, k_cache, v_cache, k=None, v=None, qv=None, {CACHE}, page_table=None, "
        "cu_seqlens_q=None, cu_seqlens_k_new=None, max_seqlen_q=None, rotary_seqlens=None, "
        f"{DESCALES}, softmax_scale=None, causal=False, {WINDOW}, rotary_interleaved=True, "
        "scheduler_metadata=None, num_splits=0, pack_gqa=None, sm_margin=0, "
        "return_softmax_lse=False"
    ),
    fa3.get_scheduler_metadata: (
        "batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim, "
        "cache_seqlens, qkv_dtype=torch.bfloat16, headdim_v=None, cu_seqlens_q=None, "
        "cu_seqlens_k_new=None, cache_leftpad=None, page_size=None, max_seqlen_k_new=0, "
        "causal=False, window_size=(-1, -1), attention_chunk=0, has_softcap=False, num_splits=0, "
        "pack_gqa=None, sm_margin=0"
    ),
    flash_mla.get_mla_metadata: "*args, **kwargs",
    flash_mla.flash_mla_with_kvcache: (
        "q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, "
        "num_splits=None, softmax_scale=None, causal=False, is_fp8_kvcache=False, indices=None, "
        "attn_sink=None, extra_k_cache=None, extra_indices_in_kvcache=None, topk_length=None, "
        "extra_topk_length=None, out=None"
    ),
    flash_mla.flash_mla_sparse_fwd: (
        "q, kv, indices, sm_scale, d_v=512, attn_sink=None, topk_length=None, out=None"
    ),
    flash_mla.flash_attn_varlen_func: f"q, k, v, {MLA_CU}, {MLA}",
    flash_mla.flash_attn_varlen_kvpacked_func: f"q, kv, {MLA_CU}, head_dim_qk, {MLA}",
    flash_mla.flash_attn_varlen_qkvpacked_func: f"qkv, cu_seqlens, max_seqlen, head_dim_qk, {MLA}",
    mslk.cutlass_blackwell_fmha_func: (
        f"q, k, v, softmax_scale=None, causal=False, {MSLK_CU}, seqlen_kv=None, page_table=None, "
        "seqlen_k=None, window_size=(-1, -1), bottom_right=True, deterministic=False"
    ),
    mslk.cutlass_blackwell_fmha_decode_forward: (
        f"q, k, v, seqlen_kv=None, {MSLK_CU}, softmax_scale=None, causal=False, window_left=-1, "
        "window_right=-1, bottom_right=True, split_k_size=0, use_heuristic=True"
    ),
    mslk.get_splitk_heuristic: "batch, seqlen_kv, kv_heads=1, tile_n=256, sm_count=None",
    mslk.flash_attn_func: (
        f"q, k, v, {CUTE}, mask_mod=None, full_block_cnt=None, full_block_idx=None, "
        "mask_block_cnt=None, mask_block_idx=None"
    ),
    mslk.flash_attn_varlen_func: (
        "q, k, v, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None, "
        f"seqused_q=None, seqused_k=None, page_table=None, {CUTE}, score_mod=None, aux_tensors=None"
    ),
    sage.sageattn: f"{SAGE}, is_causal=False, sm_scale=None, {SAGE_END}",
    sage.sageattn_varlen: f"q, k, v, {CU}, is_causal=False, sm_scale=None, smooth_k=True, **kwargs",
    sage.sageattn_qk_int8_pv_fp16_triton: (
        f"{SAGE}, quantization_backend='triton', is_causal=False, attn_mask=None, sm_scale=None, "
        f"smooth_k=True, {SAGE_END}"
    ),
    sage.sageattn_qk_int8_pv_fp16_cuda: (
        f"{SAGE_CUDA}, pv_accum_dtype='fp32', smooth_k=True, smooth_v=False, {SAGE_END}"
    ),
    sage.sageattn_qk_int8_pv_fp8_cuda: (
        f"{SAGE_CUDA}, pv_accum_dtype='fp32+fp16', smooth_k=True, smooth_v=False, {SAGE_END}"
    ),
    sage.sageattn_qk_int8_pv_fp8_cuda_sm90: (
        f"{SAGE_CUDA}, pv_accum_dtype='fp32+fp32', smooth_k=True, {SAGE_END}"
    ),
    triton_fp8.fp8_attention: "q, k, v, scale=None, key_mask=None, key_bias=None, repair_tau=-1.0",
    dsv4.fmha_decode: "q, k, v, scale_softmax, n_comp, swa_len, is_causal, attn_sink",
    triton_fp8.is_supported: "q, k, v",
    cudnn_nsa.compression_attention_wrapper: (
        f"{NSA_QKV}, {NSA_CU}, enable_lse=False, o_dtype=None, {NSA_OPTIONS}, stream=None"
    ),
    cudnn_nsa.topk_reduction_wrapper: (
        f"q_tensor, k_tensor, lse_tensor, {NSA_CU}, max_s_q=None, max_s_k=None, "
        "acc_dtype=torch.float32, k_value=16, selection_block_size=64, compress_stride=32, "
        "is_causal=True, mma_tiler_mn=(128, 128), scale_softmax=None, current_stream=None"
    ),
    cudnn_nsa.selection_attention_wrapper: (
        f"{NSA_QKV}, block_indices_tensor, block_counts_tensor, {NSA_CU}, block_size=64, "
        "scale_softmax=None, o_dtype=None, acc_dtype=torch.float32, max_s_q=None, max_s_k=None, "
        "stream=None"
    ),
    cudnn_nsa.sliding_window_attention_wrapper: (
        f"{NSA_QKV}, seq_len_q_tensor=None, seq_len_kv_tensor=None, {RAGGED}, left_bound=0, "
        "right_bound=0, is_infer=False, attn_scale=None, o_dtype=None, "
        "intermediate_data_type=torch.float32, compute_data_type=torch.float32, "
        "cudnn_handle=None, stream=None"
    ),
    cudnn_nsa.CompressionAttention: (
        "sample_q, sample_k, sample_v, sample_o, sample_lse=None, sample_cum_seqlen_q=None, "
        f"sample_cum_seqlen_k=None, {NSA_OPTIONS}"
    ),
    cudnn_nsa.CompressionAttention.execute: (
        f"self, {NSA_QKV}, o_tensor, lse_tensor=None, {NSA_CU}, current_stream=None, "
        "skip_compile=False, scale_q=None, scale_k=None, scale_v=None, inv_scale_o=None, "
        "scale_softmax=None"
    ),
    fla_nsa.parallel_nsa: (
        "q, k, v, g_cmp=None, g_slc=None, g_swa=None, block_indices=None, block_counts=16, "
        "block_size=64, window_size=0, scale=None, cu_seqlens=None, head_first=False"
    ),
}


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__name__)
def test_signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == f"({SIGNATURES[function]})"
