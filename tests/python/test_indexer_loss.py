"""indexer.kl_loss and its gradients."""

import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.functional import kl_div, pad

import attentile
from attentile import indexer, mla, v4
from attentile._bench.indexer_loss import IndexerLoss
from attentile._reference import indexer_loss as reference
from harness import (
    DEVICE,
    ON_CPU,
    ON_GPU,
    assert_same,
    coin,
    compiled,
    cpu_only,
    every_dtype,
    gpu_kernels_only,
    gpu_only,
    lengths,
    randn,
)
from layouts import LAYOUTS

both_modes = pytest.mark.parametrize("deterministic", [False, True])


def problem(tokens=2, keys=40, heads=3, index_heads=4, width=512, dtype=torch.bfloat16):
    """index_q, index_k, index_weights, q, k, and the losses' gradients."""
    return [
        randn(tokens, index_heads, 128, dtype=dtype),
        randn(keys, 128, dtype=dtype),
        randn(tokens, index_heads) * (128 * index_heads) ** -0.5,
        (2 * randn(tokens, heads, width)).to(dtype),
        randn(keys, width, dtype=dtype),
        randn(tokens),
    ]


def lists(tokens=2, entries=20, keys=40):
    return torch.randint(keys, (tokens, entries), dtype=torch.int32, device=DEVICE)


def run(*inputs, function=indexer.kl_loss, **options):
    """The loss, and its three gradients."""
    leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    loss = function(*leaves, *inputs[3:5], **options)
    return loss.detach(), *torch.autograd.grad(loss, leaves, inputs[5])


def check(*inputs, deterministic=False, max_seqlen_k=None, **options):
    results = run(*inputs, deterministic=deterministic, max_seqlen_k=max_seqlen_k, **options)
    reference.assert_accurate(results, *inputs, **options)
    return results


def test_two_keys_by_hand():
    index_q, index_k, weights, q, k, d_loss = (torch.zeros_like(x) for x in problem(1, 2, 2, 2))
    index_q[0, :, 0], index_k[:, 0] = lengths([1, -1]), lengths([2, 1])
    q[0, 0, 0], k[0, 0], weights[0, 0], weights[0, 1], d_loss[0] = 1, 1, 0.5, 7, 4
    loss, d_q, d_k, d_weights = run(index_q, index_k, weights, q, k, d_loss, scale=math.log(3))
    # The heads give the first key 3/4 and 1/2, and the logits are 1 and 1/2.
    target, predicted = 5 / 8, 1 / (1 + math.exp(-0.5))
    expected = target * math.log(target / predicted)
    expected += (1 - target) * math.log((1 - target) / (1 - predicted))
    step = 4 * (predicted - target)
    assert loss.item() == pytest.approx(expected, abs=1e-6)
    assert d_weights[0].tolist() == pytest.approx([step, 0], rel=1e-3)
    assert d_q[0, :, 0].tolist() == pytest.approx([step / 2, 0], rel=2e-2)
    assert d_k[:, 0].tolist() == pytest.approx([step / 2, -step / 2], rel=2e-2)


@pytest.mark.parametrize("result", range(4))
def test_reference_notices_an_error_of_three_percent(result):
    inputs = problem()
    results = list(check(*inputs))
    results[result] = results[result] * 1.03
    with pytest.raises(AssertionError, match=reference.Results._fields[result]):
        reference.assert_accurate(results, *inputs)


@pytest.mark.memcheck
@both_modes
@every_dtype
def test_lists(dtype, deterministic):
    inputs = problem(2, 200, 20, 64, 576, dtype)
    check(*inputs, indices=lists(2, 150, 200), scale=0.07, deterministic=deterministic)


@pytest.mark.memcheck
@both_modes
def test_ranges(deterministic):
    bounds = {"starts": lengths([0, 3, 70, 9, 100, 5]), "ends": lengths([1, 68, 100, 9, 20, -1])}
    check(*problem(6, 100, index_heads=32), **bounds, deterministic=deterministic)


@pytest.mark.parametrize("has_lse", [False, True])
@pytest.mark.parametrize(
    ("heads", "index_heads", "width"),
    [(1, 1, 576), (64, 33, 512), (65, 17, 576), (128, 64, 576), (130, 8, 512)],
)
def test_head_counts(heads, index_heads, width, has_lse):
    lse = 6 + 2 * randn(heads, 1) if has_lse else None
    check(*problem(1, 37, heads, index_heads, width), lse=lse)


@pytest.mark.parametrize("entries", [1, 31, 32, 33, 48, 64, 65, 129])
def test_list_lengths(entries):
    check(*problem(1), indices=lists(1, entries))


