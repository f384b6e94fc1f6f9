"""The options of fp8_attention's method. Each must show in the result as it does in the model."""

import math

import pytest
import torch

from attentile._reference import fp8
from attentile._reference.fp8_accuracy import relative_error
from fp8_harness import E4M3, WHOLE_METHOD, check_model, every_size, run
from harness import batched, coin, packed, randn

NEARER = 3
SHAPES = {"plain": ((1, 1), {}), "causal GQA": ((3, 1), {"causal": True})}
every_shape = pytest.mark.parametrize("shape", SHAPES)
repairable_sizes = pytest.mark.parametrize("sizes", [(64, 64), (128, 128)], ids=str)
both_qk_dtypes = pytest.mark.parametrize("dots", [{}, E4M3], ids=["int8", "e4m3"])


def problem(shape, sizes, spread=2.0, tokens=(270, 400)):
    """FP16, whose own rounding hides little. Logits have a standard deviation of `spread`."""
    heads, options = SHAPES[shape]
    q, k, v = batched(1, *tokens, heads=heads, sizes=sizes, dtype=torch.float16)
    q *= spread
    # Half of a row's largest is 63.5 steps of INT8, and back ends break that tie differently.
    q[2 * q.abs() == q.abs().amax(-1, keepdim=True)] = 0
    return (q, k, v), options


def check_choice(inputs, options, *rivals, in_lse=True):
    """The result is far nearer to the model than to the model with any rival's options instead."""
    results = check_model(*inputs, **options)
    expected = fp8.attention(*inputs, **options)
    for rival in rivals:
        other = fp8.attention(*inputs, **options | rival)
        for index, name in enumerate(["out", "lse"] if in_lse else ["out"]):
            near, far = (relative_error(results[index], x[index]) for x in (expected, other))
            assert NEARER * near < far, f"{name} is {near:.3g} off, and {far:.3g} from {rival}"


def opposite(name, method):
    if name == "qk_dtype":
        return {name: torch.int8} if name in method else E4M3
    return {name: not method.get(name, getattr(fp8.Method, name))}


@every_shape
@every_size
@pytest.mark.parametrize("name", ["qk_dtype", "bit_exp", "lazy_rescale", "diagonal_first"])
def test_one_option(name, sizes, shape):
    inputs, options = problem(shape, sizes, spread=1.5 if name == "diagonal_first" else 2.0)
    chosen = opposite(name, {})
    # The others only round each weight anew, which all but cancels in the weights' sum.
    in_lse = name in ("qk_dtype", "bit_exp")
    check_choice(inputs, options | chosen, opposite(name, chosen), in_lse=in_lse)


@every_shape
@every_size
@pytest.mark.parametrize("smooth_v", [False, True])
def test_smooth_v(smooth_v, sizes, shape):
    (q, k, v), options = problem(shape, sizes, spread=4.0)
    v += torch.linspace(-3, 3, sizes[1]).to(v)
    check_choice(
        (q, k, v), options | {"smooth_v": smooth_v}, {"smooth_v": not smooth_v}, in_lse=False
    )


def test_smooth_v_leaves_balanced_channels_alone():
    (q, k, v), _ = problem("plain", (64, 64))
    k, v = k[:, :256], v[:, :256]  # beyond these, Hopper's sums are cut up differently
    v[..., :32] += 0.4
    v[..., 32:] += 1.1
    smoothed, plain = (run(q, k, v, smooth_v=choice)[0] for choice in (True, False))
    differs = (smoothed != plain).flatten(0, -2).any(0)
    assert differs.tolist() == [False] * 32 + [True] * 32


@every_shape
@every_size
def test_whole_method(sizes, shape):
    inputs, options = problem(shape, sizes, spread=3.0)
    parts = ("qk_dtype", "bit_exp", "lazy_rescale", "diagonal_first")
    check_choice(inputs, options | WHOLE_METHOD, *(opposite(x, WHOLE_METHOD) for x in parts))


