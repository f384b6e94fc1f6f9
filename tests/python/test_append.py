"""append_kv: every byte of the caches, and of the memory around them, is as it should be."""

import itertools
import re

import pytest
import torch

import attentile
from harness import (
    DEVICE,
    ON_CPU,
    assert_same,
    compiled,
    every_dtype,
    gpu_kernels_only,
    gpu_only,
    lengths,
    randn,
    starts,
)
from layouts import LAYOUTS
from refusals import OPERATOR_REFUSAL

FP8 = torch.float8_e4m3fn
INT32_MAX = 2**31 - 1
paged_or_not = pytest.mark.parametrize("page_size", [None, 4], ids=["unpaged", "paged"])
fp8_or_not = pytest.mark.parametrize("cache_dtype", [None, FP8], ids=["16-bit", "fp8"])


def rotate(k, cos, sin, interleaved):
    """One token's heads. The product with the sine is rounded to FP32, and then the sum."""
    pairs = torch.arange(len(cos))
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(cos))
    a, b, turned = k[:, first], k[:, second], k.clone()
    turned[:, first] = (a.double() * cos - b * sin).float()
    turned[:, second] = (b.double() * cos + a * sin).float()
    return turned


class Cache:
    """Random bytes, with a guard band on both sides of each axis, and what they should become."""

    def __init__(self, shape, dtype):
        margins = (2, 2, 1, 16)
        sizes = [size + 2 * margin for size, margin in zip(shape, margins, strict=True)]
        self.expected = torch.randint(256, (*sizes[:3], sizes[3] * dtype.itemsize)).byte()
        self.buffer = self.expected.to(DEVICE, copy=True)
        inside = tuple(slice(margin, -margin) for margin in margins)
        self.tensor = self.buffer.view(dtype)[inside]
        self._wanted = self.expected.view(dtype)[inside]

    def expect(self, slab, token, real, scale):
        if self._wanted.dtype == FP8:
            real = (real / scale[:, None]).clamp(-448, 448)
        self._wanted[slab, token] = real.to(self._wanted.dtype)


