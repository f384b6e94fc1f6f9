"""`scaled_dot_product_attention`'s broadcasting and conventions, in terms of `attention`."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant
from torch.utils._python_dispatch import _disable_current_modes

import attentile

_MAX_DROPOUT_SIZE = 256


def make_route(fallback: Callable[..., Tensor] | None) -> Callable[..., Tensor]:
    """A function with PyTorch's signature, which gives `fallback` what attentile cannot serve."""

    def scaled_dot_product_attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """PyTorch's function of this name, computed by attentile."""
        refusal = _refusal(query, key, value, attn_mask, dropout_p)
        if not refusal:
            return _attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        if fallback is None:
            raise NotImplementedError(
                f"attentile cannot serve this scaled_dot_product_attention call: {refusal}. "
                "attentile.integrations.sdpa.register(fallback=True) passes such calls to PyTorch."
            )
        if isinstance(attn_mask, CausalBias):
            # It acts only on the function that torch.nn.functional holds, which is now this one.
            attn_mask = attn_mask._materialize(query.device)
        return fallback(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )

    return scaled_dot_product_attention


def _refusal(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, dropout_p: float
) -> str:
    """Why attentile cannot serve the call, or "". Compiled code must know before the call runs."""
    tensors = {"query": query, "key": key, "value": value}
    if attn_mask is not None and not isinstance(attn_mask, CausalBias):
        tensors["attn_mask"] = attn_mask
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} has type {type(x).__name__}; it must be a torch.Tensor")
        if x.is_nested or x.layout != torch.strided or hasattr(type(x), "__tensor_flatten__"):
            return f"{name} is a nested, sparse or wrapper tensor; it must be a plain strided one"
        if name != "attn_mask" and x.dim() < 2:
            raise ValueError(f"{name} has shape {list(x.shape)}; it must be [..., tokens, size]")
    if not (query.is_cpu or query.is_cuda):
        return f"query is on {query.device.type}; it must be on the CPU or a CUDA device"
    if torch._C._are_functorch_transforms_active():
        return "it is inside a torch.func transform"
    sizes = operator.index(query.shape[-1]), operator.index(value.shape[-1])
    if max(sizes) > _MAX_DROPOUT_SIZE and dropout_p > 0:
        return f"the head size is {max(sizes)}; with dropout it must be at most {_MAX_DROPOUT_SIZE}"
    return str(_backend_refusal(query.device, _working_dtype(query), *sizes))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _backend_refusal(
    device: torch.device, dtype: torch.dtype, head_dim: int, value_dim: int
) -> str:
    return _ask_backend(device, dtype, head_dim, value_dim)


@functools.cache
def _ask_backend(device: torch.device, dtype: torch.dtype, head_dim: int, value_dim: int) -> str:
    # Export and checkpointing watch operators, and these are no part of the model.
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        q, v = (torch.empty(1, 1, 1, n, dtype=dtype, device=device) for n in (head_dim, value_dim))
        try:
            attentile.explain(q, q, v)
        except (ValueError, NotImplementedError) as error:
            return str(error)
    return ""


def _working_dtype(x: Tensor) -> torch.dtype:
    device_type = "cuda" if x.is_cuda else "cpu"
    is_cast = x.is_floating_point() and x.dtype != torch.float64
    if is_cast and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return x.dtype


def _attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, dropout_p: float,
    is_causal: bool, scale: float | None, enable_gqa: bool,
) -> Tensor:  # fmt: skip
    align = "top_left"
    if isinstance(attn_mask, CausalBias):
        _check_causal_bias(attn_mask, query, key, is_causal)
        align = "bottom_right" if attn_mask.variant == CausalVariant.LOWER_RIGHT else "top_left"
        attn_mask, is_causal = None, True

    rank = max(query.dim(), key.dim(), value.dim())
    q, k, v = (_with_rank(x.to(_working_dtype(x)), max(rank, 4)) for x in (query, key, value))
    q, k, v = _match_heads(q, k, v, enable_gqa)
    batch = q.shape[:-3]
    if k.shape[:-3] != batch or v.shape[:-3] != batch:
        batch = torch.broadcast_shapes(batch, k.shape[:-3], v.shape[:-3])
    q, k, v = (_with_one_batch_axis(x, batch).transpose(1, 2) for x in (q, k, v))
    if attn_mask is not None and len(batch) > 1:
        is_shared = math.prod(attn_mask.shape[:-3]) == 1
        attn_mask = _with_one_batch_axis(_with_rank(attn_mask, 3), None if is_shared else batch)

    # Callers view() the result, so its heads and tokens must lie in the order of the query's.
    # Writing them so saves a copy, but autograd does not allow it.
    heads_first = q.stride(2) > q.stride(1)
    out = None
    if heads_first and not _needs_gradient(q, k, v, attn_mask):
        shape = (*q.shape[:-1], v.shape[-1])
        out = torch.empty_permuted(shape, (0, 2, 1, 3), dtype=q.dtype, device=q.device)
    drops_all = dropout_p == 1
    result: Tensor = attentile.attention(
        q,
        k,
        v,
        scale=None if scale is None else float(scale),
        causal=is_causal,
        align=align,
        mask=attn_mask,
        dropout=0.0 if drops_all else dropout_p,
        out=out,
    ).transpose(1, 2)
    if heads_first:
        result = result.contiguous()
    if rank != 4:
        result = result.view((*batch, *result.shape[1:])[-rank:])
    return result * 0 if drops_all else result


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _check_causal_bias(bias: CausalBias, query: Tensor, key: Tensor, is_causal: bool) -> None:
    if is_causal:
        raise ValueError("is_causal is True; it must be False when attn_mask is a CausalBias")
    if (bias.seq_len_q, bias.seq_len_kv) != (query.shape[-2], key.shape[-2]):
        raise ValueError(
            f"attn_mask is a CausalBias for {bias.seq_len_q} queries and {bias.seq_len_kv} keys; "
            f"it must be for {query.shape[-2]} and {key.shape[-2]}"
        )


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.dim() >= rank else x[(None,) * (rank - x.dim())]


def _with_one_batch_axis(x: Tensor, batch: Sequence[int] | None) -> Tensor:
    """Merges the axes before the last three, after broadcasting them to `batch` if it is given."""
    if batch is not None and x.shape[:-3] != batch:
        x = x.expand(*batch, -1, -1, -1)
    return x[None] if x.dim() == 3 else x.flatten(0, -4)


def _match_heads(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, ...]:
    """Gives k and v one head count, which divides q's."""
    q_heads, k_heads, v_heads = counts = [x.shape[-3] for x in (q, k, v)]
    if q_heads == k_heads == v_heads:
        return q, k, v
    if enable_gqa:
        is_valid = 0 not in counts and q_heads % k_heads == 0 and q_heads % v_heads == 0
    else:
        q_heads = max(counts)
        is_valid = all(count in (1, q_heads) for count in counts)
    if not is_valid:
        raise ValueError(
            f"query, key and value have {counts} heads; the counts must broadcast, or with "
            "enable_gqa=True the last two must divide the first"
        )
    shared = k_heads if k_heads == v_heads else q_heads
    return _with_heads(q, q_heads), _with_heads(k, shared), _with_heads(v, shared)


def _with_heads(x: Tensor, heads: int) -> Tensor:
    if x.shape[-3] == heads:
        return x
    return x.unsqueeze(-3).expand(*x.shape[:-2], heads // x.shape[-3], -1, -1).flatten(-4, -3)
