"""The registered operators, their arguments and their fake kernels.

A result that was not asked for is an empty tensor. Shapes are checked where the kernel runs, so a
compiled function raises the same errors as an eager call.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _AutoDispatchBelowAutograd, _dispatch_call_boxed
from torch.overrides import has_torch_function

from attentile._library import ops

attention = ops.attention.default
attention_out = ops.attention_out.default
attention_in_workspace = ops.attention_in_workspace.default
schedule = ops.schedule.default
attention_backward = ops.attention_backward.default
explain = ops.explain.default
check_errors = ops.check_errors.default

# The stable ABI promises no exception but RuntimeError, so the binding's messages name their kind.
_REFUSALS = {"invalid: ": ValueError, "unsupported: ": NotImplementedError}


class Call(NamedTuple):
    """The arguments that every attention operator ends with, in their order."""

    q: Tensor
    k: Tensor
    v: Tensor
    return_lse: bool = False
    causal: bool = False
    scale: float | None = None
    window_left: int | None = None
    window_right: int | None = None
    top_left: bool = False
    chunk: int | None = None
    softcap: float | None = None
    q_offset: int | None = None
    k_offset: int | None = None
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None
    sm_margin: int | None = None
    dropout: float | None = None
    compression_length: int | None = None  # NSA: the keys are compressed entries
    compression_stride: int | None = None
    deterministic: bool = False
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    key_mask: Tensor | None = None
    key_bias: Tensor | None = None
    mask: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqlens_q: Tensor | None = None
    seqlens_k: Tensor | None = None
    key_ranges: Tensor | None = None  # [B, H, Sq, 2 × ranges]
    block_mask: Tensor | None = None
    block_patterns: Tensor | None = None
    seed: Tensor | None = None
    # The backward pass needs none of the rest.
    page_table: Tensor | None = None
    tree_mask: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    q_latent: Tensor | None = None
    schedule: Tensor | None = None
    k_scale_value: float | None = None  # a scale that was given as a number
    v_scale_value: float | None = None
    latent_dim: int | None = None  # MLA: k and v are one cache, with this many latent columns
    num_splits: int | None = None
    batch_invariant: bool = False

    def default_out_dtype(self) -> torch.dtype:
        dtype = self.q.dtype
        return torch.bfloat16 if dtype == torch.float8_e4m3fn else dtype

    def new_out(self, dtype: torch.dtype | None = None) -> Tensor:
        width = self.v.shape[-1:] if self.latent_dim is None else (max(self.latent_dim, 0),)
        return self.q.new_empty(
            (*self.q.shape[:-1], *width), dtype=dtype or self.default_out_dtype()
        )


def below_autograd(operator: Any, arguments: tuple[Any, ...]) -> Any:
    """Runs an operator, past its autograd kernel. No argument may be a list of tensors."""
    with _AutoDispatchBelowAutograd():
        # Calling the operator would make the same check, but far more slowly.
        if has_torch_function(arguments):
            return operator(*arguments)
        return _dispatch_call_boxed(operator._handle, *arguments)


def raise_if_refused(error: Exception) -> None:
    for prefix, kind in _REFUSALS.items():
        if str(error).startswith(prefix):
            raise kind(str(error).removeprefix(prefix)) from None


def _fake_float32(q: Tensor, wanted: bool, *shape: int) -> Tensor:
    return q.new_empty(shape if wanted else (0,), dtype=torch.float32)


def fake_lse(call: Call) -> Tensor:
    q = call.q
    batch, tokens, heads = q.shape[:-3], q.shape[-3:-2], q.shape[-2:-1]
    return _fake_float32(q, call.return_lse, *batch, *heads, *tokens)


def _fake_attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments)
    return call.new_out(), fake_lse(call)


def _fake_attention_out(out: Tensor, *arguments: Any) -> Tensor:
    return fake_lse(Call(*arguments))


def _fake_attention_in_workspace(out: Tensor, workspace: Tensor, *arguments: Any) -> Tensor:
    return fake_lse(Call(*arguments))


def fake_row_gradient(x: Tensor) -> Tensor:
    if x.dim() >= 3 and x.stride(-2) > x.stride(-3):
        return x.new_empty(x.transpose(-3, -2).shape).transpose(-3, -2)
    return x.new_empty(x.shape)


def _fake_attention_backward(
    d_out: Tensor | None,
    d_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    wants_sinks: bool,
    wants_key_bias: bool,
    wants_mask: bool,
    *arguments: object,
) -> tuple[Tensor, ...]:
    call = Call(*arguments)  # type: ignore[arg-type]
    q, k = call.q, call.k
    mask_shape = (1, 1, 1, 1, *(() if call.mask is None else call.mask.shape))
    return (
        *(fake_row_gradient(x) for x in (q, k, call.v)),
        _fake_float32(q, wants_sinks, *q.shape[-2:-1]),
        _fake_float32(q, wants_key_bias, *k.shape[:-2]),
        _fake_float32(q, wants_mask, *mask_shape[-4:-1], *k.shape[-3:-2]),
    )


torch.library.register_fake(attention, _fake_attention)
torch.library.register_fake(attention_out, _fake_attention_out)
torch.library.register_fake(attention_in_workspace, _fake_attention_in_workspace)
torch.library.register_fake(schedule, lambda *arguments: None)
torch.library.register_fake(attention_backward, _fake_attention_backward)