class Append:
    """A random call. `added` counts each sequence's new tokens; a list packs them."""

    def __init__(
        self, cached=(0, 5, 9), added=3, room=12, heads=2, sizes=(64, 32), page_size=None,
        dtype=torch.bfloat16, cache_dtype=None, **options,
    ):  # fmt: skip
        batch = len(cached)
        self.options = {"seqlens_k": lengths(cached), **options}
        self.cached, self.page_size = cached, page_size
        if isinstance(added, list):
            # The first and the last token belong to no sequence.
            self.options["cu_seqlens"] = starts(added, first=1)
            tokens = (sum(added) + 2,)
            ends = itertools.pairwise(itertools.accumulate(added, initial=1))
            self.rows = [list(range(*span)) for span in ends]
        else:
            tokens = (batch, added)
            self.rows = [[(b, t) for t in range(added)] for b in range(batch)]
        slots = (batch, room)
        if page_size:
            columns = -(-room // page_size)
            slots = (batch * columns + 2, page_size)
            pages = torch.randperm(slots[0])[2:].view(batch, columns)
            self.options["page_table"] = pages.int().to(DEVICE)
        self.new = [randn(*tokens, heads, size, dtype=dtype) for size in sizes]
        self.caches = [Cache((*slots, heads, size), cache_dtype or dtype) for size in sizes]

    def add_rotary(self, pairs, positions=12, dtype=torch.float32):
        angles = 7 * randn(positions, pairs)
        self.options.update(rotary_cos=angles.cos().to(dtype), rotary_sin=angles.sin().to(dtype))

    def run(self, function=attentile.append_kv):
        caches = [*(cache.tensor for cache in self.caches), None][:2]
        function(*caches, *[*self.new, None][:2], **self.options)

    def expect(self, left_out=lambda sequence, key: False):
        options = {n: x.cpu() if torch.is_tensor(x) else x for n, x in self.options.items()}
        for new, cache, name in zip(self.new, self.caches, ("k_scale", "v_scale"), strict=False):
            new = new.cpu().float()
            scales = torch.as_tensor(options.get(name, 1.0)).expand(len(self.rows), new.shape[-2])
            for b, rows in enumerate(self.rows):
                for t, row in enumerate(rows):
                    slab, key, real = b, self.cached[b] + t, new[row]
                    if left_out(b, key):
                        continue
                    if name == "k_scale" and "rotary_cos" in options:
                        position = options.get("rotary_positions", self.cached)[b] + t
                        cos, sin = (
                            options[f"rotary_{f}"][position].float() for f in ("cos", "sin")
                        )
                        real = rotate(real, cos, sin, options.get("rotary_interleaved"))
                    if self.page_size:
                        column, key = divmod(key, self.page_size)
                        slab = int(options["page_table"][b, column])
                    cache.expect(slab, key, real, scales[b])

    def assert_as_expected(self):
        for cache in self.caches:
            assert_same(cache.buffer.cpu(), cache.expected)

    def check(self, function=attentile.append_kv):
        self.run(function)
        self.expect()
        self.assert_as_expected()

    def check_fault(self, message, left_out, function=attentile.append_kv):
        """The CPU writes nothing, and a GPU all that is not at fault."""
        kinds = ValueError if function is attentile.append_kv else OPERATOR_REFUSAL
        with pytest.raises(kinds, match=message):
            self.run(function)
            assert not ON_CPU
            attentile.check_errors()
        if not ON_CPU:
            self.expect(left_out)
        self.assert_as_expected()


@every_dtype
@pytest.mark.parametrize("page_size", [None, 1, 5, 16])
@pytest.mark.parametrize("added", [1, 3, [7, 0, 3]], ids=["decode", "batched", "packed"])
def test_tokens_reach_their_slots(dtype, page_size, added):
    Append(added=added, page_size=page_size, dtype=dtype).check()


@pytest.mark.memcheck
@fp8_or_not
@pytest.mark.parametrize(
    "sizes", [(576,), (576, 512), (8, 576), (192, 128), (59, 3), (1,)], ids=str
)
def test_head_sizes(sizes, cache_dtype):
    Append(sizes=sizes, heads=3, page_size=4, cache_dtype=cache_dtype).check()


def test_more_tokens_than_threads():
    """On the emulator's few multiprocessors; and many sequences for the search to choose among."""
    added = torch.randint(5, (300,)).tolist()
    Append(cached=[1] * 300, added=added, room=5, heads=5, sizes=(7,), page_size=2).check()


@pytest.mark.parametrize(
    "shape",
    [{"cached": ()}, {"added": 0}, {"added": [0, 0, 0]}, {"cached": (), "added": []}],
    ids=str,
)
@paged_or_not
def test_nothing_to_append(shape, page_size):
    Append(page_size=page_size, **shape).check()


@every_dtype
@fp8_or_not
@pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
@pytest.mark.parametrize(("pairs", "fp32_tables"), [(32, True), (8, False), (12, False), (1, True)])
def test_rotary(dtype, cache_dtype, interleaved, pairs, fp32_tables):
    call = Append(page_size=4, dtype=dtype, cache_dtype=cache_dtype, rotary_interleaved=interleaved)
    call.add_rotary(pairs, dtype=torch.float32 if fp32_tables else dtype)
    call.check()


@pytest.mark.memcheck
def test_rotary_positions_move_only_the_angles():
    call = Append(added=[4, 0, 2], rotary_positions=lengths([36, -7, 0]))
    call.add_rotary(16, positions=40)
    call.check()


@pytest.mark.parametrize("shape", [None, (), (1,), (2,), (3, 2), (3, 1)], ids=str)
def test_scales(shape):
    """The smaller scales saturate."""
    scales = [0.003, 0.7] if shape is None else [randn(1, *shape)[0].exp() / n for n in (300, 1)]
    Append(cache_dtype=FP8, added=[2, 1, 3], k_scale=scales[0], v_scale=scales[1]).check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1.0, 0.3])
