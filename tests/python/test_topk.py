"""Top-k, on scores that are meant to break it."""

import pytest
import torch

import attentile
from attentile._reference import indexer as reference
from harness import DEVICE, ON_GPU, assert_same, coin, gpu_only, lengths, not_emulated, randn
from indexing import reported, to_slots


def ramp(n):
    return torch.arange(n, device=DEVICE).float()


def from_bits(bits):
    return bits.to(DEVICE, torch.int32).view(torch.float32)


def one_of(n, *values):
    return torch.tensor(values, device=DEVICE)[torch.randint(len(values), (n,), device=DEVICE)]


SCORES = {
    "normal": randn,
    "negative": lambda n: -randn(n).exp(),
    "crowded": lambda n: 1000 + randn(n) / 100,
    "heavy tails": lambda n: (8 * randn(n)).exp(),
    "all equal": lambda n: torch.full((n,), 2.5, device=DEVICE),
    "few values": lambda n: randn(n).mul(2).round(),
    "both zeros": lambda n: one_of(n, 0.0, -0.0, -1.0),
    "subnormal": lambda n: from_bits(torch.randint(50, (n,))) * one_of(n, 1.0, -1.0),
    "any bits": lambda n: from_bits(torch.randint(-(2**31), 2**31, (n,))),
    "rising": ramp,
    "falling": lambda n: 806736 - ramp(n),
    "periodic": lambda n: randn(n) + 100 * (ramp(n) % 512 < 40),
    "recent": lambda n: randn(n) + 5 * (ramp(n) > n - 3000),
    "all NaN": lambda n: torch.full((n,), torch.nan, device=DEVICE),
    "mostly NaN": lambda n: torch.where(coin(n, heads=0.002), randn(n), -torch.nan),
    "NaN and -inf": lambda n: torch.where(coin(n, heads=0.004), -torch.inf, torch.nan),
    "infinities": lambda n: one_of(n, torch.inf, -torch.inf, torch.nan, 1.0),
}


def expected(scores, k, starts=None, ends=None):
    rows = scores.flatten(0, -2)
    starts = [0] * len(rows) if starts is None else starts.flatten().tolist()
    ends = [rows.shape[1]] * len(rows) if ends is None else ends.flatten().tolist()
    bounds = zip(rows, starts, ends, strict=True)
    chosen = [reference.topk(row[start : max(start, end)], k) for row, start, end in bounds]
    return torch.stack(chosen).view(*scores.shape[:-1], k)


def check(scores, k, **bounds):
    buffer = torch.full((*scores.shape[:-1], k + 2), -7, dtype=torch.int32, device=DEVICE)
    assert_same(
        attentile.topk(scores, k, out=buffer[..., 1:-1], **bounds), expected(scores, k, **bounds)
    )
    assert (buffer[..., [0, -1]] == -7).all()


@pytest.fixture
def multiprocessors(monkeypatch):
    """Sets the emulator's, which decide how many blocks share a row."""
    return lambda count: monkeypatch.setenv("ATTENTILE_EMULATOR_SMS", str(count))


@pytest.mark.memcheck
@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize(("n", "k", "blocks"), [(4096, 512, 1), (35001, 2048, 1), (35001, 300, 4)])
def test_scores(kind, n, k, blocks, multiprocessors):
    multiprocessors(blocks)
    check(SCORES[kind](n)[None], k)


@pytest.mark.parametrize("k", [1, 2, 33, 4095, 4096])
def test_lengths_around_every_threshold(k, multiprocessors):
    ends = [k - 1, k, k + 1, 8192, 8193, 16384, 16385]
    multiprocessors(2 * len(ends))
    check(randn(len(ends), 16385), k, ends=lengths(ends))


@pytest.mark.memcheck
def test_eight_blocks_to_a_row(multiprocessors):
    multiprocessors(16)
    check(randn(2, 140000), 2048, starts=lengths([1, 100001]), ends=lengths([140000, 117000]))