def test_a_range_is_its_list():
    inputs, ends = problem(3), lengths([40, 1, 17])
    indices = torch.arange(40, device=DEVICE).expand(3, 40)
    assert_same(
        run(*inputs, ends=ends, deterministic=True),
        run(*inputs, indices=indices, lengths=ends, deterministic=True),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights(dtype):
    inputs = problem()
    inputs[2] = inputs[2].to(dtype)
    check(*inputs)


@pytest.mark.memcheck
@both_modes
def test_what_does_not_count_may_be_nan(deterministic):
    inputs, indices = problem(5, 60), 2 * lists(5, 140, 30)
    invalid = lengths([-1, 60, 2**31 - 1, -(2**31)])[lists(5, 140, 4)]
    indices = torch.where(coin(5, 140), indices, invalid)
    indices[0, :70] = indices[1] = -1
    indices[2, 50:] = indices[3] = 1
    options = {"indices": indices, "lengths": lengths([140, 140, 50, -3, 1000])}
    for x in (inputs[1], inputs[4]):
        x[1::2] = torch.nan
    for x in (inputs[0], inputs[2], inputs[3], inputs[5]):
        x[[1, 3]] = torch.nan
    loss, d_q, d_k, d_weights = check(*inputs, **options, deterministic=deterministic)
    assert not any(x.any() for x in (loss[[1, 3]], d_q[[1, 3]], d_weights[[1, 3]], d_k[1::2]))
    assert loss[[0, 2, 4]].all()


def test_wide_indices_do_not_wrap():
    indices = lengths([[3, 2**32 + 5, 7, -(2**32) + 1]], torch.int64)
    d_k = check(*problem(1, index_heads=32), indices=indices)[2]
    assert d_k.any(1).nonzero().flatten().tolist() == [3, 7]


@both_modes
@pytest.mark.parametrize("spoiled", range(6))
def test_nan_that_counts_reaches_only_its_tokens_results(spoiled, deterministic):
    inputs = problem(2, 8)
    options = {"starts": lengths([0, 4]), "ends": lengths([4, 8]), "deterministic": deterministic}
    _, _, clean, _ = run(*inputs, **options)
    inputs[spoiled].view(-1)[0] = torch.nan
    loss, d_q, d_k, d_weights = run(*inputs, **options)
    assert loss.isnan().tolist() == [spoiled != 5, False]
    assert all(x[0].isnan().all() and x[1].isfinite().all() for x in (d_q, d_weights))
    assert d_k[:4].isnan().all()
    torch.testing.assert_close(d_k[4:], clean[4:], rtol=2**-7, atol=1e-9)


@both_modes
@pytest.mark.parametrize(
    ("tokens", "keys", "entries"), [(0, 5, 3), (0, 5, None), (2, 0, 3), (2, 0, None), (2, 5, 0)]
)
def test_nothing_to_compare(tokens, keys, entries, deterministic):
    indices = None if entries is None else lists(tokens, entries, 5)
    results = check(*problem(tokens, keys), indices=indices, deterministic=deterministic)
    assert not any(x.any() for x in results)


def test_lse_of_sparse_attention():
    inputs, indices = problem(heads=16, width=576), lists()
    q, k = inputs[3:5]
    _, own = mla.sparse_attention(q, k, indices, return_lse=True)
    sinks = 4 + 4 * randn(16)
    _, with_sinks = mla.sparse_attention(q, k, indices, sinks=sinks, return_lse=True)
    plain = run(*inputs, indices=indices)[0]
    torch.testing.assert_close(
        check(*inputs, indices=indices, lse=own)[0], plain, rtol=1e-4, atol=0
    )
    assert (check(*inputs, indices=indices, lse=with_sinks)[0] != plain).all()


@cpu_only
def test_target_is_v4s_probabilities_of_its_compressed_entries():
    index_q, index_k, weights, q, entries, _ = problem(24, 6, dtype=torch.float32)
    kv, sinks, at = randn(24, 512), 2 + randn(3), torch.arange(24)
    _, lse = v4.attention(
        q[None], kv[None], entries[None], ratio=4, window=5, sinks=sinks, return_lse=True
    )
    ends = (at + 1) // 4
    loss = indexer.kl_loss(index_q, index_k, weights, q, entries, ends=ends, lse=lse[0])
    assert not loss[:3].any()
    for token in range(3, 24):
        end = ends[token]
        keys = torch.cat([entries[:end], kv[max(token - 4, 0) : token + 1]])
        scores = torch.cat([q[token] @ keys.T * 512**-0.5, sinks[:, None]], 1)
        target = scores.softmax(1)[:, :end].sum(0)
        logits = weights[token] @ (index_q[token] @ index_k[:end].T).relu()
        expected = kl_div(logits.log_softmax(0), target / target.sum(), reduction="sum")
        assert loss[token].item() == pytest.approx(expected.item(), abs=1e-5)


def test_autocast():
    inputs = problem()[:5]
    with torch.autocast(DEVICE.type, torch.bfloat16):
        loss = indexer.kl_loss(*(x.float() for x in inputs))
    assert_same(loss, indexer.kl_loss(*inputs))


@cpu_only
def test_an_exported_program_can_be_trained():
    inputs, indices = problem(), lists()

    class Loss(torch.nn.Module):
        def forward(self, index_q, index_k, weights, q, k):
            return indexer.kl_loss(index_q, index_k, weights, q, k, indices=indices)

    program = torch.export.export(Loss(), tuple(inputs[:5])).module()
    assert_same(run(*inputs, function=program), run(*inputs, indices=indices))


def test_torch_func_is_refused():
    index_q, *others = problem()[:5]
    with pytest.raises(NotImplementedError, match=r"kl_loss does not support torch\.func"):
        torch.func.grad(lambda x: indexer.kl_loss(x, *others).sum())(index_q)


def test_heads_whose_probability_lies_elsewhere():
    lse = torch.tensor([[300, 301, 299], [math.inf, 4, -math.inf], [math.inf] * 3], device=DEVICE)
    loss, d_q, _, _ = check(*problem(3), lse=lse.T)
    assert (loss != 0).tolist() == d_q.flatten(1).any(1).tolist() == [True, True, False]


def test_huge_scores():
    inputs = problem(1, 8)
    for x in inputs[3:5]:
        x.fill_(133120)
    uniform = [*inputs[:3], torch.zeros_like(inputs[3]), *inputs[4:]]
    assert_same(run(*inputs), run(*uniform))


@both_modes
@pytest.mark.parametrize(
    ("dtype", "weight", "size", "d_loss"),
    [
        (torch.float16, 2**-24, 2**12, 2**12),
        (torch.float16, 2**24, 2**-12, 2**-4),
        (torch.bfloat16, 1, 1, 2**-90),
        (torch.bfloat16, 1, 1, 2.0**90),
    ],
)
def test_range_of_the_gradients_factors(dtype, weight, size, d_loss, deterministic):
    index_q, index_k, weights, q, k, ones = problem(dtype=dtype)
    inputs = (index_q * size, index_k * size, weights * weight, q, k, ones.fill_(d_loss))
    assert check(*inputs, deterministic=deterministic)[2].any()


def test_exact_sums_hold_the_largest_terms():
    """Each token pulls the two keys apart as hard as its bound allows."""
    index_q, index_k, weights, q, k, d_loss = (torch.ones_like(x) for x in problem(16, 2, 1, 1))
    k[0], index_k[1] = -1, 2
    d_k = run(index_q, index_k, -1.99 * weights, q, k, d_loss, deterministic=True)[2]
    assert_same(d_k.float(), 31.875 * lengths([[-1], [1]]).expand(2, 128))


@pytest.mark.parametrize("kind", ["lists", "ranges"])
def test_deterministic_mode(kind, monkeypatch):
    tokens = 2000 if ON_GPU else 6
    inputs = problem(tokens, 12)
    options = {"indices": lists(tokens, 30, 12)} if kind == "lists" else {}
    first = run(*inputs, **options, deterministic=True)
    try:
        torch.use_deterministic_algorithms(True)
        for seed in (1, 2):
            monkeypatch.setenv("ATTENTILE_EMULATOR_SEED", str(seed))
            assert_same(run(*inputs, **options), first)
    finally:
        torch.use_deterministic_algorithms(False)


@gpu_kernels_only
def test_exact_sums_do_not_depend_on_the_tokens_order():
    """Two huge terms cancel, and in FP32 would take with them whatever was added between."""
    inputs = [x[[0, 0, 0]] if len(x) == 2 else x for x in problem(2, 8)]
    sums = []
    for d_loss in ([2**24, -(2**24), 1], [2**24, 1, -(2**24)], [1, 2**24, -(2**24)]):
        inputs[5] = lengths(d_loss, torch.float32)
        sums.append(run(*inputs, deterministic=True)[2])
    assert sums[0].any()
    assert_same(sums[1:], sums[:2])


@cpu_only
@pytest.mark.parametrize("isa", ["baseline", "avx2", "avx512"])
def test_any_threads_give_the_same_bits(isa, monkeypatch):
    monkeypatch.setenv("ATTENTILE_CPU_ISA", isa)
    inputs, indices = problem(9, 300, 40, 64, dtype=torch.float32), lists(9, 200, 300)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = check(*inputs, indices=indices)
        torch.set_num_threads(3)
        assert_same(run(*inputs, indices=indices), alone)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("kind", ["lists", "ranges"])
def test_tokens_are_taken_in_chunks(kind, monkeypatch):
    """Rows so long that a chunk holds few of them. Only their starts are used."""
    monkeypatch.setenv("ATTENTILE_EMULATOR_SMS", "1")
    tokens = 1100 if ON_GPU else 70 if ON_CPU else 9
    inputs, used = problem(tokens, 20, 1, 1), 1 + lists(1, tokens, 20)[0]
    if kind == "lists":
        check(*inputs, indices=lists(1, 2**15, 20).expand(tokens, -1), lengths=used)
    else:
        for keys in (1, 4):
            inputs[keys] = pad(inputs[keys], (0, 0, 0, 2**15), value=torch.nan)
        check(*inputs, ends=used)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(layout):
    inputs = problem(2, 8)
    options = {"indices": lists(2, 6, 8), "lengths": lengths([6, 4]), "lse": 5 + randn(3, 2)}
    moved = {name: layout(x) for name, x in options.items()}
    assert_same(
        run(*map(layout, inputs), **moved, deterministic=True),
        run(*inputs, **options, deterministic=True),
    )


def test_only_the_indexer_is_trained():
    leaves = [x.requires_grad_() for x in (*problem()[:5], 5 + randn(3, 2))]
    indexer.kl_loss(*leaves[:5], lse=leaves[5], deterministic=True).sum().backward()
    assert [x.grad is None for x in leaves] == [False] * 3 + [True] * 3
    expected = run(*leaves[:5], torch.ones(2, device=DEVICE), lse=leaves[5], deterministic=True)
    assert_same([x.grad for x in leaves[:3]], list(expected[1:]))
    assert not indexer.kl_loss(*(x.detach() for x in leaves[:3]), *leaves[3:5]).requires_grad


def test_lists_keep_only_one_float_for_each_entry():
    inputs, indices, saved = problem(), lists(), []
    inputs[0].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape), lambda x: x):
        loss = indexer.kl_loss(*inputs[:5], indices=indices)
    assert saved == [indices.shape, *(x.shape for x in inputs[:3]), indices.shape]
    with torch.no_grad():
        assert_same(indexer.kl_loss(*inputs[:5], indices=indices), loss)


