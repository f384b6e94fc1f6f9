"""Gradients inside PyTorch: compiled, exported, checkpointed, captured, and refused."""

import contextlib
import functools

import pytest
import torch
from torch._functorch import config as functorch_config
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import attentile
from attentile import _dropout, _ops
from attentile._reference import assert_gradients_accurate
from gradients import differentiate, random_d_lse, random_d_out
from harness import (
    DEVICE,
    assert_same,
    batched,
    coin,
    compiled,
    gpu_only,
    lengths,
    packed,
    randn,
    run,
    starts,
)
from layouts import LAYOUTS
from refusals import OPERATOR_REFUSAL

pytestmark = pytest.mark.usefixtures("fresh_compiler")
eager_and_compiled = pytest.mark.parametrize(
    "wrap", [lambda function: function, compiled], ids=["eager", "compiled"]
)


def leaves(tensors):
    return tuple(x.detach().requires_grad_() for x in tensors)


def learned_inputs():
    """q, k, v, sinks, key_bias and mask."""
    q, k, v = batched(2, 9, 30, sizes=(20, 12))
    return leaves((q, k, v, randn(2, dtype=q.dtype), randn(2, 30), randn(9, 30, dtype=q.dtype)))


def layer(q, k, v, sinks, key_bias, mask):
    return run(q, k, v, causal=True, sinks=sinks, key_bias=key_bias, mask=mask, dropout=0.2)


def train(function, inputs):
    """The results, and the inputs' gradients, from a fixed state of the generator."""
    torch.manual_seed(0)
    inputs = leaves(inputs)
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    torch.autograd.backward(results, [x.detach().cos() for x in results])
    assert all(x.grad.any() for x in inputs)
    return results, [x.grad for x in inputs]


class OperatorLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is not torch.ops.aten.detach.default:
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


def backward_arguments(q, k, v, **options):
    """The arguments of the one operator that the backward pass may call."""
    out, d_out = attentile.attention(q, k, v, **options), random_d_out(q, v)
    with OperatorLog() as log:
        torch.autograd.grad(out, q, d_out)
    ((operator, arguments),) = log.calls
    assert operator is _ops.attention_backward
    return arguments[:7], _ops.Call(*arguments[7:])


def test_call_lists_the_operators_arguments():
    schema = _ops.attention._schema.arguments
    assert _ops.Call._fields == tuple(argument.name for argument in schema)
    assert _ops.Call._field_defaults == {x.name: x.default_value for x in schema[3:]}


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("is_packed", [False, True], ids=["batched", "packed"])
def test_opcheck_of_the_forward(is_packed, return_lse):
    *inputs, sinks, key_bias, mask = learned_inputs()
    options = {"key_bias": key_bias, "mask": mask}
    if is_packed:
        *inputs, options = packed([9, 20], [30, 4])
    options |= {"sinks": sinks, "dropout": 0.2, "seed": _dropout.draw_seed(DEVICE)}
    torch.library.opcheck(_ops.attention, (*leaves(inputs), return_lse), options)


@pytest.mark.parametrize("layout", ["contiguous", "heads first", "rows transposed"])
@pytest.mark.parametrize("is_packed", [False, True], ids=["batched", "packed"])
def test_opcheck_of_the_backward(is_packed, layout):
    if is_packed:
        *inputs, options = packed([9, 20], [30, 4], heads=(4, 2), sizes=(20, 12))
    else:
        inputs, options = batched(2, 9, 30, heads=(4, 2)), {"mask": randn(4, 9, 1)}
    q, k, v = (LAYOUTS[layout](x) for x in inputs)
    options |= {"key_bias": randn(*k.shape[:-2]), "sinks": randn(4)}
    results = (random_d_out(q, v), random_d_lse(q), *run(q, k, v, **options))
    wanted = (not is_packed, True, not is_packed)
    torch.library.opcheck(_ops.attention_backward, (*results, *wanted, q, k, v), options)


@pytest.mark.parametrize(("index", "name"), list(enumerate(["d_out", "d_lse", "out", "lse"])))
def test_backward_operator_checks_its_tensors(index, name):
    q, k, v = batched(2, 9, 30)
    results = [random_d_out(q, v), random_d_lse(q), *run(q, k, v)]
    results[index] = results[index][:1]
    with pytest.raises(OPERATOR_REFUSAL, match=rf"\b{name} has shape \[1, "):
        _ops.attention_backward(*results, False, False, False, q, k, v)


def test_direct_call_of_the_operator():
    inputs = batched(2, 9, 30)
    assert_same(train(lambda *x: _ops.attention(*x)[0], inputs), train(attentile.attention, inputs))


@pytest.mark.parametrize("learns", [False, True])
def test_a_subclass_meets_the_operator(learns):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    q, k, v = batched(2, 9, 30)
    out = attentile.attention(q, k, v.as_subclass(Watched).requires_grad_(learns))
    assert _ops.attention in seen
    assert type(out) is Watched
    assert_same(out.as_subclass(torch.Tensor), attentile.attention(q, k, v))