@not_emulated
@pytest.mark.parametrize("n", [2**17, 2**20 + 1] if ON_GPU else [2**17])
@pytest.mark.parametrize("copies", [1, 3, 20] if ON_GPU else [1])
def test_long_rows(n, copies):
    scores = torch.stack([make(n) for make in SCORES.values()])
    wanted = expected(scores, 2048)
    assert_same(attentile.topk(scores.repeat(copies, 1), 2048), wanted.repeat(copies, 1))
    assert_same(attentile.topk(scores[:9], 2048), wanted[:9])
    assert_same(attentile.topk(scores[9:], 2048), wanted[9:])


@pytest.mark.memcheck
def test_scores_outside_the_range_do_not_count():
    starts, ends = lengths([[0, 3, 50], [99, 7, 0]]), lengths([[100, 61, 53], [100, 7, -1]])
    outside = (ramp(100) < starts[..., None]) | (ramp(100) >= ends[..., None])
    check(randn(2, 3, 100).masked_fill(outside, torch.inf), 5, starts=starts, ends=ends)


@gpu_only
def test_same_result_every_time():
    scores = SCORES["few values"](3 * 2**17).view(3, -1)
    results = torch.stack([attentile.topk(scores, 2048) for _ in range(100)])
    assert_same(results, expected(scores, 2048).expand_as(results))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_scores(dtype):
    check(randn(2, 500, dtype=dtype), 40)


def test_layouts():
    check(randn(300, 3).T, 7)
    check(randn(300).expand(2, 2, 300), 7, ends=lengths([[300, 9], [100, 2]], torch.int64).T)
    check(randn(3, 2, 304).transpose(0, 1)[..., 1:301], 7, starts=lengths([4]).expand(2, 3))


def test_empty_calls():
    assert attentile.topk(randn(0, 9), 3).shape == (0, 3)
    assert attentile.topk(randn(2, 0), 3).tolist() == [[-1] * 3] * 2


@pytest.mark.memcheck
@pytest.mark.parametrize("page_size", [1, 7, 64])
@pytest.mark.parametrize("tokens", [(), (2,)])
def test_slots(page_size, tokens):
    scores = randn(3, *tokens, 200)
    starts = lengths([11]).expand(3, *tokens)
    ends = lengths([200, 20, 90]).view(3, *[1] * len(tokens)).expand(3, *tokens)
    table = torch.randperm(600, device=DEVICE).int().view(3, 200)
    actual = attentile.topk(
        scores, 30, starts=starts, ends=ends, page_table=table, page_size=page_size
    )
    chosen = expected(scores, 30, starts, ends)
    assert_same(actual, to_slots(torch.where(chosen < 0, -1, chosen + 11), table, page_size))


@pytest.mark.memcheck
@pytest.mark.parametrize("page", [-1, 2**30])
def test_page_without_slots_gives_no_key(page):
    with reported("page_table"):
        actual = attentile.topk(
            ramp(8)[None], 4, page_table=lengths([[0, 1, page, 5]]), page_size=2
        )
        assert actual.tolist() == [[-1, -1, 10, 11]]


@pytest.mark.memcheck
@pytest.mark.parametrize("bad", [(-1, 5), (0, 10), (-(2**40), 2**40), (0, 2**32 + 5)])
def test_range_that_leaves_the_row_is_empty(bad):
    starts, ends = (lengths(pair, torch.int64) for pair in ((0, bad[0]), (9, bad[1])))
    with reported("leaves the keys"):
        actual = attentile.topk(ramp(9).expand(2, 9), 2, starts=starts, ends=ends)
        assert actual.tolist() == [[7, 8], [-1, -1]]


FAULTS = {
    "k is 0": lambda: {"k": 0},
    "k is 4097": lambda: {"k": 4097},
    "scores has shape": lambda: {"scores": randn(9)},
    "scores has dtype": lambda: {"scores": randn(2, 9).double()},
    "ends has shape": lambda: {"ends": lengths([9])},
    "both be given": lambda: {"page_size": 4},
    "page_size is 0": lambda: {"page_size": 0, "page_table": lengths([[0], [1]])},
    "must cover": lambda: {"page_size": 4, "page_table": lengths([[0, 1], [2, 3]])},
    "out has dtype": lambda: {"out": randn(2, 3)},
}


@pytest.mark.parametrize("message", FAULTS)
def test_bad_arguments(message):
    with pytest.raises(ValueError, match=message):
        attentile.topk(**{"scores": randn(2, 9), "k": 3} | FAULTS[message]())
