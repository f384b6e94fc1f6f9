"""v4.two_segment_attention, and compat.dsv4 over it."""

import math

import pytest
import torch

from attentile import _two_segment, v4
from attentile._bench.catalogue import select_rows
from attentile._bench.operator_runner import run_operator
from attentile._reference.two_segment import assert_two_segment_accurate
from attentile.compat import dsv4
from harness import (
    DEVICE,
    ON_PORTABLE,
    assert_same,
    compiled,
    cpu_only,
    every_dtype,
    gpu_kernels_only,
    gpu_only,
    randn,
)

BF16 = torch.bfloat16


def inputs(batch, heads, tokens, keys, width=64, dtype=BF16):
    return (
        randn(batch, heads, tokens, width, dtype=dtype),
        randn(batch, keys, width, dtype=dtype),
        randn(batch, width, keys, dtype=dtype),
    )


def run(q, k, v, n_compressed, window_len, **options):
    return v4.two_segment_attention(
        q, k, v, n_compressed=n_compressed, window_len=window_len, **options
    )


def check(q, k, v, n_compressed, window_len, **options):
    options |= {"n_compressed": n_compressed, "window_len": window_len}
    out, lse = v4.two_segment_attention(q, k, v, **options)
    assert_two_segment_accurate(out, lse, q, k, v, **options)
    return out, lse


def by_key(v):
    return v.mT.contiguous().mT


def within_nan(x, before, after):
    """The same numbers, inside longer rows of NaN."""
    padded = torch.nn.functional.pad(x, (before, after), value=math.nan)
    return padded[..., before : before + x.shape[-1]]


V_LAYOUTS = {
    "aligned": lambda v: within_nan(v, 0, -v.shape[-1] % 8),
    "unaligned": lambda v: within_nan(v, 3, v.shape[-1] % 2),
    "by_key": by_key,
}
every_v_layout = pytest.mark.parametrize("lay_out", V_LAYOUTS.values(), ids=V_LAYOUTS)


@pytest.mark.memcheck
@every_v_layout
@pytest.mark.parametrize("width", [64, 128, 256, 512])
def test_head_sizes(width, lay_out):
    q, k, v = inputs(1, 5, 3, 301, width)
    check(q, k, lay_out(v), 200, 101, causal=True, sinks=randn(5))


@pytest.mark.memcheck
@pytest.mark.parametrize("keys", [1, 301])
@pytest.mark.parametrize("lead", [1, 4, 7])
def test_values_whose_memory_ends_inside_16_bytes(lead, keys):
    q, k, v = inputs(2, 5, 1, keys, 128)
    shifted = v.new_empty(lead + v.numel())[lead:].view_as(v).copy_(v)
    check(q, k, shifted, keys - 1, 1)


@every_dtype
def test_dtypes(dtype):
    check(*inputs(2, 3, 1, 75, 128, dtype), 40, 35, scale=0.3, sinks=randn(3, dtype=dtype))