def test_compile():
    inputs = learned_inputs()
    assert_same(train(compiled(layer), inputs), train(layer, inputs))


def test_compile_with_one_tensor_for_q_k_and_v():
    def self_attention(x):
        return attentile.attention(x, x, x, causal=True)

    inputs = batched(1, 9, 9)[:1]
    assert_same(train(compiled(self_attention), inputs), train(self_attention, inputs))


@torch._dynamo.config.patch(error_on_recompile=True)
def test_dynamic_shapes_compile_once():
    def step(q, k, v, layout):
        return run(q, k, v, causal=True, max_seqlen_q=q.shape[0], **layout)

    dynamic = compiled(step, dynamic=True)
    for sequences in ([20, 30], [70, 1, 40, 8]):
        *inputs, layout = packed(sequences, [n + 11 for n in sequences], heads=(4, 2))
        results = (train(functools.partial(f, layout=layout), inputs) for f in (dynamic, step))
        assert_same(*results)


def test_inductor():
    """Inductor holds each result to the strides of the fake kernel."""
    q, k, v = batched(2, 20, 30, heads=(4, 2))
    inputs = (LAYOUTS["heads first"](q), k, v)
    step = compiled(attentile.attention, backend="inductor")
    assert_same(train(step, inputs), train(attentile.attention, inputs))


@pytest.mark.parametrize("strict", [False, True])
def test_program_exported_without_gradients_has_them_later(strict):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v, sinks, key_bias, mask):
            return layer(q, k, v, sinks, key_bias, mask)[0]

    inputs = tuple(x.detach() for x in learned_inputs())
    program = torch.export.export(Layer(), inputs, strict=strict)
    assert_same(train(program.module(), inputs), train(Layer(), inputs))


@pytest.mark.parametrize(
    "settings",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {
            "use_reentrant": False,
            "context_fn": lambda: create_selective_checkpoint_contexts([_ops.attention]),
        },
    ],
    ids=["reentrant", "non-reentrant", "selective"],
)
def test_checkpointing(settings):
    inputs = learned_inputs()
    assert_same(train(lambda *x: checkpoint(layer, *x, **settings), inputs), train(layer, inputs))


# On CUDA, PyTorch would give the recomputed draw a generator of its own, unlike eager mode's.
@functorch_config.patch(graphsafe_rng_functionalization=False)
def test_compiled_checkpointing():
    inputs = learned_inputs()
    step = compiled(lambda *x: checkpoint(layer, *x, use_reentrant=False))
    assert_same(train(step, inputs), train(layer, inputs))


def test_compiled_checkpointing_drops_the_same_weights_in_both_passes():
    def dropped(q, k, v):
        return attentile.attention(q, k, v, dropout=0.5)

    # With values and an incoming gradient of one-hot rows, each pass spells out its weights.
    q, k, _ = batched(1, 32, 32, heads=(1, 1))
    one_hot = torch.eye(32, dtype=q.dtype, device=DEVICE)[None, :, None]
    step = compiled(lambda *x: checkpoint(dropped, *x, use_reentrant=False))
    for _ in range(2):
        v = one_hot.clone().requires_grad_()
        out = step(q, k, v)
        out.backward(one_hot)
        kept = out[0, :, 0] != 0
        assert 0.4 < kept.float().mean() < 0.6
        assert torch.equal(v.grad[0, :, 0].T != 0, kept)


@eager_and_compiled
def test_autocast(wrap):
    inputs = (*batched(1, 20, 40, dtype=torch.float32), randn(2), randn(1, 40), randn(20, 40))
    step = torch.autocast(DEVICE.type, torch.float16)(wrap(layer))
    expected = train(lambda q, k, v, *rest: layer(q.half(), k.half(), v.half(), *rest), inputs)
    assert_same(train(step, inputs), expected)


def test_vmap_keeps_gradients():
    def mapped(*inputs):
        return torch.vmap(attentile.attention)(*(x[:, None] for x in inputs))[:, 0]

    inputs = batched(2, 9, 30)
    torch.testing.assert_close(train(mapped, inputs), train(attentile.attention, inputs))


def test_backward_asks_for_no_more_than_is_needed():
    q, k, v = batched(1, 9, 30)
    learned = {"sinks": randn(2), "key_bias": randn(1, 30).requires_grad_(), "mask": randn(9, 30)}
    (_, d_lse, _, _, *wanted), _ = backward_arguments(q.requires_grad_(), k, v, **learned)
    assert d_lse is None and wanted == [False, True, False]


@contextlib.contextmanager
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def test_determinism_follows_the_option_and_pytorchs_switch():
    inputs = leaves(batched(1, 9, 30))
    assert not backward_arguments(*inputs)[1].deterministic
    assert backward_arguments(*inputs, deterministic=True)[1].deterministic
    with deterministic_algorithms():
        assert backward_arguments(*inputs)[1].deterministic


