"""mla.write_cache and indexer.write_cache: every byte of a cache, and of the memory around it."""

import re

import pytest
import torch

from attentile import indexer, mla
from attentile._reference import assert_accurate, cache_formats
from attentile._reference import preparation as reference
from harness import (
    DEVICE,
    ON_CPU,
    compiled,
    every_dtype,
    gpu_kernels_only,
    gpu_only,
    lengths,
    randn,
)
from layouts import LAYOUTS
from preparing import (
    FAR_NUMBERS,
    FP8,
    TABLE_ROWS,
    assert_reported,
    assert_same_bits,
    bits,
    random_bytes,
    random_positions,
    random_table,
)

BF16 = torch.bfloat16
# Each format, and the options that choose among its forms.
FORMS = {
    "plain": {},
    "fp8": {"cache_scale": 0.007},
    "sparse": {},
    "sparse-tight": {"tight_scales": True},
    "index": {},
    "index-interleaved": {"interleaved": True},
}
every_form = pytest.mark.parametrize("form", FORMS)
both_writers = pytest.mark.parametrize("form", ["sparse", "index"])


class Write:
    """A random call, whose cache has padded pages and lies inside a buffer of random bytes."""

    def __init__(self, form, tokens=7, pages=5, page_size=4, dtype=BF16, **options):
        self.format = form.partition("-")[0]
        self.stored = {"plain": dtype, "fp8": FP8}.get(self.format, torch.uint8)
        self.width = {"sparse": 656, "index": 132}.get(self.format, 576)
        self.page_size = page_size
        self.buffer = random_bytes(pages + 2, (page_size * self.width + 32) * self.stored.itemsize)
        channels = 128 if self.format == "index" else 512
        sizes = randn(tokens, channels // 128).mul(2).exp2().repeat_interleave(128, 1)
        self.rows = [((randn(tokens, channels) + 0.5) * sizes).to(dtype)]
        self.options = {
            "slots": torch.randperm(pages * page_size, device=DEVICE)[:tokens],
            "positions": random_positions(tokens),
            "rotary_table": random_table(),
            "norm_weight": randn(channels, dtype=dtype),
        }
        if self.format == "index":
            self.options["norm_bias"] = randn(channels, dtype=dtype)
        else:
            self.rows.append(randn(tokens, 64, dtype=dtype))
        self.options |= FORMS[form] | options
        self.function = indexer.write_cache if self.format == "index" else mla.write_cache

    def cache_in(self, buffer):
        return buffer.view(self.stored)[1:-1, 16:-16].unflatten(1, (self.page_size, self.width))

    def run(self):
        assert self.function(self.cache_in(self.buffer), *self.rows, **self.options) is None

    def parts_of(self, buffer):
        """Codes and scales, each with a row for every slot."""
        cache = self.cache_in(buffer)
        split = {"sparse": cache_formats.split_sparse, "index": cache_formats.unpack_index}
        return [x.flatten(0, 1) for x in split.get(self.format, lambda x: [x])(cache)]

    def expected_parts(self, tokens):
        options = self.options | {"positions": self.options["positions"][tokens]}
        del options["slots"]
        scale, is_tight = options.pop("cache_scale", 1), options.pop("tight_scales", False)
        rows = [x[tokens] for x in self.rows]
        if self.format == "index":
            return cache_formats.quantise(reference.index_keys(*rows, **options))
        keys = reference.mla_keys(*rows, **options)
        if self.format == "sparse":
            packed = cache_formats.pack_sparse(keys, power_of_two=not is_tight)
            return cache_formats.split_sparse(packed)
        divisor = torch.as_tensor(scale, device=DEVICE)
        return [
            cache_formats.to_e4m3(keys / divisor) if self.stored == FP8 else keys.to(self.stored)
        ]

    def check(self, left_out=(), run=None):
        before = self.buffer.clone()
        (run or self.run)()
        tokens = [token for token in range(len(self.rows[0])) if token not in left_out]
        slots = self.options["slots"][tokens].long()
        others = torch.ones(len(self.parts_of(before)[0]), dtype=torch.bool, device=DEVICE)
        others[slots] = False
        parts = zip(self.parts_of(self.buffer), self.parts_of(before), strict=True)
        for (part, old), expected in zip(parts, self.expected_parts(tokens), strict=True):
            if expected.dtype == torch.float32 and self.format != "plain":
                tolerance = 1e-6 if self.options.get("tight_scales") else 0
                torch.testing.assert_close(part[slots], expected, rtol=tolerance, atol=0)
            else:
                reference.assert_same_codes(part[slots], expected)
            assert_same_bits(part[others], old[others])
        self.cache_in(before).copy_(self.cache_in(self.buffer))
        assert torch.equal(self.buffer, before), "written outside the cache"

    def check_fault(self, message, token):
        left_out = range(len(self.rows[0])) if ON_CPU else [token]
        self.check(left_out, lambda: assert_reported(message, self.run))


@pytest.mark.memcheck
@every_dtype
@every_form
def test_every_format(form, dtype):
    Write(form, tokens=19, dtype=dtype).check()


@pytest.mark.memcheck
@both_writers
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (9, 11, 1), (20, 7, 3), (130, 3, 64), (0, 2, 4), (0, 0, 4)]
)
def test_any_number_of_tokens_and_any_page_size(shape, form):
    Write(form, *shape).check()


