"""What comes before DeepSeek's attention: preparing its queries, and writing its caches."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._C import _increment_version

from attentile import _arguments, _ops
from attentile._library import ops

_prepare_query = ops.prepare_query.default
_write_mla_cache = ops.write_mla_cache.default
_write_index_cache = ops.write_index_cache.default
_prepare_v4_query = ops.prepare_v4_query.default
_write_v4_cache = ops.write_v4_cache.default

_FP8 = torch.float8_e4m3fn
_LATENT_DIM = 512
_ROPE_DIM = 64
_INDEX_DIM = 128


def prepare_query(
    q_rope: Tensor,
    *,
    positions: Tensor,
    rotary_table: Tensor,
    q_latent: Tensor | None = None,
    q_scale: Tensor | float | None = None,
    index_q: Tensor | None = None,
    index_weights: Tensor | None = None,
    index_rotary_table: Tensor | None = None,
    index_interleaved: bool = False,
    index_weight_scale: float | None = None,
    out: Tensor | None = None,
    index_q_out: Tensor | None = None,
    index_weights_out: Tensor | None = None,
) -> Any:
    """Turns, packs and quantises the queries of MLA and of its indexer, in one launch.

    Arithmetic is float32, rounded once. A GPU leaves the outputs of a token as they were if its
    position is outside a table, and `check_errors` then raises. The CPU raises at once, and writes
    nothing.

    Args:
        q_rope: [T, H, 64], which RoPE turns in pairs of neighbouring channels.
        positions: [T], int32 or int64.
        rotary_table: [positions, 64], 32 cosines and then 32 sines, in float32 or `q_rope`'s dtype.
        q_latent: [T, H, 512], the absorbed query. It goes in front of the turned `q_rope`.
        q_scale: A float, or a float32 tensor that holds one. It makes the query float8_e4m3fn:
            stored = real * (1 / q_scale), saturated at 448. A zero or subnormal scale stores 0.
        index_q: [T, G, 128]. Each head has its first 64 channels turned, and is divided by the
            least power of two s that brings it within 448.
        index_weights: [T, G], in any float type of 16 or 32 bits. It comes with `index_q`.
        index_rotary_table: The indexer's own table. The default is `rotary_table`.
        index_interleaved: The indexer's pair u is channels (2u, 2u + 1), not (u, u + 32).
        index_weight_scale: Each weight is multiplied by s and this. The default is
            (128 * G) ** -0.5.
        out: Where to write the query. It may be `q_rope` itself, or the last columns of a tensor
            whose first ones hold the absorbed query already.
        index_q_out: Where to write the indexer's query.
        index_weights_out: Where to write its weights.

    Returns:
        The query, [T, H, 576] with `q_latent` and else [T, H, 64]. With `index_q`, a tuple of that,
        the indexer's float8_e4m3fn query [T, G, 128] and its float32 weights [T, G].

    Raises:
        TypeError: An argument has the wrong Python type.
        ValueError: An argument has a wrong shape, dtype, device or value, or needs a gradient.
        NotImplementedError: The call is valid, but its back end cannot serve it.
    """
    q_scales = _split_scale("q_scale", q_scale)
    check_tensors(
        {"q_rope": q_rope, "positions": positions, "rotary_table": rotary_table},
        {
            "q_latent": q_latent, "q_scale": q_scales[0], "index_q": index_q, "out": out,
            "index_weights": index_weights, "index_rotary_table": index_rotary_table,
            "index_q_out": index_q_out, "index_weights_out": index_weights_out,
        },
    )  # fmt: skip
    if out is None:
        _arguments.size_within("q_rope", math.prod(q_rope.shape[:1]), "tokens")
        width = _ROPE_DIM if q_latent is None else _LATENT_DIM + _ROPE_DIM
        out = q_rope.new_empty((*q_rope.shape[:2], width), dtype=None if q_scale is None else _FP8)
    if index_q is None and index_rotary_table is not None:
        raise ValueError("index_rotary_table was given without index_q")
    outputs = (out, *_index_outputs(index_q, index_weights, index_q_out, index_weights_out))
    run_writer(
        _prepare_query, outputs, q_rope, positions, rotary_table, q_latent, *q_scales, index_q,
        index_weights, index_rotary_table, _arguments.flag("index_interleaved", index_interleaved),
        _weight_scale(index_weight_scale, index_q),
    )  # fmt: skip
    return out if index_q is None else outputs


def prepare_v4_query(
    q: Tensor,
    *,
    positions: Tensor,
    rotary_table: Tensor,
    norm_eps: float = 1e-6,
    index_q: Tensor | None = None,
    index_weights: Tensor | None = None,
    index_weight_scale: float | None = None,
    out: Tensor | None = None,
    index_q_out: Tensor | None = None,
    index_weights_out: Tensor | None = None,
) -> Any:
    """Normalises and turns V4's queries, and turns and quantises its indexer's, in one launch.

    RoPE turns the last 64 channels of both, in pairs of neighbours. What is not listed here is as
    in `mla.prepare_query`.

    Args:
        q: [T, H, 512]. Each head gets an RMS norm without gains, and then RoPE.
        norm_eps: Added to the mean square.
        index_q: [T, G, 128], which gets no norm.
        out: Where to write the query. It may be `q` itself.

    Returns:
        The query, like `q`. With `index_q`, a tuple of that, the indexer's float8_e4m3fn query
        [T, G, 128] and its float32 weights [T, G].
    """
    check_tensors(
        {"q": q, "positions": positions, "rotary_table": rotary_table},
        {
            "index_q": index_q, "index_weights": index_weights, "out": out,
            "index_q_out": index_q_out, "index_weights_out": index_weights_out,
        },
    )  # fmt: skip
    if out is None:
        _arguments.size_within("q", math.prod(q.shape[:1]), "tokens")
        out = q.new_empty(q.shape)
    outputs = (out, *_index_outputs(index_q, index_weights, index_q_out, index_weights_out))
    run_writer(
        _prepare_v4_query, outputs, q, positions, rotary_table, None, None, None, index_q,
        index_weights, None, True, _weight_scale(index_weight_scale, index_q),
        _arguments.real("norm_eps", norm_eps),
    )  # fmt: skip
    return out if index_q is None else outputs


def write_mla_cache(
    cache: Tensor,
    latent: Tensor,
    k_rope: Tensor,
    *,
    slots: Tensor,
    positions: Tensor,
    rotary_table: Tensor,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    cache_scale: Tensor | float | None = None,
    tight_scales: bool = False,
) -> None:
    """Normalises, turns and quantises MLA's new keys, and puts them in their slots, in one launch.

    Arithmetic is float32, rounded once. A GPU leaves out a token whose slot is past the cache or
    whose position is outside the table, and `check_errors` then raises. The CPU raises at once, and
    writes nothing. No two tokens may have one slot.

    Args:
        cache: [pages, page_size, W] or [pages, page_size, 1, W], which is never copied. W = 576
            holds [latent | k_rope] in their dtype or in float8_e4m3fn. W = 656, in any type of one
            byte, is the format of sparse attention, with a scale for each 128 latent channels.
        latent: [T, 512].
        k_rope: [T, 64], which RoPE turns in pairs of neighbouring channels.
        slots: [T], int32 or int64: page * page_size + offset. A negative one is padding.
        positions: [T], int32 or int64. Those of padding may be anything.
        rotary_table: [positions, 64], 32 cosines and then 32 sines, in float32 or `latent`'s dtype.
        norm_weight: [512], the gains of an RMS norm of `latent`, in float32 or its dtype. Without
            them there is no norm.
        norm_eps: Added to the mean square.
        cache_scale: For 576 of float8_e4m3fn: a float, or a float32 tensor that holds one. The
            cache gets real / cache_scale, saturated at 448. A scale of 0 stores 0.
        tight_scales: For 656 bytes: a scale is the largest magnitude / 448, as vLLM writes it, and
            not the next power of two.

    Raises:
        TypeError: An argument has the wrong Python type.
        ValueError: An argument has a wrong shape, dtype, device or value, or needs a gradient.
        NotImplementedError: The call is valid, but its back end cannot serve it.
    """
    scales = _split_scale("cache_scale", cache_scale)
    check_tensors(
        {
            "latent": latent, "cache": cache, "k_rope": k_rope, "slots": slots,
            "positions": positions, "rotary_table": rotary_table,
        },
        {"norm_weight": norm_weight, "cache_scale": scales[0]},
    )  # fmt: skip
    run_writer(
        _write_mla_cache, (cache,), latent, slots, positions, rotary_table, norm_weight,
        _arguments.real("norm_eps", norm_eps), k_rope, *scales,
        _arguments.flag("tight_scales", tight_scales),
    )  # fmt: skip


def write_index_cache(
    cache: Tensor,
    k: Tensor,
    *,
    slots: Tensor,
    positions: Tensor,
    rotary_table: Tensor,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    norm_eps: float = 1e-6,
    interleaved: bool = False,
) -> None:
    """Normalises, turns and quantises the indexer's new keys, and puts them in their slots.

    It is one launch. What is not listed here is as in `mla.write_cache`.

    Args:
        cache: [pages, page_size, 132] or [pages, page_size, 1, 132], in any type of one byte, with
            contiguous pages. A page holds all its tokens' codes, and then a float32 scale for each.
        k: [T, 128]. After the norm it has its first 64 channels turned, and is divided by the
            least power of two that brings it within 448.
        norm_weight: [128], the gains of a layer norm. Without them there is no norm.
        norm_bias: Like `norm_weight`.
        interleaved: Pair u is channels (2u, 2u + 1), not (u, u + 32).
    """
    check_tensors(
        {
            "k": k, "cache": cache, "slots": slots, "positions": positions,
            "rotary_table": rotary_table,
        },
        {"norm_weight": norm_weight, "norm_bias": norm_bias},
    )  # fmt: skip
    run_writer(
        _write_index_cache, (cache,), k, slots, positions, rotary_table, norm_weight,
        _arguments.real("norm_eps", norm_eps), norm_bias,
        _arguments.flag("interleaved", interleaved),
    )  # fmt: skip


def write_v4_cache(
    cache: Tensor,
    k: Tensor,
    *,
    slots: Tensor,
    positions: Tensor,
    rotary_table: Tensor,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
) -> None:
    """Normalises, turns and quantises the new entries of V4's window, and puts them in their slots.

    It is one launch. What is not listed here is as in `mla.write_cache`.

    Args:
        cache: [pages, page_size, W] or [pages, page_size, 1, W], which is never copied. W = 512
            holds `k`'s dtype. W = 584, in any type of one byte and with contiguous pages, holds the
            entry rounded to bfloat16, with its first 448 channels quantised in groups of 64.
        k: [T, 512], both key and value. After the norm, RoPE turns its last 64 channels in pairs of
            neighbours.
        norm_weight: [512], the gains of an RMS norm. Without them there is no norm.
    """
    check_tensors(
        {
            "k": k, "cache": cache, "slots": slots, "positions": positions,
            "rotary_table": rotary_table,
        },
        {"norm_weight": norm_weight},
    )  # fmt: skip
    run_writer(
        _write_v4_cache, (cache,), k, slots, positions, rotary_table, norm_weight,
        _arguments.real("norm_eps", norm_eps),
    )  # fmt: skip


def _index_outputs(
    index_q: Tensor | None, weights: Tensor | None, q_out: Tensor | None, weights_out: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    if index_q is None:
        given = {"index_weights": weights, "index_q_out": q_out, "index_weights_out": weights_out}
        for name, x in given.items():
            if x is not None:
                raise ValueError(f"{name} was given without index_q")
        return None, None
    if weights is None:
        raise ValueError("index_q was given without index_weights")
    if q_out is None:
        q_out = index_q.new_empty(index_q.shape, dtype=_FP8)
    if weights_out is None:
        weights_out = index_q.new_empty(index_q.shape[:2], dtype=torch.float32)
    return q_out, weights_out


def _weight_scale(given: float | None, index_q: Tensor | None) -> float:
    if given is None:
        heads = index_q.shape[1] if index_q is not None and index_q.dim() == 3 else 1
        given = (_INDEX_DIM * max(heads, 1)) ** -0.5
    return _arguments.real("index_weight_scale", given)


def _split_scale(name: str, value: object) -> tuple[Tensor | None, float | None]:
    if value is None or isinstance(value, Tensor):
        return value, None
    return _arguments.cache_scale(name, value, None)


def check_tensors(
    required: dict[str, Tensor], optional: dict[str, Tensor | None], caller: str = "this function"
) -> None:
    """The first one sets the device."""
    first_name, first = next(iter(required.items()))
    given = required | {name: x for name, x in optional.items() if x is not None}
    for name, x in given.items():
        if _arguments.tensor(name, x, first, first_name).requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires grad, but {caller} has no backward pass; use "
                "torch.no_grad(), or detach it"
            )


def run_writer(operator: Any, outputs: tuple[Tensor | None, ...], *inputs: object) -> None:
    """Runs an operator whose first arguments are the tensors that it writes."""
    try:
        operator(*outputs, *inputs)
    except (RuntimeError, ValueError) as error:
        _ops.raise_if_refused(error)
        raise
    if not torch.compiler.is_compiling():
        _increment_version([x for x in outputs if x is not None])


_kernels = torch.library.Library("attentile", "IMPL", "Autograd")
for _operator in (
    _prepare_query, _prepare_v4_query, _write_mla_cache, _write_index_cache, _write_v4_cache,
):  # fmt: skip
    _kernels.impl(_operator, torch.library.fallthrough_kernel)
    torch.library.register_fake(_operator, lambda *arguments: None)