@pytest.mark.memcheck
@pytest.mark.parametrize("keys", [1, 2, 7, 247, 248, 249, 255, 256, 257, 498, 504])
def test_contiguous_values_of_any_length(keys):
    check(*inputs(2, 2, 1, keys), keys // 2, keys - keys // 2)


@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
@pytest.mark.parametrize("sink_mode", ["denominator", "window_bias"])
@pytest.mark.parametrize(
    ("tokens", "n_compressed", "window_len"), [(1, 130, 128), (50, 230, 70), (50, 0, 9), (3, 5, 0)]
)
def test_sinks_and_causal_rules(tokens, n_compressed, window_len, sink_mode, align):
    q, k, v = inputs(2, 3, tokens, 303)
    options = {"sinks": 3 * randn(2, 3, tokens), "sink_mode": sink_mode, "align": align}
    check(q, k, v, n_compressed, window_len, causal=True, **options)


@pytest.mark.parametrize(
    ("options", "weights", "sink_weight"),
    [
        ({}, [[1, 1, 1, 1], [1, 1, 1, 1]], 2),
        ({"causal": True}, [[1, 1, 1, 0], [1, 1, 1, 1]], 2),
        ({"causal": True, "align": "top_left"}, [[1, 1, 0, 0], [1, 1, 1, 0]], 2),
        ({"causal": True, "sink_mode": "window_bias"}, [[1, 2, 2, 0], [1, 2, 2, 2]], 0),
    ],
)
def test_weights_worked_by_hand(options, weights, sink_weight):
    """One compressed entry and a window of three. Channel j of the output is key j's share."""
    q, k, _ = inputs(1, 1, 2, 5)
    v = torch.eye(64, 5, dtype=BF16, device=DEVICE)[None]
    sinks = torch.tensor([math.log(2)], device=DEVICE)
    out, lse = run(0 * q, k, v, 1, 3, sinks=sinks, **options)
    weights = torch.tensor(weights, device=DEVICE)
    totals = weights.sum(1) + sink_weight
    torch.testing.assert_close(out[0, 0, :, :4], (weights / totals[:, None]).to(BF16))
    torch.testing.assert_close(lse[0, 0], totals.log())
    assert not out[..., 4:].any()


@pytest.mark.memcheck
@gpu_kernels_only
@every_v_layout
@pytest.mark.parametrize(("multiprocessors", "keys"), [(2, 500), (3, 1500), (8, 2000)])
def test_several_blocks_share_the_keys(multiprocessors, keys, lay_out, monkeypatch):
    tiles = 2 if ON_PORTABLE else 1
    monkeypatch.setenv("ATTENTILE_EMULATOR_SMS", str(tiles * multiprocessors))
    q, k, v = inputs(1, 31, 2, keys, 128)
    options = {"n_compressed": keys - 300, "window_len": 300, "causal": True, "sinks": randn(31)}
    assert "splits=1 " not in _two_segment.describe(q, k, v, **options)
    first = check(q, k, lay_out(v), **options)
    monkeypatch.setenv("ATTENTILE_EMULATOR_SEED", "1")
    assert_same(run(q, k, lay_out(v), **options), first)


@gpu_kernels_only
def test_blocks_whose_rows_see_none_of_their_keys(monkeypatch):
    monkeypatch.setenv("ATTENTILE_EMULATOR_SMS", "8")
    q, k, v = inputs(1, 2, 40, 1000)
    check(q, k, v, 0, 1000, causal=True, align="top_left")
    hides_window = torch.full((2,), -math.inf, device=DEVICE)
    check(q, k, v, 10, 990, sinks=hides_window, sink_mode="window_bias")


@pytest.mark.memcheck
@every_v_layout
def test_keys_after_the_window_may_hold_nan(lay_out):
    q, k, v = inputs(2, 4, 1, 300)
    clean = check(q, k, lay_out(v), 200, 61)
    k[:, 261:] = v[..., 261:] = math.nan
    assert_same(run(q, k, lay_out(v), 200, 61), clean)


@pytest.mark.parametrize("keys", [0, 9])
@pytest.mark.parametrize("sink_mode", ["denominator", "window_bias"])
def test_both_segments_empty(keys, sink_mode):
    sinks = randn(2, 3, 2)
    out, lse = check(*inputs(2, 3, 2, keys), 0, 0, sinks=sinks, sink_mode=sink_mode)
    assert not out.any()
    assert_same(lse, sinks if sink_mode == "denominator" else sinks - math.inf)


@pytest.mark.parametrize("shape", [(0, 2, 2), (2, 0, 2), (2, 2, 0)])
def test_no_rows(shape):
    out, lse = run(*inputs(*shape, 9), 4, 5, sinks=randn(*shape))
    assert (out.shape, lse.shape) == ((*shape, 64), shape)


def test_infinite_sinks():
    q, k, v = inputs(1, 2, 1, 20)
    out, lse = run(q, k, v, 10, 10, sinks=torch.tensor([math.inf, -math.inf], device=DEVICE))
    assert not out[0, 0].any() and lse[0, 0] == math.inf
    assert_same((out[0, 1], lse[0, 1]), tuple(x[0, 1] for x in run(q, k, v, 10, 10)))


def test_huge_and_rising_logits():
    q, k, v = inputs(1, 2, 1, 600)
    out, _ = run(*(torch.full_like(x, 133120) for x in (q, k, v)), 500, 100)
    assert (out == 133120).all()
    rising = torch.linspace(0, 6, 600, device=DEVICE)[:, None]
    check(q.abs(), (k + rising).to(BF16), v, 500, 100)


def test_any_layout_gives_the_same_bits():
    q, k, v = inputs(2, 3, 4, 40)
    sinks = randn(2, 3, 4)
    clean = check(q, k, v, 30, 10, sinks=sinks)
    tokens_first = q.transpose(1, 2).contiguous().transpose(1, 2)
    assert_same(run(tokens_first, within_nan(k, 8, 8), v, 30, 10, sinks=by_key(sinks)), clean)
    misaligned = within_nan(q, 1, 0), within_nan(k, 3, 0), within_nan(v.mT, 1, 0).mT
    assert_same(run(*misaligned, 30, 10, sinks=sinks), clean)
    every_second = v.repeat_interleave(2, -1)[..., ::2]
    assert_same(run(by_key(q), by_key(k), every_second, 30, 10, sinks=sinks), clean)


def test_shared_tensors():
    q, k, v = inputs(3, 2, 2, 24)
    check(q, k, k.mT, 8, 16)
    check(q[:1].expand_as(q), k[:1].expand_as(k), v[:1].expand_as(v), 8, 16)
    for shape in [(3, 1, 1), (1, 2, 1), (1, 1, 2)]:
        check(q, k, v, 8, 16, sinks=randn(*shape, dtype=BF16))


@pytest.mark.parametrize("strides", [(8, 1), (3, 1), (1, 8)], ids=V_LAYOUTS)
def test_values_are_not_copied(strides):
    """The rows overlap, and a copy would take 256 GiB."""
    batch, keys = 4, 2**26
    q, k, _ = inputs(batch, 2, 1, 1, 512)
    memory = torch.empty(strides[1] * keys + 5000, dtype=BF16, device=DEVICE)
    memory[:5000].normal_()
    check(q, k.expand(-1, keys, -1), memory.as_strided((batch, 512, keys), (8, *strides)), 10, 11)


@pytest.mark.parametrize("layout", ["aligned", "unaligned"])
def test_offsets_beyond_32_bits(layout):
    q, k, v = inputs(2, 2, 1, 24)
    stride = 2**31 + (8 if layout == "aligned" else 3)
    far = torch.empty(stride + v[0].numel(), dtype=BF16, device=DEVICE)
    far = far.as_strided(v.shape, (stride, 24, 1)).copy_(v)
    assert_same(run(q, k, far, 8, 16), run(q, k, v, 8, 16))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"n_compressed": 11}, ValueError, "n_compressed is 11 and window_len is 10.* 20 keys"),
        ({"window_len": 2**63 - 1}, ValueError, "must fit the 20 keys"),
        ({"n_compressed": -1}, ValueError, "n_compressed is -1"),
        ({"window_len": -1}, ValueError, "window_len is -1"),
        ({"window_len": 1.0}, TypeError, "window_len has type float"),
        ({"causal": 1}, TypeError, "causal has type int"),
        ({"sink_mode": "bias"}, ValueError, "sink_mode is 'bias'"),
        ({"align": "left"}, ValueError, "align is 'left'"),
        ({"scale": 0.0}, ValueError, "scale is 0"),
        ({"scale": math.nan}, ValueError, "scale is nan"),
        ({"q": lambda q: q[0]}, ValueError, "q has shape"),
        ({"k": lambda k: k[:1]}, ValueError, "k has shape"),
        ({"k": lambda k: k[:, None]}, ValueError, "k has shape"),
        ({"v": lambda v: v.mT}, ValueError, r"v has shape.*\[batch, head_dim, keys\]"),
        ({"v": lambda v: v.half()}, ValueError, "v has dtype"),
        ({"k": lambda k: k.to("meta")}, ValueError, "k is on meta"),
        ({"sinks": lambda sinks: sinks[:2]}, ValueError, "sinks has shape"),
        ({"sinks": lambda sinks: sinks.expand(2, 3)}, ValueError, "sinks has shape"),
        ({"sinks": lambda sinks: sinks.expand(2, 3, 3)}, ValueError, "sinks has shape"),
        ({"sinks": lambda sinks: sinks.long()}, ValueError, "sinks has dtype"),
        ({"sinks": lambda sinks: sinks.requires_grad_()}, NotImplementedError, "forward only"),
    ],
)
def test_bad_input(change, error, message):
    call = dict(zip("qkv", inputs(2, 3, 1, 20), strict=True))
    call |= {"n_compressed": 10, "window_len": 10, "sinks": randn(3)}
    call |= {name: new(call[name]) if callable(new) else new for name, new in change.items()}
    with pytest.raises(error, match=message):
        v4.two_segment_attention(**call)