@every_form
def test_other_types_of_tables_gains_and_numbers(form):
    call = Write(form, rotary_table=random_table(dtype=BF16), norm_eps=0.5)
    for name, x in call.options.items():
        if name in ("slots", "positions", "norm_weight", "norm_bias"):
            call.options[name] = x.float() if x.is_floating_point() else x.int()
    call.check()


@every_form
def test_without_a_norm(form):
    call = Write(form, norm_weight=None)
    call.options.pop("norm_bias", None)
    call.rows[0][:3] = 0
    call.rows[0][1:3, 70] = torch.tensor([torch.nan, torch.inf])
    call.check()


@both_writers
def test_rows_of_zeros_have_the_least_scale(form):
    call = Write(form)
    call.options.pop("norm_bias", None)
    call.rows[0][0] = 0
    call.check()
    codes, scales = (part[call.options["slots"][0]] for part in call.parts_of(call.buffer)[:2])
    assert not codes.float().any() and (scales == 2**-22).all()


def test_layer_norm_of_a_large_mean():
    call = Write("index", dtype=torch.float16)
    call.rows[0] = (randn(7, 128) + 1000).half()
    call.check()


def test_bytes_by_hand():
    options = {
        "slots": lengths([3]),
        "positions": lengths([0]),
        "rotary_table": torch.tensor([[1.0] * 32 + [0.0] * 32], device=DEVICE),
    }
    sizes = torch.tensor([448, 224, 112, 56], dtype=BF16, device=DEVICE)
    latent = sizes.repeat_interleave(128)[None]
    sparse, index = (random_bytes(2, 2, 1, width) for width in (656, 132))
    mla.write_cache(sparse, latent, latent[:, :64], **options)
    indexer.write_cache(index.view(FP8), latent[:, 128:256], **options)
    sparse, index = (bytes(x.flatten().tolist()) for x in (sparse, index))
    scales = bytes.fromhex("0000803f 0000003f 0000803e 0000003e")
    assert sparse[3 * 656 :] == b"\x7e" * 512 + scales + b"\xe0\x43" * 64
    assert index[264 + 128 : 264 + 256] == b"\x7e" * 128 and index[-4:] == scales[4:8]


@pytest.mark.parametrize("form", ["plain", "fp8"])
def test_decode_reads_what_was_written(form):
    scale = {"cache_scale": torch.tensor(0.1, device=DEVICE)} if form == "fp8" else {}
    call = Write(form, tokens=16, pages=2, page_size=8, **scale)
    call.check()
    cache = call.cache_in(call.buffer)
    q, paging = randn(1, 1, 4, 576, dtype=BF16), {"seqlens_k": lengths([16])}
    out = mla.decode(q, cache, page_table=lengths([[0, 1]]), **paging, **scale)
    keys = (cache.double() * scale.get("cache_scale", 1)).reshape(1, 16, 1, 576)
    assert_accurate(out, q, keys, keys[..., :512])


@pytest.mark.memcheck
@both_writers
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_of_inputs(layout, form):
    call = Write(form)
    call.rows = [LAYOUTS[layout](x) for x in call.rows]
    call.options = {name: LAYOUTS[layout](x) for name, x in call.options.items()}
    call.check()


def test_new_tokens_may_lie_in_the_cache():
    cache = randn(1, 41, 576, dtype=BF16)
    moved = cache[0, :40].clone()
    options = {"positions": random_positions(40), "rotary_table": random_table()}
    mla.write_cache(cache, *cache[0, :40].split(512, -1), slots=lengths(range(1, 41)), **options)
    expected = reference.mla_keys(*moved.split(512, -1), **options)
    reference.assert_same_codes(cache[0, 1:], expected.bfloat16())


@pytest.mark.memcheck
@every_form
def test_padding_is_skipped_whatever_it_holds(form):
    call = Write(form)
    call.options["slots"][[0, 3, 6]] = lengths([-1, -(2**32), -(2**63) + 1], torch.int64)
    call.options["positions"][[0, 3]] = lengths([-5, 2**40], torch.int64)
    call.rows[0][[0, 3, 6]] = torch.nan
    call.check(left_out=[0, 3, 6])


@pytest.mark.memcheck
@both_writers
@pytest.mark.parametrize("slot", [20, *FAR_NUMBERS])
def test_bad_slot_touches_nothing(slot, form):
    call = Write(form)
    call.options["slots"][2] = slot
    call.check_fault("slot past the end of the cache", 2)


@pytest.mark.memcheck
@both_writers
@pytest.mark.parametrize("position", [-1, TABLE_ROWS, 2**32])
def test_bad_position_touches_nothing(position, form):
    call = Write(form)
    call.options["positions"][6] = position
    call.check_fault("rotary position", 6)


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


