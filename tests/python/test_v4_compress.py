"""v4.compress: the entries, the caches that they go to, and the state between calls."""

import pytest
import torch

from attentile import indexer, v4
from attentile._bench.catalogue import select_rows
from attentile._bench.operator_runner import run_operator
from attentile._reference import cache_formats
from attentile._reference import compress as reference
from attentile._reference.indexer import assert_logits_close
from compressing import (
    assert_close,
    both_ratios,
    every_float,
    every_kind,
    parameters,
    tokens,
    width_of,
)
from entry_caches import EntryCache
from harness import (
    DEVICE,
    ON_CPU,
    ON_GPU,
    compiled,
    gpu_kernels_only,
    gpu_only,
    lengths,
    not_emulated,
    randn,
    starts,
)
from layouts import LAYOUTS
from preparing import assert_reported, assert_same_bits, random_bytes

BF16 = torch.bfloat16
CSA = (4, 512)


def check(given, **options):
    entries = v4.compress(**given, **options)
    assert entries.dtype == options.get("out_dtype", given["content"].dtype)
    assert_close(entries, reference.compress(**given))
    return entries


@pytest.mark.memcheck
@every_float
@every_kind
def test_entries(kind, dtype):
    length = {4: 43, 128: 390}[kind[0]]
    check(tokens(kind, 2, length, dtype=dtype) | parameters(kind))


