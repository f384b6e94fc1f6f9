"""`attention` without a cache: batched, packed and under custom masks, in both passes."""

import torch

import attentile
from attentile import _dropout
from attentile._attention import attention_with_seed
from attentile._reference import assert_accurate, assert_gradients_accurate
from attentile.masks import BlockMask
from fuzz import problems
from fuzz.calls import call, unwritten
from fuzz.placement import Layout
from fuzz.sequences import draw_side, spoil_lengths, whole_side
from gradients import DIFFERENTIABLE
from test_custom_masks import random_blocks, random_ranges, written_out

PATTERNS = {"patterns": Layout.CONTIGUOUS}


def with_block_mask(blocks=None, patterns=None, **arguments):
    """A BlockMask travels to the device as its two tensors."""
    if blocks is not None:
        lengths = (arguments[name].shape[1] for name in "qk")
        arguments["block_mask"] = BlockMask(blocks, patterns, *lengths)
    return arguments


def attention(seed=None, **arguments):
    arguments = with_block_mask(**arguments)
    if seed is None:
        return attentile.attention(**arguments, return_lse=True)
    return attention_with_seed(seed, **arguments, return_lse=True)


def _workspace_bytes(seed=None, **arguments):
    return attentile.workspace_bytes(**with_block_mask(**arguments))


def _check(case, shape, queries, given, sound, fault=None):
    """`sound` has the arguments under which the reference gives the result of `given`."""
    q, k, v = (given[name] for name in "qkv")
    given = dict(given)
    if max(q.shape[-1], v.shape[-1]) <= 256 and case.chance(0.12):
        seed, share = _dropout.draw_seed(q.device), case.pick(0.1, 0.5)
        keep = _dropout.keep_mask(seed, share, shape.batch, shape.heads, shape.queries, shape.keys)
        given |= {"dropout": share, "seed": seed}
        sound = sound | {"dropout": share, "keep": keep}
    else:
        given |= case.some(0.1, num_splits=case.pick(1, 3), batch_invariant=True)
    wanted, upstream = [], ()
    if case.chance(0.55):
        present = [name for name in DIFFERENTIABLE if name in given]
        wanted = [name for name in present if given[name].is_floating_point() and case.chance(0.9)]
        upstream = problems.draw_upstream(case, queries, shape.heads, v.shape[-1], q.dtype)
        given |= case.some(0.4, deterministic=True)
    elif case.chance(0.7):
        given["out"] = unwritten(*q.shape[:-1], v.shape[-1], dtype=k.dtype)
    results = call(
        case, attention, given, layouts=PATTERNS, written=["out"], wanted=wanted, upstream=upstream,
        workspace_bytes=_workspace_bytes, fault=fault,
    )  # fmt: skip
    if results:
        assert_accurate(results.values[0], lse=results.values[1], **sound)
    if results and wanted:
        assert_gradients_accurate(results.gradients, upstream[0], d_lse=upstream[1], **sound)


def fuzz_lengths(case):
    dtype, sizes = case.dtype(), problems.draw_head_sizes(case)
    if case.chance(0.06):
        sizes = case.pick((512, 512), (576, 512), (case.randint(257, 576), case.randint(1, 512)))
    shape = problems.draw_shape(case, max(sizes))
    packing = case.pick("", "", "", "qk", "qk", "q", "k")
    queries = draw_side(case, "q", shape.batch, shape.queries, packed="q" in packing)
    keys = draw_side(case, "k", shape.batch, shape.keys, packed="k" in packing)
    options = problems.draw_band(case, shape.keys) | queries.options | keys.options
    options |= problems.draw_scores(case, shape, queries, keys, dtype)
    given = problems.draw_tensors(shape, sizes, queries, keys, dtype) | options
    for name in case.some(0.05, q=None, k=None, v=None):
        given[name] = given[name][..., :1, :].expand_as(given[name])
    bad, sound, fault = {}, {}, None
    if shape.keys > 0 and min(queries.used) > 0 and case.chance(0.2):
        bad, sound, fault = spoil_lengths(case, case.pick(queries, keys))
    _check(case, shape, queries, given | bad, given | sound, fault)


def draw_custom_mask(case, shape, q, k):
    """Returns the arguments, with ranges and blocks that name nothing, and what they show."""
    batch, heads, custom = case.pick(1, shape.batch), case.pick(1, shape.heads), {}
    kinds = case.pick("ranges", "ranges", "blocks", "blocks", "ranges and blocks")
    if "ranges" in kinds:
        planes = case.pick((), (batch,), (batch, heads))
        ranges = random_ranges(planes, q.shape[1], k.shape[1], case.randint(1, 8)).long()
        is_far = torch.rand(ranges.shape) < case.pick(0, 0.02)
        custom["key_ranges"] = case.integers(ranges.masked_fill(is_far, case.outside(k.shape[1])))
    given = dict(custom)
    if "blocks" in kinds:
        mask = random_blocks((batch, heads), q.shape[1], k.shape[1], case.pick(64, 128))
        custom["block_mask"] = mask
        given |= {"blocks": mask.blocks, "patterns": mask.patterns}
    return given, written_out(q, k, **custom)


def fuzz_custom_masks(case):
    dtype, sizes = case.dtype(), problems.draw_head_sizes(case)
    shape = problems.draw_shape(case, max(sizes), least=1)
    queries = whole_side("q", shape.batch, shape.queries)
    keys = whole_side("k", shape.batch, shape.keys)
    options = problems.draw_band(case, shape.keys) if case.chance(0.5) else {}
    options |= problems.draw_scores(case, shape, queries, keys, dtype)
    given = problems.draw_tensors(shape, sizes, queries, keys, dtype) | options
    custom, visible = draw_custom_mask(case, shape, given["q"], given["k"])
    # The reference has one mask, so a dense one beside the custom one gets no gradient here.
    if "mask" in given:
        given["mask"] = given["mask"] > 0 if given["mask"].is_floating_point() else given["mask"]
        visible = visible & given["mask"]
    _check(case, shape, queries, given | custom, given | {"mask": visible})