MISTAKES = {
    "sparse": {
        r"cache has shape \[20, 656\]": lambda: {"cache": zeros(20, 656)},
        "must be 576 numbers, or 656 bytes": lambda: {"cache": zeros(5, 4, 584)},
        "cache has dtype bfloat16": lambda: {"cache": zeros(5, 4, 656, dtype=BF16)},
        "cache has dtype uint8": lambda: {"cache": zeros(5, 4, 576)},
        "last axis must be contiguous": lambda: {"cache": zeros(5, 4, 1312)[..., ::2]},
        "its rows overlap": lambda: {"cache": zeros(1, 4, 656).expand(5, -1, -1)},
        "multiples of 4 bytes": lambda: {"cache": zeros(5, 4, 657)[..., :656]},
        "page_size is 0": lambda: {"cache": zeros(5, 0, 656)},
        "latent has shape": lambda: {"latent": zeros(7, 448, dtype=BF16)},
        "k_rope has shape": lambda: {"k_rope": zeros(7, 1, 64, dtype=BF16)},
        "slots has shape": lambda: {"slots": lengths([1])},
        "slots has dtype": lambda: {"slots": zeros(7)},
        "norm_weight has shape": lambda: {"norm_weight": randn(128)},
        "norm_weight requires grad": lambda: {"norm_weight": randn(512).requires_grad_()},
        "norm_eps is -1": lambda: {"norm_eps": -1.0},
        "holds its own scales": lambda: {"cache_scale": 2.0},
    },
    "plain": {
        "cache_scale was given, but": lambda: {"cache_scale": 2.0},
        "tight_scales is set": lambda: {"tight_scales": True},
    },
    "index": {
        "must be 132 bytes": lambda: {"cache": zeros(5, 4, 128)},
        "each page must be contiguous": lambda: {"cache": zeros(5, 4, 144)[..., :132]},
        "aligned to 4 bytes": lambda: {"cache": LAYOUTS["offset by 2"](zeros(5, 4, 132))},
        "k has shape": lambda: {"k": zeros(7, 512, dtype=BF16)},
        "norm_bias was given without": lambda: {"norm_weight": None},
        "norm_bias has dtype": lambda: {"norm_bias": randn(128)},
    },
}


@pytest.mark.parametrize(
    ("form", "message"), [(form, message) for form in MISTAKES for message in MISTAKES[form]]
)
def test_mistakes_are_named(form, message):
    call = Write(form)
    rows = zip(["k"] if form == "index" else ["latent", "k_rope"], call.rows, strict=True)
    given = {"cache": call.cache_in(call.buffer), **dict(rows), **call.options}
    with pytest.raises(ValueError, match=message):
        call.function(**given | MISTAKES[form][message]())


@gpu_kernels_only
def test_the_gpu_refuses_fp32_and_a_misaligned_cache():
    with pytest.raises(NotImplementedError, match="takes bf16 or fp16"):
        Write("index", dtype=torch.float32).run()
    call = Write("sparse")
    with pytest.raises(NotImplementedError, match="aligned to 16 bytes"):
        mla.write_cache(zeros(5, 4, 660)[..., :656], *call.rows, **call.options)


def write_both(caches, calls):
    mla.write_cache(caches[0], *calls[0][0], **calls[0][1])
    indexer.write_cache(caches[1], *calls[1][0], **calls[1][1])


def both_calls():
    calls = [(call.rows, call.options) for call in (Write("sparse"), Write("index"))]
    caches = [random_bytes(5, 4, width) for width in (656, 132)]
    return calls, caches, [x.clone() for x in caches]


def test_compiled_equals_eager_and_copies_no_cache(fresh_compiler):
    from torch._inductor.utils import run_and_get_code

    calls, caches, expected = both_calls()
    _, (code,) = run_and_get_code(compiled(write_both, backend="inductor"), caches, calls)
    write_both(expected, calls)
    assert all(map(torch.equal, caches, expected))
    body = code.partition("def call(")[2].partition("return")[0]
    assert body.count("ops.attentile.write_") == 2
    assert not re.search(r"empty_strided|_fused_", body)


@gpu_only
def test_graph_replays_with_new_slots():
    calls, caches, expected = both_calls()
    write_both([x.clone() for x in caches], calls)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        write_both(caches, calls)
    for _ in range(5):
        for rows, options in calls:
            rows[0].normal_()
            options["slots"].copy_(torch.randperm(20)[:7] - 2)
        graph.replay()
        write_both(expected, calls)
        assert all(map(torch.equal, caches, expected))


@gpu_only
@both_writers
def test_offsets_past_32_bits(form):
    call = Write(form, tokens=4, pages=1)
    call.check()
    cache = zeros(2**32 // (4 * call.width) + 9, 4, call.width)
    call.options["slots"] += 4 * (len(cache) - 1)
    call.function(cache, *call.rows, **call.options)
    assert torch.equal(cache[-1], bits(call.cache_in(call.buffer))[0])
