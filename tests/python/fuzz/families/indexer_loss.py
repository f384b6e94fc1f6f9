"""`indexer.kl_loss` and its gradients, over lists and over ranges."""

import torch

from attentile import indexer
from attentile._reference import indexer_loss as reference
from fuzz.calls import call
from fuzz.lists import draw_list_lengths, draw_lists
from fuzz.ranges import draw_ranges, spoil_range
from harness import coin, randn
from test_indexer_loss import problem

_INPUTS = ("index_q", "index_k", "index_weights", "q", "k")


def fuzz(case):
    tokens, heads = case.count(7, 1), case.pick(1, 3, 16, 17, 64, 130)
    keys = case.count(case.budget(400) // tokens, 1)
    index_heads, width = case.pick(1, 4, 17, 32, 64), case.pick(512, 576)
    *inputs, d_loss = problem(tokens, keys, heads, index_heads, width, case.dtype())
    if case.chance(0.6):
        entries, fault = case.count(400 // tokens, 1), None
        sound = {"indices": draw_lists(case, (tokens, entries), keys)}
        selection = sound = sound | case.some(
            0.4, lengths=draw_list_lengths(case, (tokens,), entries)
        )
    else:
        ranges = draw_ranges(case, tokens, keys)
        selection, fault = spoil_range(case, ranges, keys)
        selection |= case.some(0.3, max_seqlen_k=max(1, *(end - start for start, end in ranges)))
        sound = dict(zip(("starts", "ends"), torch.tensor(ranges).T, strict=True))
    is_unused = torch.ones(keys, dtype=torch.bool)
    for token in range(tokens):
        is_unused[reference.token_keys(token, keys, **sound)] = False
    inputs[1][is_unused] = inputs[4][is_unused] = torch.nan
    lse = (6 + 2 * randn(heads, tokens)).masked_fill(coin(heads, tokens, heads=0.1), -torch.inf)
    options = case.some(0.4, lse=lse, scale=0.07)
    given = dict(zip(_INPUTS, inputs, strict=True)) | selection | options
    given |= case.some(0.4, deterministic=True)
    if results := call(
        case, indexer.kl_loss, given, wanted=_INPUTS[:3], upstream=[d_loss], fault=fault
    ):
        found = [*results.values, *results.gradients.values()]
        reference.assert_accurate(found, *inputs, d_loss, **sound, **options)
