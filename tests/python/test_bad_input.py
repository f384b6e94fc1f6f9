"""Each refusal names the argument, what it got and what it takes."""

import math
import re

import pytest
import torch

import attentile
from harness import DEVICE, batched, gpu_kernels_only, gpu_only, lengths
from paging import FP8


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def call_with(function, **changes):
    """Calls `function` on a sound problem with B=2, Sq=5, Sk=7, H=4, Hk=2, D=16, but for these."""
    sound = {"q": zeros(2, 5, 4, 16), "k": zeros(2, 7, 2, 16), "v": zeros(2, 7, 2, 16)}
    return function(**sound | changes)


def packed_q():
    return {"q": zeros(5, 4, 16), "cu_seqlens_q": lengths([0, 2, 5])}


def packed_k():
    return {"k": zeros(7, 2, 16), "v": zeros(7, 2, 16), "cu_seqlens_k": lengths([0, 2, 7])}


def all_three(*shape, dtype=torch.bfloat16):
    return dict.fromkeys("qkv", zeros(*shape, dtype=dtype))


def paged(**changes):
    """The sound problem's k and v as two pages of 7."""
    return {"page_table": lengths([[0] * 3, [1] * 3]), "seqlens_k": lengths([7, 3])} | changes


def fp8(**changes):
    return paged(k=zeros(2, 7, 2, 16, dtype=FP8), v=zeros(2, 7, 2, 16, dtype=FP8)) | changes