def test_every_16_bit_number_is_quantised_as_pytorch_does(dtype, scale):
    k = torch.arange(-(2**15), 2**15).short().view(dtype).view(1, 128, 1, 512)
    cache = torch.empty_like(k, dtype=FP8, device=DEVICE)
    attentile.append_kv(cache, None, k.to(DEVICE), None, seqlens_k=lengths([0]), k_scale=scale)
    expected = (k.float() / torch.full(k.shape, scale)).clamp(-448, 448).to(FP8)
    assert_same(cache.cpu().float().isnan(), k.isnan())
    assert_same(*(x.cpu().view(torch.uint8)[~k.isnan()] for x in (cache, expected)))


def test_zeros_with_a_scale_of_zero_stay_zeros():
    k = torch.zeros(1, 1, 1, 16, dtype=torch.bfloat16, device=DEVICE)
    cache = torch.ones_like(k).to(FP8)
    attentile.append_kv(cache, None, k, None, seqlens_k=lengths([0]), k_scale=0.0)
    assert_same(cache.float(), k.float())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_of_inputs(layout):
    call = Append(page_size=4)
    call.add_rotary(8, dtype=torch.bfloat16)
    call.new = [LAYOUTS[layout](x) for x in call.new]
    for name in ("rotary_cos", "rotary_sin", "page_table"):
        call.options[name] = LAYOUTS[layout](call.options[name])
    call.check()


def test_expanded_tokens_and_int64_indices():
    call = Append(added=[3, 1, 2], page_size=4, rotary_positions=lengths([3, 2, 1]))
    call.add_rotary(8)
    call.new = [x[:1, :1].expand(x.shape) for x in call.new]
    for name in ("seqlens_k", "cu_seqlens", "page_table", "rotary_positions"):
        call.options[name] = call.options[name].long()
    call.check()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_of_the_cache(layout):
    k, expected = randn(2, 1, 2, 16, dtype=torch.float16), randn(2, 4, 2, 16, dtype=torch.float16)
    cache = LAYOUTS[layout](expected.clone())
    if cache.stride(-1) == 1:
        attentile.append_kv(cache, None, k, None, seqlens_k=lengths([3, 3]))
        expected[:, 3:] = k
    else:
        with pytest.raises(ValueError, match="never copied"):
            attentile.append_kv(cache, None, k, None, seqlens_k=lengths([3, 3]))
    assert_same(cache, expected)


def test_new_tokens_may_be_a_view_of_the_cache():
    cache = randn(1, 40, 2, 64, dtype=torch.bfloat16)
    expected = torch.cat([cache[:, :1], cache[:, :-1]], 1)
    attentile.append_kv(cache, None, cache[:, :-1], None, seqlens_k=lengths([1]))
    assert_same(cache, expected)


def test_pool_beyond_32_bit_offsets():
    """On the host, only the pages in use take memory."""
    pool = torch.empty(2**12 + 1, 2**20, dtype=torch.uint8, device=DEVICE)
    pool = pool[:, :64].view(FP8).unflatten(1, (1, 1, 64))
    k = randn(2, 1, 1, 64).to(FP8).bfloat16()
    table = lengths([[2**12], [0]])
    attentile.append_kv(pool, None, k, None, seqlens_k=lengths([0, 0]), page_table=table)
    assert_same(torch.stack([pool[-1].bfloat16(), pool[0].bfloat16()]), k)


@pytest.mark.memcheck
@paged_or_not
@pytest.mark.parametrize("length", [-1, -(2**31), 10, 12, INT32_MAX, 2**32 + 1])
def test_sequence_without_room_is_left_out(page_size, length):
    call = Append(page_size=page_size)
    call.options["seqlens_k"] = lengths([0, length, 9], torch.int64)
    call.check_fault("no room", lambda sequence, key: sequence == 1)


