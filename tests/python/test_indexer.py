"""The indexer's logits, and selection by them."""

import pytest
import torch

from attentile import indexer
from attentile._reference import indexer as reference
from harness import (
    DEVICE,
    ON_CPU,
    assert_same,
    compiled,
    gpu_kernels_only,
    gpu_only,
    lengths,
)
from indexing import causal, paged, reported, unpaged
from paging import FP8

INT32_MAX = 2**31 - 1


@pytest.mark.memcheck
@pytest.mark.parametrize("heads", [64, 32, 5, 41])
@pytest.mark.parametrize("tokens", [1, 2, 3, 19])
def test_unpaged_logits(tokens, heads):
    unpaged(causal(tokens, 263, first=6), 271, heads).check_logits()


@pytest.mark.memcheck
@pytest.mark.parametrize("options", [{}, {"max_seqlen_k": 161}])
def test_tokens_of_several_sequences(options):
    ranges = [
        *causal(5, 5),
        *causal(6, 161, first=5),
        (9, 9),
        (200, 3),
        (0, -1),
        *causal(7, 90, 301),
    ]
    unpaged(ranges, 391).check_logits(**options)


def test_ranges_default_to_all_the_keys():
    case = unpaged([(0, 70)] * 3, 70)
    case.check_logits(starts=None, ends=None)


def test_unpaged_keys_with_seqlens_k():
    case = unpaged(causal(3, 60), 70)
    case.check_logits(starts=None, ends=None, seqlens_k=lengths([60]))


def test_a_bound_that_is_a_tensor():
    case = unpaged(causal(3, 30, first=60), 100)
    bound = torch.tensor(30)
    assert_same(case.logits(max_seqlen_k=bound), case.expected_logits(30, from_start=True))
    case.check_selection(4, max_seqlen_k=bound)
    assert case.select(4, indexer.workspace_bytes, max_seqlen_k=bound) == 3 * 32 * 4

    unreadable = bound.to("meta")
    case.check_selection(4, max_seqlen_k=unreadable)
    with pytest.raises(ValueError, match="it sizes the logits"):
        case.logits(max_seqlen_k=unreadable)


def test_more_groups_than_a_block_has_threads():
    case = paged([0] * 500 + [130, 0, 9] + [0] * 400 + [70], heads=1)
    case.check_logits()


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("tokens", "heads"), [(1, 64), (2, 64), (4, 64), (9, 64), (1, 32), (3, 32), (7, 16), (17, 32)]
)
def test_paged_logits(tokens, heads):
    paged([200, 0, 1, 64, 129], tokens, heads).check_logits()


@pytest.mark.memcheck
@pytest.mark.parametrize("page_size", [8, 16, 24, 256, *([1, 3] if ON_CPU else [])])
def test_page_sizes(page_size):
    paged([1100, 77], page_size=page_size).check_logits()


@gpu_kernels_only
def test_other_page_sizes_are_refused():
    with pytest.raises(NotImplementedError, match="multiples of 8"):
        paged([9], page_size=4).logits()


def test_paged_tokens_with_their_own_ends():
    case = paged([140, 90], tokens=3)
    case.ranges = [[(0, 140), (0, 0), (0, 17)], [(0, -1), (0, 90), (0, 65)]]
    case.check_logits(seqlens_k=None, ends=lengths([[140, 0, 17], [-1, 90, 65]]))


@pytest.mark.parametrize("heads", [32, 64])
def test_real_numbers(heads):
    case = unpaged([(0, 300)] * 9, 300, heads, whole=False)
    actual = case.logits()
    everywhere = torch.ones_like(actual, dtype=torch.bool)
    reference.assert_logits_close(actual, case.q, *case.sequences[0], case.weights, everywhere)


@pytest.mark.parametrize("heads", [32, 64])
def test_a_logit_depends_on_its_own_token_alone(heads):
    case = unpaged([(0, 70)] * 17, 70, heads, whole=False)
    together = case.logits()
    for tokens in (1, 2, 4, 8):
        few = indexer.logits(
            case.q[-tokens:], case.k, case.weights[-tokens:], k_scale=case.options["k_scale"]
        )
        assert_same(few, together[-tokens:])