# Each message, with ... for what is left out, and the arguments that should earn it.
WRONG_VALUES = {
    "q has shape [5, 4, 16]; it must be [batch, ...cu_seqlens_q": lambda: {"q": zeros(5, 4, 16)},
    "q has shape []; it must be": lambda: {"q": zeros()},
    "q has shape [2, 5, 4, 16]; ...[tokens, heads, head_dim] with it": lambda: {
        "cu_seqlens_q": lengths([0, 2, 5])
    },
    "k has shape [1, 2, 7, 2, 16]; it must be": lambda: {"k": zeros(1, 2, 7, 2, 16)},
    "k has a batch of 3; it must be that of q, 2": lambda: {"k": zeros(3, 7, 2, 16)},
    "k has shape [2, 7, 2, 8]; its head_dim must be q's, 16": lambda: {"k": zeros(2, 7, 2, 8)},
    "v has shape [2, 6, 2, 16]; ...k's, [2, 7, 2, 16]": lambda: {"v": zeros(2, 6, 2, 16)},
    "v has shape [2, 7, 1, 16]; ...k's": lambda: {"v": zeros(2, 7, 1, 16)},
    "v has shape []; ...k's": lambda: {"v": zeros()},
    "q has 3 heads; ...multiple of k's 2": lambda: {"q": zeros(2, 5, 3, 16)},
    "k_heads is 0; it must be from 1": lambda: all_three(2, 5, 0, 16),
    "head_dim ...is 577; it must be from 1 to 576": lambda: all_three(1, 1, 1, 577),
    "head_dim ...is 0; it must be from 1 to 576": lambda: all_three(1, 1, 1, 0),
    "value_dim ...is 513; it must be from 1 to 512": lambda: {"v": zeros(2, 7, 2, 513)},
    "q_tokens is 2147483648; it must be": lambda: {"q": zeros(16).expand(2, 2**31, 4, 16)},
    "q has dtype float64; it must be bfloat16, float16, float32 or float8_e4m3fn": lambda: (
        all_three(1, 1, 1, 8, dtype=torch.float64)
    ),
    "q has dtype int32; it must be": lambda: all_three(1, 1, 1, 8, dtype=torch.int32),
    "k has dtype float16; it must be q's, bfloat16": lambda: {"k": zeros(2, 7, 2, 16).half()},
    "v has dtype float32; it must be k's, bfloat16": lambda: {"v": zeros(2, 7, 2, 16).float()},
    "q is a torch.sparse_coo tensor; it must be": lambda: {"q": torch.ones(2).to_sparse()},
    "scale is nan; it must be finite": lambda: {"scale": math.nan},
    "scale is inf; it must be finite": lambda: {"scale": 1e300},
    "softcap is -1; it must be finite and positive": lambda: {"softcap": -1.0},
    "dropout is 1; it must be at least 0 and under 1": lambda: {"dropout": 1},
    "dropout is -0.1; it must be at least 0": lambda: {"dropout": -0.1},
    "dropout is nan; it must be at least 0": lambda: {"dropout": math.nan},
    "chunk is -4; it must be from 0": lambda: {"chunk": -4},
    "align is 'top'; it must be 'bottom_right' or 'top_left'": lambda: {"align": "top"},
    "window has 3 entries; it must be a pair": lambda: {"window": (1, 2, 3)},
    f"window[0] is {2**64}; it must fit in 64 bits": lambda: {"window": (2**64, 0)},
    f"q_offset is {2**62}; it must be from": lambda: {"q_offset": 2**62},
    "sm_margin is -1; it must be 0 or more": lambda: {"sm_margin": -1},
    "max_seqlen_q is -1; it must be 0 or more": lambda: {"max_seqlen_q": -1},
    "max_seqlen_k is 6; it must be at least ...7 tokens": lambda: {"max_seqlen_k": 6},
    "max_seqlen_k is ...shape [2]; it must be an int": lambda: {"max_seqlen_k": lengths([7, 7])},
    "sinks has shape [2]; it must be [heads] = [4]": lambda: {"sinks": zeros(2)},
    "sinks has dtype int32; it must be ...float32": lambda: {"sinks": lengths([0] * 4)},
    "alibi_slopes has shape [3]; ...[heads] = [4]": lambda: {"alibi_slopes": zeros(3)},
    "alibi_slopes has shape [4, 2]; ...= [2, 4]": lambda: {"alibi_slopes": zeros(4, 2)},
    "key_mask has dtype int64; it must be bool": lambda: {"key_mask": zeros(2, 7).long()},
    "key_mask has shape [7]; ...[batch, keys] = [2, 7]": lambda: {"key_mask": zeros(7).bool()},
    "key_bias has shape [2, 7]; ...[keys] = [7]": lambda: packed_k() | {"key_bias": zeros(2, 7)},
    "mask has shape [2, 5, 7]; it must broadcast to ...[2, 4, 5, 7]": lambda: {
        "mask": zeros(2, 5, 7)
    },
    "mask has shape [1, 2, 4, 5, 7]; it must broadcast": lambda: {"mask": zeros(1, 2, 4, 5, 7)},
    "mask has dtype uint8; it must be bool, ": lambda: {"mask": zeros(5, 7).byte()},
    "mask was given with cu_seqlens": lambda: packed_q() | {"mask": zeros(5, 7)},
    "cu_seqlens_q has shape [0]; it must be [batch + 1]": lambda: (
        packed_q() | {"cu_seqlens_q": lengths([])}
    ),
    "cu_seqlens_q has dtype bfloat16; it must be int32 or int64": lambda: (
        packed_q() | {"cu_seqlens_q": zeros(3)}
    ),
    "cu_seqlens_k has a batch of 1; it must be that of cu_seqlens_q, 2": lambda: (
        packed_q() | packed_k() | {"cu_seqlens_k": lengths([0, 7])}
    ),
    "seqlens_k has shape [3]; it must be [batch] = [2]": lambda: {"seqlens_k": lengths([1, 1, 1])},
    "out has shape [2, 5, 4, 8]; it must be ...[2, 5, 4, 16]": lambda: {"out": zeros(2, 5, 4, 8)},
    "out has dtype float32; it must be q's, bfloat16": lambda: {"out": zeros(2, 5, 4, 16).float()},
    "out has strides [0, 64, 16, 1], so its elements overlap": lambda: {
        "out": zeros(5, 4, 16).expand(2, 5, 4, 16)
    },
    "out has strides [320, 64, 8, 1], so its elements overlap": lambda: {
        "out": zeros(640).as_strided((2, 5, 4, 16), (320, 64, 8, 1))
    },
    "k has dtype float8_e5m2; it must be q's, bfloat16, or float8_e4m3fn": lambda: {
        "k": zeros(2, 7, 2, 16, dtype=torch.float8_e5m2)
    },
    "v has dtype bfloat16; it must be k's, float8_e4m3fn": lambda: {"k": fp8()["k"]},
    "k has dtype bfloat16; it must be q's, float8_e4m3fn": lambda: {
        "q": zeros(2, 5, 4, 16, dtype=FP8)
    },
    "page_table has shape [3, 4]; ...a batch of 2": lambda: paged(page_table=zeros(3, 4).int()),
    "page_table has shape [2]; it must be": lambda: paged(page_table=lengths([0, 1])),
    "page_table has dtype uint8; it must be int32": lambda: paged(page_table=zeros(2, 1).byte()),
    "page_table has shape [2, 1073741824]; ...at most 1073741823 keys": lambda: paged(
        page_table=lengths(0).expand(2, 2**30)
    ),
    "page_table is on meta; it must be on": lambda: paged(page_table=zeros(2, 1).int().to("meta")),
    "page_table was given with cu_seqlens_k": lambda: paged(**packed_k()),
    "k has shape [7, 2, 16]; it must be [pages, page_size, ": lambda: paged(k=zeros(7, 2, 16)),
    "page_size is 0; it must be from 1": lambda: paged(k=zeros(2, 0, 2, 16), v=zeros(2, 0, 2, 16)),
    "k has strides [448, 64, 32, 2]; a cache is never copied": lambda: paged(
        k=zeros(2, 7, 2, 32)[..., ::2]
    ),
    "v has strides [224, 1, 7, 14]; a cache is never copied": lambda: fp8(
        v=zeros(2, 16, 2, 7, dtype=FP8).transpose(1, 3)
    ),
    "key_mask has shape [2, 7]; ...= [2, 21]": lambda: paged(key_mask=zeros(2, 7).bool()),
    "dropout was given with page_table": lambda: paged(dropout=0.1),
    "k_scale was given, but the cache is not float8_e4m3fn": lambda: paged(k_scale=0.5),
    "v_scale is inf; it must be finite": lambda: fp8(v_scale=math.inf),
    "k_scale has dtype bfloat16; it must be float32": lambda: fp8(k_scale=zeros(2)),
    "v_scale has shape [4]; it must broadcast to ...[2, 2]": lambda: fp8(v_scale=zeros(4).float()),
    "tree_mask has dtype int32; it must be bool": lambda: {"tree_mask": zeros(5, 5).int()},
    "tree_mask has shape [5, 7]; it must be [tokens, ": lambda: {"tree_mask": zeros(5, 7).bool()},
    "tree_mask has shape [3, 5, 5]; ...batch of 2": lambda: {"tree_mask": zeros(3, 5, 5).bool()},
    "tree_mask has shape [4, 4]; it must cover q's 5": lambda: {"tree_mask": zeros(4, 4).bool()},
    "num_splits is -1; it must be 0 or more": lambda: paged(num_splits=-1),
    "num_splits is 257; it must be from 0 to 256": lambda: paged(num_splits=257),
    "schedule has shape [3]; it must be [batch] = [2]": lambda: paged(schedule=lengths([0] * 3)),
    "schedule has dtype int64; it must be int32": lambda: paged(schedule=zeros(2).long()),
    "schedule is on meta; it must be on": lambda: paged(schedule=zeros(2).int().to("meta")),
    "workspace has dtype bfloat16; it must be uint8": lambda: paged(workspace=zeros(2**20)),
    "workspace has shape [4194303]; ...aligned to 16": lambda: paged(
        workspace=zeros(2**22, dtype=torch.uint8)[1:]
    ),
    "workspace is on meta; it must be on": lambda: paged(workspace=zeros(9).byte().to("meta")),
    "k is on meta; it must be on": lambda: {"k": zeros(2, 7, 2, 16).to("meta")},
    "sinks is on meta; it must be on": lambda: {"sinks": zeros(4).to("meta")},
}