@pytest.mark.parametrize("has_biases", [False, True])
def test_every_element_is_written_when_new_memory_is_nan(has_biases):
    q, k, v = batched(2, 70, 1100)
    options = {"seqlens_q": lengths([50, 0]), "seqlens_k": lengths([900, 9]), "window": (600, 0)}
    if has_biases:
        options |= {"sinks": randn(2), "key_bias": randn(2, 1100), "mask": randn(70, 1100)}
    d_out = random_d_out(q, v)
    with deterministic_algorithms():  # which also fills all new memory with NaN
        gradients = differentiate(d_out, q, k, v, **options)
    assert_gradients_accurate(gradients, d_out, q, k, v, **options)


def test_backward_twice_through_a_retained_graph():
    inputs = learned_inputs()
    loss = layer(*inputs)[0].sum()
    first = torch.autograd.grad(loss, inputs, retain_graph=True)
    assert_same(torch.autograd.grad(loss, inputs), first)


@pytest.mark.parametrize("name", ["k", "key_mask", "seqlens_k"])
def test_input_changed_before_the_backward_pass_is_noticed(name):
    inputs = dict(zip("qkv", batched(1, 9, 30), strict=True))
    inputs |= {"key_mask": coin(1, 30), "seqlens_k": lengths([20])}
    inputs["q"].requires_grad_()
    out = attentile.attention(**inputs)
    inputs[name].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_nothing_is_recorded_without_need():
    inputs = learned_inputs()
    assert not any(x.requires_grad for x in layer(*(x.detach() for x in inputs)))
    with torch.no_grad():
        assert not any(x.requires_grad for x in layer(*inputs))


@gpu_only
@pytest.mark.parametrize("deterministic", [False, True])
def test_step_captured_short_replays_long(deterministic):
    inputs = leaves(packed([3000], [3000], heads=(8, 2), sizes=(128, 128))[:3])
    d_out, offsets = random_d_out(inputs[0], inputs[2]), starts([1, 2, 3])
    options = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "deterministic": deterministic}

    def step():
        gradients = torch.autograd.grad(attentile.attention(*inputs, **options), inputs, d_out)
        return dict(zip("qkv", gradients, strict=True))

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gradients = step()
    for sequences in ([1000, 1500, 500], [0, 2999, 1], [5, 5, 5]):
        offsets.copy_(starts(sequences))
        graph.replay()
        assert_gradients_accurate(gradients, d_out, *inputs, **options)


def test_alibi_slopes_that_require_grad_are_refused():
    inputs, slopes = batched(1, 5, 7), randn(2).requires_grad_()
    with pytest.raises(NotImplementedError, match="alibi_slopes requires grad"):
        run(*inputs, alibi_slopes=slopes)
    assert not attentile.is_supported(*inputs, alibi_slopes=slopes)
    with torch.no_grad():
        assert_same(run(*inputs, alibi_slopes=slopes), run(*inputs, alibi_slopes=slopes.detach()))


@eager_and_compiled
@pytest.mark.parametrize("name", ["q", "out"])
def test_out_is_refused_where_a_gradient_is_needed(name, wrap):
    inputs = dict(zip("qkv", batched(1, 5, 7), strict=True))
    inputs["out"] = torch.empty_like(inputs["q"])
    inputs[name].requires_grad_()
    with pytest.raises((ValueError, RuntimeError), match="out was given, and it or an input"):
        wrap(run)(**inputs)
    assert not attentile.is_supported(**inputs)
    with torch.no_grad():
        assert_same(wrap(run)(**inputs), run(*(inputs[x] for x in "qkv")))
        with pytest.raises(OPERATOR_REFUSAL, match="out has dtype float32"):
            wrap(run)(**inputs | {"out": inputs["out"].float()})


def test_double_backward_is_refused():
    inputs = leaves(batched(1, 5, 7))
    loss = attentile.attention(*inputs).sum()
    expected = torch.autograd.grad(loss, inputs, retain_graph=True)
    gradients = torch.autograd.grad(loss, inputs, create_graph=True)
    assert_same(gradients, expected)
    with pytest.raises(NotImplementedError, match="double backward"):
        (loss + gradients[0].square().sum()).backward()


@pytest.mark.parametrize("attend", [run, _ops.attention], ids=["function", "operator"])
def test_forward_mode_is_refused(attend):
    q, k, v = batched(1, 5, 7)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda q: attend(q, k, v)[0], (q,), (q,))
    with forward_ad.dual_level():
        assert_same(attend(q, k, v)[0], attentile.attention(q, k, v))
        with pytest.raises(NotImplementedError, match="forward-mode"):
            attend(q, forward_ad.make_dual(k, k), v)


def test_func_grad_is_refused():
    q, k, v = batched(1, 5, 7)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda q: attentile.attention(q, k, v).sum())(q)
