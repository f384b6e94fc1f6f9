"""v4.write_cache and v4.prepare_query."""

import pytest
import torch

from attentile import v4
from attentile._reference import preparation as reference
from entry_caches import EntryCache
from harness import DEVICE, ON_CPU, compiled, every_dtype, gpu_only, lengths, randn
from layouts import LAYOUTS
from preparing import (
    TABLE_ROWS,
    assert_reported,
    assert_same_bits,
    random_bytes,
    random_positions,
    random_table,
)

BF16 = torch.bfloat16
both_widths = pytest.mark.parametrize("width", [512, 584])
some_layouts = pytest.mark.parametrize("layout", ["heads first", "rows padded by 8", "offset by 1"])


def new_keys(tokens=7, slots=20, dtype=BF16):
    """The arguments of write_cache, in which each group of 64 channels has a size of its own."""
    sizes = randn(tokens, 8).exp2().repeat_interleave(64, 1)
    return {
        "k": (randn(tokens, 512) * sizes).to(dtype),
        "slots": torch.randperm(slots, device=DEVICE)[:tokens],
        "positions": random_positions(tokens),
        "rotary_table": random_table(),
        "norm_weight": randn(512, dtype=dtype),
    }


def check_written(cache, given, tokens=slice(None)):
    given = given | {name: given[name][tokens] for name in ("k", "slots", "positions")}
    cache.check(given.pop("slots"), reference.v4_keys(**given))


def check_write(cache, given):
    assert v4.write_cache(cache.tensor, **given) is None
    check_written(cache, given)


@pytest.mark.memcheck
@every_dtype
@both_widths
def test_writes_both_formats(width, dtype):
    check_write(EntryCache(5, 4, width, dtype), new_keys(19, dtype=dtype))


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("tokens", "pages", "page_size"), [(1, 1, 1), (20, 7, 3), (130, 3, 64), (0, 2, 2), (0, 0, 4)]
)
def test_any_number_of_tokens_and_any_page_size(tokens, pages, page_size):
    check_write(EntryCache(pages, page_size, 584), new_keys(tokens, pages * page_size))


@both_widths
def test_other_types_of_tables_gains_and_numbers(width):
    given = new_keys() | {"rotary_table": random_table(dtype=BF16), "norm_weight": randn(512)}
    given |= {name: given[name].int() for name in ("slots", "positions")}
    check_write(EntryCache(5, 4, width), given | {"norm_eps": 0.5})


@both_widths
def test_zeros_nan_and_infinity_without_a_norm(width):
    given = new_keys() | {"norm_weight": None}
    given["k"][:3] = 0
    given["k"][1:3, 70] = torch.tensor([torch.nan, torch.inf])
    check_write(EntryCache(5, 4, width), given)


def test_bytes_by_hand():
    sizes = 448 * 0.5 ** torch.arange(8, device=DEVICE)
    pages = random_bytes(2, 3 * 576)
    v4.write_cache(
        pages[:, : 2 * 584].view(2, 2, 1, 584),
        sizes.bfloat16().repeat_interleave(64)[None],
        slots=lengths([3]),
        positions=lengths([0]),
        rotary_table=torch.tensor([[0.0] * 32 + [1.0] * 32], device=DEVICE),
    )
    page = bytes(pages[1].tolist())
    assert page[576:1152] == b"\x7e" * 448 + bytes.fromhex("60c0 6040") * 32
    assert page[1160:1168] == bytes([127, 126, 125, 124, 123, 122, 121, 0])


@some_layouts
def test_layouts_of_keys(layout):
    given = {name: LAYOUTS[layout](x) for name, x in new_keys().items()}
    check_write(EntryCache(5, 4, 584), given)


@pytest.mark.memcheck
def test_padding_is_skipped_whatever_it_holds():
    cache, given = EntryCache(5, 4, 584), new_keys()
    given["slots"][0], given["positions"][0], given["k"][0] = -1, 2**40, torch.nan
    v4.write_cache(cache.tensor, **given)
    check_written(cache, given, slice(1, None))


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("slots", 20, "slot past the end"), ("positions", TABLE_ROWS, "rotary position")],
)
def test_bad_token_touches_nothing(name, value, message):
    cache, given = EntryCache(5, 4, 584), new_keys()
    given[name][0] = value
    assert_reported(message, lambda: v4.write_cache(cache.tensor, **given))
    check_written(cache, given, slice(0) if ON_CPU else slice(1, None))