@pytest.mark.memcheck
@every_kind
def test_packed_sequences_have_the_entries_that_they_have_alone(kind):
    ratio = kind[0]
    sizes = [ratio + 1, 0, ratio - 1, 3 * ratio - 1, 2, 2 * ratio]
    offsets = starts(sizes, first=ratio + 2)
    given = tokens(kind, sum(sizes) + 2 * ratio + 3) | parameters(kind)
    entries = check(given | {"cu_seqlens": offsets})
    assert entries.any(1).sum() == 5
    start = int(offsets[3])
    alone = {name: given[name][None, start : start + sizes[3]] for name in ("content", "gate")}
    assert_same_bits(entries[start // ratio :][:2], v4.compress(**given | alone)[0])


@both_ratios
@pytest.mark.parametrize("shape", [(2, 3), (2, 0), (0, 128)])
def test_no_whole_group(shape, kind):
    check(tokens(kind, *shape) | parameters(kind))


def test_no_packed_sequence():
    assert not check(tokens(CSA, 9) | parameters(CSA) | {"cu_seqlens": lengths([0])}).any()


@both_ratios
def test_options(kind):
    given = tokens(kind, 1, 3 * kind[0], dtype=BF16) | parameters(kind)
    check(given | {"norm_weight": None}, out_dtype=torch.float32)
    narrow = {name: x.half() for name, x in parameters(kind).items()}
    check(given | narrow | {"norm_eps": 0.5}, out_dtype=torch.float16)


def test_members_by_hand():
    """Equal gates give plain means, and position 4 is a quarter turn."""
    content = torch.arange(8.0, device=DEVICE)[None, :, None].repeat(1, 1, 256)
    content[..., 128:] += 100
    table = torch.zeros(5, 64, device=DEVICE)
    table[0, :32] = table[4, 32:] = 1
    entries = v4.compress(
        content, 0 * content, position_bias=0 * content[0, :4], rotary_table=table
    )
    assert entries[0].tolist() == [[101.5] * 128, [53.5] * 64 + [-53.5, 53.5] * 32]


@both_ratios
def test_huge_and_absent_gates(kind):
    given = tokens(kind, 1, 2 * kind[0]) | parameters(kind) | {"norm_weight": None}
    given["position_bias"].zero_()
    given["gate"][..., :8] = 1e30
    given["gate"][..., 8:16] *= 1e30
    given["gate"][:, ::2, 16:24] = given["gate"][:, 1:, 24:32] = -torch.inf
    check(given)
    given["gate"].fill_(-torch.inf)
    assert not v4.compress(**given).any()


@both_ratios
def test_tokens_of_no_entry_may_hold_nan(kind):
    ratio, channels = kind
    given = tokens(kind, 1, 3 * ratio - 1) | parameters(kind)
    expected = v4.compress(**given)
    for x in (given["content"], given["gate"]):
        x[:, 2 * ratio :] = x[:, ratio:, : width_of(kind) - channels] = torch.nan
    assert_same_bits(v4.compress(**given), expected)


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", ["heads first", "every other element", "offset by 1"])
def test_layouts(layout):
    given = tokens(CSA, 2, 9) | parameters(CSA)
    moved = {name: LAYOUTS[layout](x) for name, x in given.items()}
    assert_same_bits(v4.compress(**moved), v4.compress(**given))


def test_expanded_inputs():
    given = tokens(CSA, 2, 9) | parameters(CSA)
    for name in ("content", "position_bias"):
        given[name] = given[name][:1].expand_as(given[name])
    check(given)


class Server:
    """Three sequences, which go piece by piece into a paged cache."""

    PAGE_SIZE, PAGES_EACH = 3, 4

    def __init__(self, kind, width=None, dtype=torch.float32, spare_tokens=0):
        self.ratio = kind[0]
        self.length = {4: 45, 128: 400}[self.ratio]
        self.tokens = tokens(kind, 3, self.length, dtype=dtype)
        self.parameters = parameters(kind)
        self.cache = EntryCache(3 * self.PAGES_EACH, self.PAGE_SIZE, width or kind[1])
        shape = (5, max(self.ratio, 8) + spare_tokens, 2, width_of(kind))
        self.options = {
            "cache": self.cache.tensor,
            "page_table": torch.randperm(3 * self.PAGES_EACH, device=DEVICE).view(3, -1).int(),
            "state": torch.full(shape, torch.nan, dtype=dtype, device=DEVICE),
            "state_rows": lengths([3, 0, 4]),
        }
        self.slots = self.options["page_table"][..., None] * self.PAGE_SIZE + lengths([0, 1, 2])
        self.past = [0, 0, 0]

    def arguments(self, counts):
        """For the next tokens of each sequence: batched if `counts` is one number, else packed."""
        sizes = [counts] * 3 if isinstance(counts, int) else counts
        join = torch.stack if isinstance(counts, int) else torch.cat
        given = {
            name: join([x[b, self.past[b] :][:size] for b, size in enumerate(sizes)])
            for name, x in self.tokens.items()
        }
        given["cu_seqlens"] = None if isinstance(counts, int) else starts(sizes)
        given["past_seqlens"] = lengths(self.past)
        self.past = [past + size for past, size in zip(self.past, sizes, strict=True)]
        return given | self.parameters | self.options

    def step(self, counts):
        assert v4.compress(**self.arguments(counts)) is None

    def check(self, seen=None):
        """The cache holds the bits of one prefill of each sequence's tokens so far."""
        entries = v4.compress(**self.tokens, **self.parameters, out_dtype=torch.float32)
        counts = [past // self.ratio for past in seen or self.past]
        self.cache.check(
            torch.cat([self.slots[b].flatten()[:count] for b, count in enumerate(counts)]),
            torch.cat([entries[b, :count] for b, count in enumerate(counts)]),
            assert_same_bits,
        )


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("kind", "width", "dtype"),
    [
        ((4, 512), 584, torch.float32),
        ((4, 512), 512, torch.float16),
        ((4, 128), 132, torch.float32),
        ((4, 128), 128, BF16),
        ((128, 512), 584, torch.float32),
        ((128, 512), 512, BF16),
        ((128, 128), 132, torch.float16),
    ],
    ids=str,
)
def test_any_chunking_gives_the_bits_of_one_prefill(kind, width, dtype):
    server = Server(kind, width, dtype)
    cuts = torch.randint(server.length, (3, 3)).sort().values.tolist()
    bounds = [[0, *own, server.length] for own in cuts]
    for piece in range(4):
        server.step([own[piece + 1] - own[piece] for own in bounds])
    server.check()


@pytest.mark.memcheck
@every_kind
def test_decodes_across_the_end_of_a_group(kind):
    server = Server(kind)
    server.step([0, kind[0] - 3, 2 * kind[0] - 1])
    for count in [1, 1, 2, 1, 1, 3, 1]:
        server.step(count)
    server.check()


@pytest.mark.parametrize("past", range(1, 9))
def test_state_is_read_before_it_is_overwritten(past):
    server = Server(CSA)
    server.step(past)
    server.step(21)
    server.step(8)
    server.check()


@both_ratios
def test_spare_state_lets_drafts_be_dropped(kind):
    server = Server(kind, spare_tokens=3)
    accepted = [2 * kind[0] - 3, 2 * kind[0] - 2, 2 * kind[0] - 1]
    server.step(accepted)
    draft = server.arguments(3)
    v4.compress(**draft | {"content": -draft["content"]})
    server.past = accepted
    server.step(3)
    server.check()


@pytest.mark.parametrize(("kind", "width"), [((4, 512), 584), ((4, 128), 132), ((128, 512), 512)])
def test_without_a_page_table_each_sequence_has_a_page(kind, width):
    given = tokens(kind, 2, 2 * kind[0] + 1) | parameters(kind)
    cache = EntryCache(2, 3, width, torch.float32)
    v4.compress(**given, cache=cache.tensor[:, :, None])
    cache.check([0, 1, 3, 4], v4.compress(**given).flatten(0, 1), assert_same_bits)


@pytest.mark.memcheck
@both_ratios
def test_padding_is_skipped_whatever_it_holds(kind):
    server = Server(kind)
    given = server.arguments(kind[0])
    given["state_rows"][1], given["past_seqlens"][1], given["page_table"][1] = -1, -7, 99
    v4.compress(**given)
    server.check([kind[0], 0, kind[0]])
    assert given["state"][:3].isnan().all()


FAULTS = [
    ("past_seqlens", -1, "past_seqlens is negative"),
    ("past_seqlens", 2**31 - 1, "past_seqlens is negative"),
    ("past_seqlens", 2**32, "past_seqlens is negative"),
    ("past_seqlens", 12 * 128, "no room for the new entries"),
    ("state_rows", 5, "state_rows names a row"),
    ("page_table", 12, "page_table names a page"),
    ("page_table", -1, "page_table names a page"),
]


@pytest.mark.memcheck
@both_ratios
@pytest.mark.parametrize(("name", "value", "message"), FAULTS)
def test_bad_sequence_touches_no_slot(name, value, message, kind):
    server = Server(kind)
    given = server.arguments(kind[0])
    given[name] = given[name].long()
    given[name][1] = value
    assert_reported(message, lambda: v4.compress(**given))
    server.check([0, 0, 0] if ON_CPU else [kind[0], 0, kind[0]])


@pytest.mark.memcheck
def test_table_must_reach_the_last_entry():
    given = tokens(CSA, 1, 15)
    check(given | parameters(CSA, positions=9))
    assert_reported("rotary position", lambda: v4.compress(**given, **parameters(CSA, positions=8)))


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "offsets", [[0, 30, 8, 40], [0, 8, 16, 41], [-1, 8, 16, 40], [0, 2**31 - 1, 2**31 - 1, 40]]
)
def test_bad_offsets_are_reported(offsets):
    given = tokens(CSA, 40) | parameters(CSA) | {"cu_seqlens": lengths(offsets)}
    assert_reported("cu_seqlens decreases", lambda: v4.compress(**given))


MISTAKES = {
    r"content has shape \[4, 1024\]": lambda _: tokens(CSA, 4),
    "its last axis must be 1024 or 256": lambda _: (
        tokens((128, 512), 3, 4) | {"position_bias": randn(4, 512)}
    ),
    "content has dtype float64": lambda given: {"content": given["content"].double()},
    "gate has dtype": lambda given: {"gate": given["gate"].half()},
    "gate has shape": lambda given: {"gate": given["gate"][:1]},
    "with a ratio of 4 or 128": lambda _: {"position_bias": randn(8, 1024)},
    "norm_weight has shape": lambda _: {"norm_weight": randn(1024)},
    "rotary_table has shape": lambda _: {"rotary_table": randn(9, 32)},
    "norm_eps is -1": lambda _: {"norm_eps": -1.0},
    "cu_seqlens has shape": lambda _: tokens(CSA, 4) | {"cu_seqlens": lengths([])},
    "must be 512 numbers, or 584 bytes": lambda _: {"cache": random_bytes(12, 3, 132)},
    "cache has dtype uint8": lambda _: {"cache": random_bytes(12, 3, 512)},
    "cache overlaps an input": lambda given: {"cache": given["gate"][..., :512]},
    "one for each of the 3 sequences": lambda _: {"page_table": None},
    "page_table has shape": lambda _: {"page_table": lengths([[0]])},
    "page_table was given without cache": lambda _: {"cache": None},
    "out_dtype was given with cache": lambda _: {"out_dtype": BF16},
    "state has shape": lambda _: {"state": randn(5, 7, 2, 1024)},
    "state has dtype": lambda given: {"state": given["state"].half()},
    "state has strides": lambda given: {"state": given["state"][:1].expand(5, -1, -1, -1)},
    "state has 2 rows": lambda given: {"state": given["state"][:2], "state_rows": None},
    "state overlaps an input": lambda given: {"gate": given["state"][:3, :4, 0]},
    "state was given without past_seqlens": lambda _: {"past_seqlens": None},
    "past_seqlens was given without state": lambda _: {"state": None},
    "past_seqlens has shape": lambda _: {"past_seqlens": lengths([0])},
    "state_rows has dtype": lambda _: {"state_rows": randn(3)},
    "gate requires grad": lambda given: {"gate": given["gate"].requires_grad_()},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    given = Server(CSA).arguments(4)
    with pytest.raises(ValueError, match=message):
        v4.compress(**given | MISTAKES[message](given))


@gpu_kernels_only
def test_the_gpu_refuses_a_misaligned_state():
    given = Server(CSA).arguments(4)
    with pytest.raises(NotImplementedError, match=r"state is at .* aligned to 16 bytes"):
        v4.compress(**given | {"state": LAYOUTS["offset by 1"](given["state"])})


def test_indexer_scores_the_compressed_keys():
    kind, length = (4, 128), 64
    given = tokens(kind, 1, length) | parameters(kind)
    cache, table = random_bytes(2, 8, 132), lengths([[1, 0]])
    v4.compress(**given, cache=cache, page_table=table)
    positions = lengths([2, 3, 30, 63])
    inputs = {
        "q": randn(4, 1, 512, dtype=BF16),
        "index_q": randn(4, 64, 128, dtype=BF16),
        "index_weights": randn(4, 64),
        "positions": positions,
        "rotary_table": given["rotary_table"],
    }
    _, q, weights = v4.prepare_query(**inputs)
    ends = (positions + 1) // 4
    logits = indexer.logits(q[None], cache, weights[None], page_table=table, ends=ends[None])
    codes, scales = cache_formats.quantise(v4.compress(**given, out_dtype=BF16)[0])
    visible = torch.arange(16, device=DEVICE) < ends[:, None]
    assert torch.equal(logits.view(4, 16) > -torch.inf, visible)
    assert_logits_close(logits.view(4, 16), q, codes, scales, weights, visible)


def test_compiled_steps_equal_one_prefill(fresh_compiler):
    server = Server(CSA, 584)
    step = compiled(v4.compress)
    for _ in range(3):
        step(**server.arguments(3))
    server.check()


@gpu_only
@both_ratios
def test_graph_replays_with_other_lengths(kind):
    server = Server(kind, 584)
    server.step([0, kind[0] - 3, 2 * kind[0] - 1])
    given = server.arguments(1)
    v4.compress(**given)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        v4.compress(**given)
    for _ in range(20):
        step = server.arguments(1)
        for name in ("content", "gate", "past_seqlens"):
            given[name].copy_(step[name])
        graph.replay()
    server.check()


@gpu_only
@every_kind
def test_long_packed_prefill(kind):
    sizes = torch.randint(700, (40,)).tolist()
    check(tokens(kind, sum(sizes)) | parameters(kind) | {"cu_seqlens": starts(sizes)})


@gpu_only
def test_offsets_past_32_bits():
    given = tokens(CSA, 1, 8, dtype=BF16) | parameters(CSA)
    cache = torch.zeros(2**31 // 584 + 9, 2, 584, dtype=torch.uint8, device=DEVICE)
    far = given["content"].new_empty(8, 5 * 2**26)[None, :, :1024].copy_(given["content"])
    v4.compress(**given | {"content": far}, cache=cache, page_table=lengths([[len(cache) - 1]]))
    assert torch.equal(cache[-1:], cache_formats.pack_v4(v4.compress(**given)))


@not_emulated
def test_benchmark_rows(short_turns):
    for row in select_rows(["v4-compress-*" if ON_GPU else "cpu-compress"]):
        result = run_operator(row, (), 1)
        assert (set(result.us), result.failures) == ({"attentile"}, {})