def test_a_nan_key_scores_nan_and_is_chosen_last():
    case = unpaged([(0, 9)], 9)
    case.k.view(torch.uint8)[4, 77] = 0x7F
    assert case.logits().isnan().nonzero().tolist() == [[0, 4]]
    assert case.select(8).tolist() == [[0, 1, 2, 3, 5, 6, 7, 8]]


@pytest.mark.memcheck
@pytest.mark.parametrize("fill", [False, True])
def test_nothing_else_is_written(fill):
    case = unpaged([(3, 140), (0, 0), (131, 133)], 150)
    buffer = torch.full((5, 157), 777.0, device=DEVICE)
    expected = buffer.clone()
    expected[1:4, 3:153] = case.expected_logits(150, outside=-torch.inf if fill else 777.0)
    case.logits(fill=fill, out=buffer[1:4, 3:153])
    assert_same(buffer, expected)


def shifted(x):
    """The same values, one element into a buffer."""
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def spread(x):
    """The same values, with a gap after each entry of the first axis."""
    return x.new_empty(len(x), 2, *x.shape[1:])[:, 0].copy_(x)


def transposed(x):
    return x.transpose(0, -1).contiguous().transpose(0, -1)


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", [shifted, spread, transposed])
def test_layouts(layout):
    case = unpaged(causal(3, 70), 70)
    options = {name: layout(x) for name, x in case.options.items()}
    actual = indexer.logits(layout(case.q), layout(case.k), layout(case.weights), **options)
    assert_same(actual, case.expected_logits(70))

    case = paged([70, 9], tokens=2)
    options = {name: layout(x.long()) for name, x in case.options.items()}
    cache = spread(case.k)[:, :, None].view(FP8)
    actual = indexer.select(layout(case.q), cache, layout(case.weights), 8, **options)
    assert_same(actual, case.expected_indices(8))


def test_empty_calls():
    assert unpaged([], 9).logits().shape == (0, 9)
    assert unpaged([], 9).select(4).shape == (0, 4)
    assert unpaged([(0, 0)] * 2, 0).logits().shape == (2, 0)
    assert unpaged([(0, 0)] * 2, 0).select(2).tolist() == [[-1, -1]] * 2
    assert paged([0]).logits().isneginf().all()


@pytest.mark.memcheck
@pytest.mark.parametrize("slots", [False, True])
def test_selection(slots):
    ranges = [*causal(10, 25), *causal(9, 300, first=25), (7, 7)]
    unpaged(ranges, 330, heads=32).check_selection(20, slots=slots)
    paged([300, 0, 21, 150], tokens=3, page_size=16).check_selection(20, slots=slots)


def test_selection_is_the_topk_of_the_logits():
    case = unpaged(causal(9, 400, first=3), 403, whole=False)
    bounds = {name: case.options[name] for name in ("starts", "ends")}
    assert_same(case.select(50), indexer.topk(case.logits(), 50, **bounds))


