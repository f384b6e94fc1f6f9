"""`v4.two_segment_attention`."""

import torch

from attentile import v4
from attentile._reference.two_segment import assert_two_segment_accurate
from fuzz.calls import call
from harness import randn
from test_two_segment import inputs


def fuzz(case):
    batch, heads, tokens = case.randint(1, 3), case.pick(1, 5, 16, 64, 70), case.pick(1, 1, 2, 5)
    width = case.pick(64, 128, 256, 512)
    most = case.budget(60_000) // (batch * (heads * tokens + width // 4))
    live = case.count(most)
    window_len = case.pick(0, live, case.count(live), case.count(live))
    q, k, v = inputs(batch, heads, tokens, live + case.pick(0, 1, 13), width, case.dtype())
    k[:, live:] = v[..., live:] = torch.nan
    given = {"q": q, "k": k, "v": v, "n_compressed": live - window_len, "window_len": window_len}
    sinks = 2 * randn(*case.pick([heads], [case.pick(1, n) for n in (batch, heads, tokens)]))
    given |= case.some(
        0.4, causal=True, align="top_left", sinks=sinks, sink_mode="window_bias", scale=0.07
    )
    assert_two_segment_accurate(*call(case, v4.two_segment_attention, given).values, **given)