WRONG_TYPES = {
    "q has type list; it must be a torch.Tensor": {"q": [1.0]},
    "dropout has type NoneType; it must be a float": {"dropout": None},
    "deterministic has type int; it must be a bool": {"deterministic": 1},
    "v has type NoneType; it must be a torch.Tensor": {"v": None},
    "seqlens_k has type list; it must be a torch.Tensor": {"seqlens_k": [7, 7]},
    "out has type str; it must be a torch.Tensor": {"out": "out"},
    "scale has type str; it must be a float": {"scale": "0.1"},
    "scale has type Tensor; it must be a float": {"scale": torch.tensor(0.1)},
    "causal has type str; it must be a bool": {"causal": "no"},
    "return_lse has type NoneType; it must be a bool": {"return_lse": None},
    "window has type int; it must be a pair": {"window": 128},
    "window[1] has type float; it must be an int": {"window": (1, 2.5)},
    "chunk has type bool; it must be an int": {"chunk": True},
    "q_offset has type Tensor; it must be an int": {"q_offset": torch.tensor(1)},
    "max_seqlen_q has type float; it must be an int": {"max_seqlen_q": 5.0},
    "page_table has type list; it must be a torch.Tensor": {"page_table": [[0], [1]]},
    "k_scale has type str; it must be a torch.Tensor or a float": {"k_scale": "1"},
    "num_splits has type NoneType; it must be an int": {"num_splits": None},
    "num_splits has type bool; it must be an int": {"num_splits": False},
    "batch_invariant has type int; it must be a bool": {"batch_invariant": 1},
    "workspace has type int; it must be a torch.Tensor": {"workspace": 4096},
    "unexpected keyword argument 'dropout_p'": {"dropout_p": 0.1},
}


