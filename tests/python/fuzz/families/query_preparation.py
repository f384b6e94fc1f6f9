"""`mla.prepare_query` and `v4.prepare_query`."""

import torch

from attentile import mla, v4
from attentile._reference import preparation as reference
from fuzz.calls import Fault, call, unwritten
from preparing import TABLE_ROWS, assert_same_bits, random_table
from test_prepare_query import OUTPUTS, arguments, assert_matches
from test_v4_preparation import queries


def _draw_call(case):
    """The function, its reference, and its arguments."""
    heads, dtype = case.pick(1, 3, 8, 16, 33, 128), case.dtype()
    shape = (case.count(case.budget(200) // heads), heads, case.pick(1, 4, 7, 32, 64))
    shape = (min(shape[0], 1000 // shape[2]), *shape[1:])
    without = case.pick((), (), ("index_q", "index_weights"))
    if case.chance(0.4):
        given = {name: x for name, x in queries(*shape, dtype).items() if name not in without}
        return v4.prepare_query, reference.prepare_v4_query, given | case.some(0.3, norm_eps=0.5)
    without += case.pick((), ("q_scale",), ("q_latent",), ("q_latent", "q_scale"))
    given = arguments(*shape, dtype, without)
    if "index_q" in given:
        given |= case.some(
            0.4, index_interleaved=True, index_weight_scale=0.25, index_rotary_table=random_table()
        )
    return mla.prepare_query, reference.prepare_query, given


def fuzz(case):
    function, plain, given = _draw_call(case)
    positions = given["positions"] = case.integers(given["positions"])
    expected = plain(**given)
    is_sound, fault = torch.ones(len(positions), dtype=torch.bool), None
    if len(positions) > 0 and case.chance(0.25):
        token, fault = case.randrange(len(positions)), Fault("position")
        given["positions"] = case.spoiled(positions, token, case.outside(TABLE_ROWS))
        is_sound[token] = False
    outputs = {}
    if fault or case.chance(0.6):
        pairs = zip(OUTPUTS, expected, strict=False)
        outputs = {name: unwritten(*x.shape, dtype=x.dtype) for name, x in pairs}
    before = [x.clone() for x in outputs.values()]
    if results := call(case, function, given | outputs, written=OUTPUTS, fault=fault):
        assert_matches(*([x[is_sound] for x in group] for group in (results.values, expected)))
    skipped = ~is_sound if results else slice(None)
    for now, old in zip(outputs.values(), before, strict=True):
        assert_same_bits(now[skipped], old[skipped])