@pytest.mark.memcheck
@pytest.mark.parametrize("page", [-1, 11, INT32_MAX, 2**32])
def test_page_outside_the_pool_is_left_out(page):
    call = Append(cached=(0, 6, 9), page_size=4)
    call.options["page_table"] = call.options["page_table"].long()
    call.options["page_table"][1, 2] = page
    call.check_fault("page_table", lambda sequence, key: (sequence, key) == (1, 8))


def test_spare_table_entries_may_hold_anything():
    call = Append(cached=(4, 5, 4), page_size=4)
    call.options["page_table"][:, ::2] = -123456
    call.check()


@pytest.mark.memcheck
@pytest.mark.parametrize("entry", range(6))
@pytest.mark.parametrize("offset", [-(2**31), -1, 13, INT32_MAX])
def test_sequences_with_bad_offsets_are_left_out(entry, offset):
    call = Append(cached=(0, 1, 2, 3, 4), added=[2] * 5)
    call.options["cu_seqlens"][entry] = offset
    call.check_fault("cu_seqlens decreases", lambda sequence, key: sequence in (entry - 1, entry))


@pytest.mark.memcheck
@pytest.mark.parametrize("position", [None, -1, 9, INT32_MAX])
def test_position_outside_the_tables_is_left_out(position):
    call = Append()
    call.add_rotary(8, positions=11)
    if position is not None:
        call.options["rotary_positions"] = lengths([8, 0, position])
    call.check_fault("rotary position", lambda sequence, key: sequence == 2)


BAD_ARGUMENTS = {
    "k has shape": lambda a: {"k": a["k"][0]},
    "k has dtype": lambda a: {"k": a["k"].double()},
    "v has dtype": lambda a: {"v": a["v"].half()},
    "v has shape": lambda a: {"v": a["v"][:, :1]},
    "v is on meta": lambda a: {"v": a["v"].to("meta")},
    "must have channels": lambda a: {"v": a["v"][..., :0]},
    "v and v_cache must both": lambda a: {"v": None},
    "k_cache has dtype": lambda a: {"k_cache": a["k_cache"].half()},
    "k_cache has shape": lambda a: {"k_cache": a["k_cache"][:2]},
    "v_cache has dtype": lambda a: {"v_cache": a["v_cache"].to(FP8)},
    "v_cache has shape": lambda a: {"v_cache": a["v_cache"][:, :5]},
    "k_cache .* overlap": lambda a: {"k_cache": a["k_cache"][:1].expand(3, -1, -1, -1)},
    "head_dim .* 577": lambda a: {
        name: a[name].new_zeros(*a[name].shape[:3], 577) for name in ("k", "k_cache")
    },
    "seqlens_k has shape": lambda a: {"seqlens_k": lengths([0])},
    "seqlens_k has dtype": lambda a: {"seqlens_k": randn(3)},
    "page_table has shape": lambda a: {"page_table": lengths([[0]])},
    "k_scale was given": lambda a: {"k_scale": 2.0},
    "rotary_cos and rotary_sin must both": lambda a: {"rotary_cos": randn(12, 8)},
    "rotary_cos has shape": lambda a: {"rotary_cos": randn(12, 33), "rotary_sin": randn(12, 33)},
    "rotary_sin has shape": lambda a: {"rotary_cos": randn(12, 8), "rotary_sin": randn(11, 8)},
    "rotary_sin has dtype": lambda a: {"rotary_cos": randn(9, 8), "rotary_sin": randn(9, 8).half()},
    "rotary_positions was given without": lambda a: {"rotary_positions": a["seqlens_k"]},
    "no backward pass": lambda a: {"k": a["k"].requires_grad_()},
}


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_bad_arguments(message):
    call = Append()
    tensors = [*(cache.tensor for cache in call.caches), *call.new]
    arguments = dict(zip(("k_cache", "v_cache", "k", "v"), tensors, strict=True)) | call.options
    with pytest.raises(ValueError, match=message):
        attentile.append_kv(**arguments | BAD_ARGUMENTS[message](arguments))
    call.assert_as_expected()