def pattern(message):
    return ".*".join(map(re.escape, message.split("...")))


@pytest.mark.parametrize("message", WRONG_VALUES)
def test_wrong_value(message):
    changes = WRONG_VALUES[message]()
    for function in (attentile.attention, attentile.explain):
        with pytest.raises(ValueError, match=pattern(message)):
            call_with(function, **changes)
    assert call_with(attentile.is_supported, **changes) is False


@pytest.mark.parametrize("message", WRONG_TYPES)
def test_wrong_type(message):
    for function in (attentile.attention, attentile.explain, attentile.is_supported):
        with pytest.raises(TypeError, match=pattern(message)):
            call_with(function, **WRONG_TYPES[message])
    with pytest.raises(TypeError, match=pattern(message)):
        call_with(attentile.attention, **paged(**WRONG_TYPES[message]))


WRONG_FOR_MLA = {
    "cache has shape [7, 576]; it must be [pages, ": lambda: {"cache": zeros(7, 576)},
    "cache has shape [2, 7, 512]; its width must be q's, 576": lambda: {"cache": zeros(2, 7, 512)},
    "cache has a batch of 3; ...q's, 2": lambda: {"cache": zeros(3, 7, 576), "page_table": None},
    "cache has dtype float16; it must be q's": lambda: {"cache": zeros(2, 7, 576).half()},
    "cache has strides ...never copied": lambda: {"cache": zeros(2, 576, 7).mT},
    "cache is on meta; it must be on": lambda: {"cache": zeros(2, 7, 576).to("meta")},
    "q has shape [8, 576]; it must be": lambda: {"q": zeros(8, 576)},
    "q has 8 heads; ...multiple of k's 3": lambda: {"cache": zeros(2, 7, 3, 576)},
    "value_dim is 0; it must be from 1 to q's width, 576": lambda: {"value_dim": 0},
    "value_dim ...is 576; it must be from 1 to 512": lambda: {"value_dim": 576},
    "cache_scale was given, but the cache is not": lambda: {"cache_scale": 0.5},
    "out has shape [2, 1, 8, 576]; ...[2, 1, 8, 512]": lambda: {"out": zeros(2, 1, 8, 576)},
}


@pytest.mark.parametrize("message", WRONG_FOR_MLA)
def test_wrong_for_mla(message):
    sound = paged(q=zeros(2, 1, 8, 576), cache=zeros(2, 7, 576))
    for function in (attentile.mla.decode, attentile.mla.workspace_bytes):
        with pytest.raises(ValueError, match=pattern(message)):
            function(**sound | WRONG_FOR_MLA[message]())