@pytest.mark.memcheck
@pytest.mark.parametrize("room", [2**22, 2**24, 2**27])
def test_selection_in_chunks(room):
    """A wide page table makes the workspace's rows long, so that few of them fit."""
    page_size = 4096
    case = paged([90, 40, 150], tokens=7, page_size=page_size)
    table = case.options["page_table"]
    case.options["page_table"] = torch.nn.functional.pad(
        table, (0, room // page_size - 3), value=-1
    )
    assert case.select(16, indexer.workspace_bytes) < 21 * room * 4
    case.check_selection(16, slots=True)


def test_workspace():
    case = unpaged(causal(9, 100), 100)
    size = case.select(8, indexer.workspace_bytes)
    buffer = torch.full((size + 32,), 0xFF, dtype=torch.uint8, device=DEVICE)
    case.check_selection(8, workspace=buffer[16:-16])
    assert (buffer[:16] == 0xFF).all() and (buffer[-16:] == 0xFF).all()
    with pytest.raises(ValueError, match=f"at least {size} bytes"):
        case.select(8, workspace=buffer[: size - 1])
    assert case.select(8, indexer.workspace_bytes, max_seqlen_k=30) < size
    assert case.select(100, indexer.workspace_bytes) == 0
    case.check_selection(100)


def test_workspace_stays_under_256_mib_at_a_million_keys():
    tokens, keys = 8192, 2**20
    q = torch.zeros(1, 1, 128, device=DEVICE).to(FP8)
    ones = torch.ones(1, device=DEVICE)
    size = indexer.workspace_bytes(
        q.expand(tokens, 64, 128), q[0].expand(keys, 128), ones.expand(tokens, 64), 2048,
        k_scale=ones.expand(keys),
    )  # fmt: skip
    assert 0 < size < 256 * 2**20


@pytest.mark.memcheck
@pytest.mark.parametrize("bad", [(-1, 5), (0, 41), (50, INT32_MAX), (-(2**31), INT32_MAX)])
def test_range_that_leaves_the_keys_is_empty(bad):
    case = unpaged([(0, 40), bad, (3, 30)], 40)
    case.ranges[0][1] = (0, 0)
    with reported("leaves the keys"):
        case.check_logits()
    with reported("leaves the keys"):
        case.check_selection(4, slots=True)


@pytest.mark.memcheck
def test_sequence_longer_than_its_room_is_empty():
    case = paged([30, 20], tokens=2, page_size=8)
    case.options["seqlens_k"][0] = 6 * 8 + 1
    case.ranges[0] = [(0, 0)] * 2
    with reported("leaves the keys"):
        case.check_logits()


@pytest.mark.memcheck
def test_range_longer_than_its_bound_is_empty():
    case = unpaged([(0, 40), (5, 38)], 40)
    case.ranges[0][0] = (0, 0)
    with reported("max_seqlen_k"):
        case.check_logits(max_seqlen_k=33)
    with reported("max_seqlen_k"):
        case.check_selection(4, max_seqlen_k=33)


@pytest.mark.memcheck
@pytest.mark.parametrize("page", [-1, 21, INT32_MAX])
def test_page_outside_the_pool_scores_lowest(page):
    case = paged([300], page_size=16)
    expected = case.expected_logits(21 * 16)
    expected[..., 32:48] = -torch.inf
    case.options["page_table"][0, 2] = page
    with reported("page_table"):
        assert_same(case.logits(), expected)
    with reported("page_table"):
        assert (case.select(300, slots=True) < 0).nonzero()[:, 2].tolist() == list(range(32, 48))


UNPAGED_FAULTS = {
    "q has dtype": lambda c: {"q": c.q.bfloat16()},
    "q has shape": lambda c: {"q": c.q[..., :64]},
    "heads is 65": lambda c: {
        "q": c.q[:, :1].expand(-1, 65, -1), "weights": c.weights[:, :1].expand(-1, 65)
    },
    "weights has shape": lambda c: {"weights": c.weights[:1]},
    "weights has dtype": lambda c: {"weights": c.weights.half()},
    "k has shape": lambda c: {"k": c.k[None]},
    "k_scale is None": lambda c: {"k_scale": None},
    "k_scale has shape": lambda c: {"k_scale": c.options["k_scale"][1:]},
    "starts has shape": lambda c: {"starts": lengths([0])},
    "ends has dtype": lambda c: {"ends": c.options["ends"].float()},
    "ends and seqlens_k": lambda c: {"seqlens_k": lengths([9])},
    "max_seqlen_k is -1": lambda c: {"max_seqlen_k": -1},
    "out has shape": lambda c: {"out": c.weights.new_empty(2, 8)},
    "out has strides": lambda c: {"out": c.weights.new_empty(9, 2).T},
    "out overlaps": lambda c: {"out": c.weights[:, :9]},
    "requires grad": lambda c: {"weights": c.weights.requires_grad_()},
}  # fmt: skip
PAGED_FAULTS = {
    "q has shape": lambda c: {"q": c.q[0]},
    "k has shape": lambda c: {"k": c.k[..., :128]},
    "k has dtype": lambda c: {"k": c.k.float()},
    "never copied": lambda c: {"k": c.k[:, ::2]},
    "its own scales": lambda c: {"k_scale": c.weights.flatten()},
    "page_table has shape": lambda c: {"page_table": c.options["page_table"][:1]},
    "starts was passed": lambda c: {"starts": lengths([[0], [0]])},
}


@pytest.mark.parametrize(
    ("is_paged", "message"),
    [*((False, m) for m in UNPAGED_FAULTS), *((True, m) for m in PAGED_FAULTS)],
)
def test_bad_arguments(is_paged, message):
    case = paged([9, 9]) if is_paged else unpaged(causal(2, 9), 9)
    arguments = {"q": case.q, "k": case.k, "weights": case.weights, **case.options}
    with pytest.raises(ValueError, match=message):
        indexer.logits(**arguments | (PAGED_FAULTS if is_paged else UNPAGED_FAULTS)[message](case))


def test_wrong_python_types():
    case = unpaged(causal(2, 9), 9)
    for options in ({"ends": [8, 9]}, {"slots": 1}, {"max_seqlen_k": 9.0}):
        with pytest.raises(TypeError, match=next(iter(options))):
            case.select(4, **options)
    with pytest.raises(TypeError, match="fill"):
        case.select(4, indexer.workspace_bytes, fill=True)


def test_indices_need_no_gradient():
    case = unpaged(causal(2, 9), 9)
    expected = case.expected_indices(4)
    case.weights.requires_grad_()
    assert_same(case.select(4), expected)


def step(q, cache, weights, page_table, seqlens_k):
    options = {"page_table": page_table, "seqlens_k": seqlens_k}
    logits = indexer.logits(q, cache, weights, **options)
    chosen = indexer.topk(logits, 8, ends=seqlens_k[:, None])
    return logits, chosen, indexer.select(q, cache, weights, 8, slots=True, **options)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_step_equals_eager(dynamic, fresh_compiler):
    case = paged([70, 5])
    assert_same(case.logits(compiled(step, dynamic=dynamic)), case.logits(step))


@gpu_only
def test_graph_replays_with_new_lengths():
    case = paged([40000, 40000, 40000], whole=False)
    seqlens_k = case.options["seqlens_k"].fill_(3)
    case.logits(step)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = case.logits(step)
    for new in ([40000, 0, 9000], [5, 17000, 39999]):
        seqlens_k.copy_(lengths(new))
        graph.replay()
        assert_same(results, case.logits(step))


@gpu_only
@pytest.mark.parametrize("heads", [32, 64])
def test_long_prefill(heads):
    case = unpaged([*causal(1500, 3000), *causal(700, 50000, first=3000)], 53000, heads)
    case.check_logits()
    case.check_selection(2048, slots=True)


@gpu_only
@pytest.mark.parametrize("tokens", [1, 2, 4])
def test_long_decode(tokens):
    case = paged([131072, 5, 33000, *range(2040, 9000, 211)], tokens)
    case.check_logits()
    case.check_selection(2048, slots=True)


@gpu_only
def test_a_million_keys():
    case = unpaged(causal(70, 2**20), 2**20, heads=32)
    case.check_selection(2048)


@gpu_only
@pytest.mark.usefixtures("much_memory")
def test_logits_past_four_billion_entries():
    tokens, keys = 2**12 + 8, 2**20
    case = unpaged([(keys - 200, keys)] * 8, keys)
    q, weights = (x.repeat(tokens // 8, *[1] * (x.dim() - 1)) for x in (case.q, case.weights))
    starts = lengths([keys - 200] * tokens)
    actual = indexer.logits(q, case.k, weights, k_scale=case.options["k_scale"], starts=starts)
    assert_same(actual[-8:], case.expected_logits(keys))
    assert_same(indexer.topk(actual, 9, starts=starts)[-8:], case.expected_indices(9))