def test_other_derivatives_are_refused():
    index_q, *rest = problem(1, 4)[:5]
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        indexer.kl_loss(forward_ad.make_dual(index_q, index_q), *rest)
    loss = indexer.kl_loss(index_q.requires_grad_(), *rest).sum()
    (gradient,) = torch.autograd.grad(loss, index_q, create_graph=True)
    with pytest.raises(NotImplementedError, match="double backward"):
        gradient.sum().backward()


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("start", "end", "bound", "message"),
    [(-1, 4, None, "range"), (3, 41, None, "range"), (3, 20, 16, "max_seqlen_k")],
)
def test_bad_range_is_empty_and_reported(start, end, bound, message):
    inputs = problem()
    options = {"starts": lengths([start, 2]), "ends": lengths([end, 18]), "max_seqlen_k": bound}
    if ON_CPU:
        with pytest.raises(ValueError, match=message):
            run(*inputs, **options)
        return
    results = run(*inputs, **options)
    with pytest.raises(ValueError, match=message):
        attentile.check_errors()
    reference.assert_accurate(results, *inputs, starts=lengths([0, 2]), ends=lengths([0, 18]))


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("index_q", lambda x: x[..., :64], ValueError),
        ("index_q", lambda x: x[None], ValueError),
        ("index_q", lambda x: x.repeat(1, 17, 1), ValueError),
        ("index_q", lambda x: x.to(torch.float8_e4m3fn), ValueError),
        ("index_k", lambda x: x[:, None], ValueError),
        ("index_k", lambda x: x.half(), ValueError),
        ("index_weights", lambda x: x[:1], ValueError),
        ("index_weights", lambda x: x.double(), ValueError),
        ("q", lambda x: x[:1], ValueError),
        ("q", lambda x: x[:, :0], ValueError),
        ("q", lambda x: x[..., :128], ValueError),
        ("q", lambda x: None, TypeError),
        ("k", lambda x: x[1:], ValueError),
        ("k", lambda x: x.to("meta"), ValueError),
        ("lse", lambda x: x.T, ValueError),
        ("lse", lambda x: x.bfloat16(), ValueError),
        ("indices", lambda x: x[:1], ValueError),
        ("indices", lambda x: x.float(), ValueError),
        ("lengths", lambda x: lengths([1]), ValueError),
        ("starts", lambda x: lengths([0, 0]), ValueError),
        ("ends", lambda x: lengths([1, 1]), ValueError),
        ("max_seqlen_k", lambda x: 20, ValueError),
        ("scale", lambda x: 0.0, ValueError),
        ("scale", lambda x: math.nan, ValueError),
        ("scale", lambda x: "1", TypeError),
        ("deterministic", lambda x: 1, TypeError),
    ],
)
def test_bad_argument_is_named(name, change, error):
    arguments = dict(
        zip(("index_q", "index_k", "index_weights", "q", "k"), problem(), strict=False)
    )
    arguments |= {"indices": lists(), "lse": randn(3, 2)}
    with pytest.raises(error, match=f"^{name} "):
        indexer.kl_loss(**arguments | {name: change(arguments.get(name))})