WRITE_MISTAKES = {
    "must be 512 numbers, or 584 bytes": lambda: {"cache": random_bytes(5, 4, 656)},
    "cache has dtype uint8": lambda: {"cache": random_bytes(5, 4, 512)},
    "cache has dtype float32": lambda: {"cache": randn(5, 4, 584)},
    "each page must be contiguous": lambda: {"cache": random_bytes(5, 4, 592)[..., :584]},
    "multiples of 8 bytes": lambda: {"cache": random_bytes(20, 1, 588)[..., :584]},
    "its rows overlap": lambda: {"cache": random_bytes(1, 4, 584).expand(5, -1, -1)},
    "k has shape": lambda: {"k": randn(7, 576, dtype=BF16)},
    "k requires grad": lambda: {"k": randn(7, 512, dtype=BF16).requires_grad_()},
}


@pytest.mark.parametrize("message", WRITE_MISTAKES)
def test_writers_mistakes_are_named(message):
    given = new_keys() | {"cache": random_bytes(5, 4, 584)}
    with pytest.raises(ValueError, match=message):
        v4.write_cache(**given | WRITE_MISTAKES[message]())


def queries(tokens=3, heads=5, index_heads=6, dtype=BF16):
    return {
        "q": (randn(tokens, heads, 512) * randn(tokens, heads, 1).exp()).to(dtype),
        "positions": random_positions(tokens),
        "rotary_table": random_table(),
        "index_q": randn(tokens, index_heads, 128, dtype=dtype),
        "index_weights": randn(tokens, index_heads),
    }


def check_queries(given, **outputs):
    expected = reference.prepare_v4_query(**given)
    results = v4.prepare_query(**given, **outputs)
    for actual, wanted in zip(results if "index_q" in given else [results], expected, strict=True):
        reference.assert_same_codes(actual, wanted)


@pytest.mark.memcheck
@every_dtype
@pytest.mark.parametrize("shape", [(1, 8, 4), (3, 5, 6), (40, 7, 1), (0, 8, 4), (2, 0, 3)])
def test_prepares_queries(shape, dtype):
    check_queries(queries(*shape, dtype=dtype))


@gpu_only
def test_prepares_a_prefills_queries():
    check_queries(queries(500, 63, 64))


@pytest.mark.parametrize("tokens", [2, 50])
def test_prepares_in_place_without_an_indexer(tokens):
    given = {name: x for name, x in queries(tokens).items() if "index" not in name}
    given |= {"norm_eps": 0.5, "rotary_table": random_table(dtype=BF16)}
    check_queries(given, out=given["q"])


@some_layouts
def test_layouts_of_queries(layout):
    given = {name: LAYOUTS[layout](x) for name, x in queries().items()}
    check_queries(given, out=LAYOUTS[layout](given["q"].clone()))


@pytest.mark.memcheck
def test_query_with_a_bad_position_is_left_out():
    given = queries()
    given["positions"][1] = TABLE_ROWS
    out = torch.zeros_like(given["q"])
    assert_reported("rotary position", lambda: v4.prepare_query(**given, out=out))
    assert out.flatten(1).any(1).tolist() == [not ON_CPU, False, not ON_CPU]


QUERY_MISTAKES = {
    "^q has shape": lambda: {"q": randn(3, 5, 576, dtype=BF16)},
    "out has dtype": lambda: {"out": randn(3, 5, 512, dtype=torch.float8_e4m3fn)},
    "norm_eps is -1": lambda: {"norm_eps": -1.0},
    "index_q was given without": lambda: {"index_weights": None},
    "index_weights was given without": lambda: {"index_q": None},
}


@pytest.mark.parametrize("message", QUERY_MISTAKES)
def test_query_mistakes_are_named(message):
    with pytest.raises(ValueError, match=message):
        v4.prepare_query(**queries() | QUERY_MISTAKES[message]())


def test_compiled_equals_eager(fresh_compiler):
    def layer(cache, keys, given):
        v4.write_cache(cache, **keys)
        return v4.prepare_query(**given)

    cache, keys, given = EntryCache(5, 4, 584), new_keys(), queries()
    results = compiled(layer)(cache.tensor, keys, given)
    check_written(cache, keys)
    for actual, expected in zip(results, v4.prepare_query(**given), strict=True):
        assert_same_bits(actual, expected)