@pytest.mark.parametrize("width", [32, 192, 576])
def test_other_head_sizes_are_refused(width):
    with pytest.raises(ValueError, match=f"head_dim is {width}"):
        run(*inputs(1, 1, 1, 4, width), 2, 2)


def test_compiled_once_for_any_lengths(fresh_compiler):
    def attend(q, k, v, n_compressed):
        return run(q, k, v, n_compressed, k.shape[1] - n_compressed, causal=True)

    traced = compiled(attend, dynamic=True)
    for keys, stance in [(30, "default"), (41, "fail_on_recompile")]:
        call = (*inputs(2, 3, 4, keys), keys // 3)
        with torch.compiler.set_stance(stance):
            assert_same(traced(*call), attend(*call))


def test_autocast():
    q, k, v = inputs(1, 2, 1, 9, 64)
    with torch.autocast(q.device.type, torch.float16):
        results = run(q.float(), k, v, 4, 5)
    assert_same(results, run(q, k, v, 4, 5))


@gpu_only
def test_graph_replays_on_new_values():
    q, k, v = inputs(3, 64, 1, 1001, 512)
    run(q, k, v, 873, 128)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(q, k, v, 873, 128)
    v.normal_()
    graph.replay()
    assert_same(results, check(q, k, v, 873, 128))


@gpu_only
@pytest.mark.parametrize("batch", [1, 20, 64, 150])
@pytest.mark.parametrize("keys", [8192, 8189])
def test_real_sizes(batch, keys):
    check(*inputs(batch, 64, 1, keys, 512), keys - 128, 128, causal=True, sinks=randn(64))


def test_fmha_decode_biases_the_window_and_aligns_at_its_start():
    q, k, v = inputs(2, 3, 4, 30, 128)
    sinks = randn(2, 3, 4)
    logits = 0.1 * q.double() @ k.double().mT[:, None]
    logits[..., 20:] += sinks[..., None]
    for token in range(4):
        logits[:, :, token, 20 + min(token + 1, 3) :] = -math.inf
    out, lse = dsv4.fmha_decode(q, k, v, 0.1, 20, 3, True, sinks)
    torch.testing.assert_close(lse, logits.logsumexp(-1).float())
    expected = logits.softmax(-1) @ v.double().mT[:, None]
    torch.testing.assert_close(out.double(), expected, rtol=2**-7, atol=2**-8)
    assert_same(dsv4.fmha_decode(q, k, v, 0.1, 20, 3, 0, None), run(q, k, v, 20, 3, scale=0.1))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("cpu-two-segment-decode", marks=cpu_only),
        pytest.param("v4-two-segment-decode", marks=gpu_only),
    ],
)
def test_benchmark_row(name, short_turns):
    (row,) = select_rows([name])
    result = run_operator(row, (), 1)
    assert (set(result.us), result.failures) == ({"attentile"}, {})