@pytest.mark.parametrize(
    ("name", "value"),
    [("lengths", [1, 1]), ("starts", [0]), ("ends", [[1, 1]]), ("max_seqlen_k", -1)],
)
def test_bad_argument_of_ranges_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} "):
        run(*problem(), **{name: lengths(value) if isinstance(value, list) else value})


@gpu_kernels_only
def test_float32_is_refused():
    with pytest.raises(NotImplementedError, match="fp32"):
        run(*problem(dtype=torch.float32))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("kind", ["lists", "ranges"])
def test_compile(kind):
    inputs = problem(2, 8)
    inputs[2] = inputs[2].bfloat16()
    options = {"indices": lists(2, 6, 8)} if kind == "lists" else {"ends": lengths([3, 8])}
    options |= {"deterministic": True, "scale": 0.1}
    assert_same(
        run(*inputs, function=compiled(indexer.kl_loss), **options), run(*inputs, **options)
    )


def test_fake_kernels():
    *inputs, d_loss = problem(2, 8)
    call = (*inputs, None, lists(2, 6, 8), *[None] * 5, False)
    for operator, arguments in (
        (torch.ops.attentile.indexer_loss, (True, *call)),
        (torch.ops.attentile.indexer_loss, (False, *call)),
        (torch.ops.attentile.indexer_loss_backward, (d_loss, randn(2, 6), *call)),
    ):
        torch.library.opcheck(operator, arguments, test_utils="test_faketensor")