@pytest.mark.parametrize("name", ["seqlens_k", "page_table", "k_scale", "rotary_interleaved"])
def test_wrong_python_types(name):
    with pytest.raises(TypeError, match=name):
        Append(**{name: [1]}).run()


@gpu_kernels_only
def test_fp32_is_refused():
    with pytest.raises(NotImplementedError, match="fp32"):
        Append(dtype=torch.float32).run()


@pytest.mark.parametrize("kind", [torch.Tensor, torch.nn.Parameter])
def test_autograd_notices_the_write(kind):
    """A subclass takes the general path."""
    call = Append()
    call.new = [x.as_subclass(kind) for x in call.new]
    weight = randn(1).requires_grad_()
    losses = [(weight * cache.tensor).sum() for cache in call.caches]
    call.run()
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_inference_mode():
    with torch.inference_mode():
        Append().check()


def decode_step(k_cache, v_cache, q, k, v, before, after, page_table):
    attentile.append_kv(k_cache, v_cache, k, v, seqlens_k=before, page_table=page_table)
    return attentile.attention(q, k_cache, v_cache, seqlens_k=after, page_table=page_table)


def decode_inputs():
    q, k, v = (randn(2, 1, heads, 64, dtype=torch.bfloat16) for heads in (4, 2, 2))
    return q, k, v, lengths([3, 17]), lengths([4, 18]), lengths([[2, 0], [1, 3]])


# How K's and V's caches lie in a pool of [2, pages, 2, page_size, heads, head_dim].
SPLITS = {
    "apart": lambda pool: (pool[0, :, 0].clone(), pool[1, :, 0].clone()),
    "halves": lambda pool: (pool[0, :, 0], pool[1, :, 0]),
    "alternate pages": lambda pool: (pool[0, :, 0], pool[0, :, 1]),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("split", "inside"), [*((split, False) for split in SPLITS), ("halves", True)]
)
def test_compiled_step_equals_eager_and_copies_no_cache(split, inside, mode, fresh_compiler):
    from torch._inductor.utils import run_and_get_code

    def step(pool, caches, *inputs):
        return decode_step(*(SPLITS[split](pool) if inside else caches), *inputs)

    pool = randn(2, 4, 2, 16, 2, 64, dtype=torch.bfloat16)
    ours, eager = [(x, SPLITS[split](x)) for x in (pool, pool.clone())]
    inputs = decode_inputs()
    with mode():
        out, (code,) = run_and_get_code(compiled(step, backend="inductor"), *ours, *inputs)
    assert_same((out, ours), (step(*eager, *inputs), eager))
    body = code.partition("def call(")[2].partition("return")[0]
    assert body.count("ops.attentile.append_") == (1 if split == "apart" else 2)
    assert not re.search(r"empty_strided|_fused_", body)


def test_compiled_call_with_every_option(fresh_compiler):
    call = Append(
        added=[2, 0, 3], page_size=4, cache_dtype=FP8, k_scale=0.3, v_scale=randn(2).exp()
    )
    call.add_rotary(8)
    call.check(compiled(attentile.append_kv))
    call.new = [-x for x in call.new]
    call.options["rotary_positions"] = lengths([-1, 0, 9])
    call.check_fault("rotary", lambda sequence, key: sequence == 0, compiled(attentile.append_kv))


@gpu_only
def test_graph_replays_with_new_lengths():
    caches = randn(2, 4, 16, 2, 64, dtype=torch.bfloat16)
    expected, inputs = caches.clone(), decode_inputs()
    decode_step(*caches.clone(), *inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = decode_step(*caches, *inputs)
    for _ in range(14):
        for x in inputs[:3]:
            x.normal_()
        graph.replay()
        assert_same((out, caches), (decode_step(*expected, *inputs), expected))
        for seqlens in inputs[3:5]:
            seqlens.add_(1)