WRONG_FOR_SCHEDULE = {
    "seqlens_k has shape [1, 2]; it must be [batch]": lambda: {"seqlens_k": lengths([[1, 2]])},
    "seqlens_k has dtype bfloat16; it must be int32": lambda: {"seqlens_k": zeros(2)},
    "cu_seqlens_q has shape [2]; ...[batch + 1] = [3]": lambda: {"cu_seqlens_q": lengths([0, 1])},
    "seqlens_q is on meta; ...seqlens_k's device": lambda: {"seqlens_q": zeros(2).to("meta")},
    "q has 3 heads; ...multiple of k's 2": lambda: {"q_heads": 3},
    "head_dim ...is -3; it must be from 1": lambda: {"head_dim": -3},
    "kv_dtype is torch.int8; it must be": lambda: {"kv_dtype": torch.int8},
    "out has shape [3]; it must be [batch] = [2]": lambda: {"out": lengths([0, 0, 0])},
    "out has dtype int64; it must be int32": lambda: {"out": zeros(2).long()},
    "out has a stride of 2; it must be contiguous": lambda: {"out": lengths([0] * 4)[::2]},
    "out overlaps the lengths": lambda: dict.fromkeys(["out", "seqlens_k"], lengths([7, 3])),
}


@pytest.mark.parametrize("message", WRONG_FOR_SCHEDULE)
def test_wrong_for_schedule(message):
    sound = {"seqlens_k": lengths([7, 3]), "q_heads": 4, "k_heads": 2, "head_dim": 16}
    with pytest.raises(ValueError, match=pattern(message)):
        attentile.schedule(**sound | WRONG_FOR_SCHEDULE[message]())


def test_workspace_too_small_or_in_use():
    q, cache = zeros(1, 1, 4, 64), zeros(1, 4096, 1, 64)
    size = attentile.workspace_bytes(q, cache, cache)
    memory = zeros(max(size, 512), dtype=torch.uint8)
    with pytest.raises(ValueError, match=f"workspace has {size - 1} bytes; this call needs {size}"):
        attentile.attention(q, cache, cache, workspace=memory[: size - 1])
    inside = memory[:512].view(q.dtype).view(q.shape)
    for changes in ({"q": inside}, {"q": q, "out": inside}):
        with pytest.raises(ValueError, match="workspace overlaps an input or out"):
            attentile.attention(k=cache, v=cache, workspace=memory, **changes)


@gpu_kernels_only
def test_cache_that_would_need_a_copy_is_refused():
    refusals = {
        "k has strides ...never copied...16 bytes": paged(k=zeros(2, 7, 2, 20)[..., :16]),
        "v has strides ...offset 1; ...never copied": paged(v=zeros(449)[1:].view(2, 7, 2, 16)),
        "value_dim 20; ...multiples of": paged(v=zeros(2, 7, 2, 20)),
    }
    for message, changes in refusals.items():
        with pytest.raises(NotImplementedError, match=pattern(message)):
            call_with(attentile.attention, **changes)
        assert not call_with(attentile.is_supported, **changes)


@gpu_only
@pytest.mark.parametrize("name", ["k", "v", "out", "sinks", "mask", "seqlens_k"])
def test_tensor_on_another_device(name):
    shape = {"out": (2, 5, 4, 16), "sinks": (4,), "mask": (5, 7)}.get(name, (2, 7, 2, 16))
    tensor = lengths([7, 7]) if name == "seqlens_k" else zeros(*shape)
    with pytest.raises(ValueError, match=f"{name} is on cpu; it must be on q's device, cuda:"):
        call_with(attentile.attention, **{name: tensor.cpu()})


@gpu_kernels_only
def test_fp32_does_not_fall_back_to_the_cpu():
    inputs = batched(1, 4, 4, dtype=torch.float32)
    with pytest.raises(NotImplementedError, match=r"^dtype is fp32.*takes bf16 or fp16"):
        attentile.attention(*inputs)
    assert not attentile.is_supported(*inputs)


@gpu_kernels_only
def test_margin_must_leave_a_multiprocessor():
    with pytest.raises(ValueError, match="sm_margin is 1000; it must be under"):
        call_with(attentile.attention, sm_margin=1000)


def test_named_back_end_that_cannot_serve_raises(monkeypatch):
    other = "cpu" if DEVICE.type == "cuda" else "portable"
    monkeypatch.setenv("ATTENTILE_BACKEND", other)
    with pytest.raises(NotImplementedError, match=f"^the {other} back end"):
        call_with(attentile.attention)
    assert not call_with(attentile.is_supported)


def test_unknown_back_end(monkeypatch):
    monkeypatch.setenv("ATTENTILE_BACKEND", "abacus")
    with pytest.raises(ValueError, match=r"ATTENTILE_BACKEND is 'abacus'.*cpu"):
        call_with(attentile.attention)