@gpu_only
@both_modes
def test_graph_replay_with_longer_ranges(deterministic):
    inputs, ends = problem(40, 1000, 64, 64), lengths([3] * 40)
    run(*inputs, ends=ends, deterministic=deterministic)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(*inputs, ends=ends + 0, deterministic=deterministic)
    ends.random_(1001)
    graph.replay()
    reference.assert_accurate(results, *inputs, ends=ends)


@gpu_only
@both_modes
@pytest.mark.parametrize(("heads", "width", "entries"), [(128, 576, 2048), (64, 512, 512)])
def test_models_sizes(heads, width, entries, deterministic):
    inputs = problem(280, 8192, heads, 64, width)
    check(*inputs, indices=lists(280, entries, 8192), deterministic=deterministic)


@gpu_only
def test_warm_up_holds_no_full_matrix():
    tokens = 16384
    inputs = problem(tokens, tokens, 2, 2)
    ends = torch.arange(1, tokens + 1, device=DEVICE)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = run(*inputs, ends=ends)
    assert torch.cuda.max_memory_allocated() - before < 320 * 2**20
    last = [x if at in (1, 4) else x[-2:] for at, x in enumerate(inputs)]
    exact, _ = reference.kl_loss(*last, ends=ends[-2:])
    torch.testing.assert_close(results[0][-2:].double(), exact.loss, rtol=1e-4, atol=0)


@pytest.mark.parametrize("topk", [None, 10])
def test_benchmark_rows(topk):
    row = IndexerLoss(id="", sq=5, s=20, hq=2, d=512, device=DEVICE.type, topk=topk)
    inputs = row.make_inputs(torch.Generator(DEVICE).manual_seed(0))
    assert row.flops == 2 * (50 if topk else 90) * (2 * 512 + 3 * 64 * 128)
    for name, call in row.contenders().items():
        loss, d_q, d_k, d_weights = call(inputs)
        row.check(name, inputs, (loss, d_q, d_k, d_weights))
    with pytest.raises(AssertionError, match="d_index_k"):
        row.check(name, inputs, (loss, d_q, -d_k, d_weights))