@every_shape
@repairable_sizes
@both_qk_dtypes
@pytest.mark.parametrize("bit_exp", [False, True], ids=["exp2", "bit_exp"])
@pytest.mark.parametrize("tau", [0.0, 64.0])
def test_repair(tau, bit_exp, dots, sizes, shape):
    # Among many keys, or very unequal ones, the tensor cores truncate as much as repair restores.
    inputs, options = problem(shape, sizes, spread=1.0, tokens=(100, 140))
    options = options | dots | {"bit_exp": bit_exp, "repair_tau": tau}
    # No weight reaches 1000, so that rival differs in nothing but the repair, not even its blocks.
    thresholds = {-1.0, 0.0, 64.0, 1000.0} - {tau}
    check_choice(inputs, options, *({"repair_tau": other} for other in thresholds))


@every_shape
@repairable_sizes
@pytest.mark.parametrize("tau", [0.0, 1.0])
def test_whole_method_with_repair(tau, sizes, shape):
    inputs, options = problem(shape, sizes)
    rivals = ({"repair_tau": other} for other in {-1.0, 0.0, 1.0, 1000.0} - {tau})
    check_choice(inputs, options | WHOLE_METHOD | {"repair_tau": tau}, *rivals)


def with_logits(logits):
    """Inputs whose base-2 logits are these in every row, and the options that make them so."""
    q, k, v = batched(1, 8, len(logits), dtype=torch.float16)
    return (q * 0, k, v), {"key_bias": logits[None].to(q.device) * math.log(2)}


@pytest.mark.parametrize(
    ("method", "vanishes"),
    [
        ({}, False),
        ({"bit_exp": True}, False),
        (WHOLE_METHOD, True),
        (WHOLE_METHOD | {"repair_tau": 0.01}, True),
        (WHOLE_METHOD | {"repair_tau": 0.0}, False),
    ],
    ids=["default", "bit_exp", "whole", "whole, partly repaired", "whole, repaired"],
)
def test_weights_far_under_an_early_key(method, vanishes):
    inputs, options = with_logits(7.0 * (torch.arange(4096) == 0))
    _, lse = check_model(*inputs, **options, **method)
    total = 128 if vanishes else 128 + 4095
    torch.testing.assert_close(lse.exp(), torch.full_like(lse, total), rtol=1e-3, atol=0)


@pytest.mark.parametrize(("rise", "moves"), [(7.9, False), (8.1, True)])
def test_lazy_reference_moves_only_past_256(rise, moves):
    """Once it has moved, the keys that follow are too light for the bit pattern."""
    inputs, options = with_logits(rise * (torch.arange(512) == 128))
    _, lse = check_model(*inputs, **options, lazy_rescale=True, bit_exp=True)
    total = 128 + 2**rise + (0 if moves else 383)
    torch.testing.assert_close(lse.exp(), torch.full_like(lse, total), rtol=0.02, atol=0)


def test_a_weight_equal_to_the_threshold_is_repaired():
    inputs, options = with_logits(torch.tensor([0.0] + [-0.05] * 63))
    for tau, weight in ((1.0, 2**-0.05), (1.01, 1)):
        _, lse = check_model(*inputs, **options, **WHOLE_METHOD, repair_tau=tau)
        expected = torch.full_like(lse, 1 + 63 * weight)
        torch.testing.assert_close(lse.exp(), expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize(("tau", "dtype"), [(-1.0, torch.float16), (0.5, torch.bfloat16)], ids=str)
@pytest.mark.parametrize(
    "band", [{}, {"causal": True}, {"window": (150, 40)}, {"chunk": 200}], ids=str
)
def test_whole_method_with_every_other_option(band, tau, dtype):
    q, k, v, layout = packed([300, 0, 129, 7], [333, 20, 520, 130], dtype=dtype)
    options = {"key_mask": coin(1003, heads=0.8), "key_bias": randn(1003), "sinks": randn(2)}
    options |= layout | band | WHOLE_METHOD | {"repair_tau": tau}
    check_choice((3 * q, k, v), options, {"diagonal_first": False})


@every_size
@both_qk_dtypes
def test_each_group_of_tokens_has_its_own_step(dots, sizes):
    """Large tokens coarsen their groups, so the result shows where the groups lie."""
    q, k, v = batched(1, 270, 400, heads=(2, 1), sizes=sizes, dtype=torch.float16)
    q[:, 5::131, 0] *= 20
    # No query reads this channel.
    q[..., 0] = 0
    k[:, 3::101, :, 0] = 60
    check_model(q, k, v, **dots)
