"""S_dmask: every attention weight, negated where dropout dropped it. It is an aid to testing."""

from typing import Any

import torch
from torch import Tensor

import attentile
from attentile import _dropout
from attentile._attention import attention_with_seed
from attentile.compat._packing import locate_tokens

# The original rounds both token axes up to a multiple of this.
_BLOCK = 128


def attention_with_weights(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, options: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the LSE and S_dmask, which is empty without dropout."""
    if not dropout:
        out, lse = attentile.attention(q, k, v, return_lse=True, **options)
        return out, lse, out.new_empty(0)
    seed = _dropout.draw_seed(q.device)
    out, lse = attention_with_seed(seed, q, k, v, dropout=dropout, return_lse=True, **options)
    weights = _weights(q.detach(), k.detach(), options)
    kept = _dropout.keep_mask(seed, dropout, *weights.shape)
    return out, lse, torch.where(kept, weights, -weights)


def _weights(q: Tensor, k: Tensor, options: dict[str, Any]) -> Tensor:
    """[B, H, Sq, Sk] rounded up, with zeros where a query does not see a key."""
    if options.get("cu_seqlens_q") is None:
        batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
        key_index = torch.arange(keys, device=k.device)
    else:
        batch = len(options["cu_seqlens_q"]) - 1
        queries, keys = int(options["max_seqlen_q"]), int(options["max_seqlen_k"])
        _, key_index = locate_tokens(options["cu_seqlens_k"], len(k))

    # Attention over one-hot values yields the weights themselves, a block of keys at a time.
    blocks = []
    for first in range(0, keys, _BLOCK):
        columns = torch.arange(first, first + _BLOCK, device=k.device)
        one_hot = (key_index[:, None, None] == columns).to(k.dtype)
        blocks.append(attentile.attention(q, k, one_hot.expand(*k.shape[:-1], -1), **options))
    rows = torch.cat(blocks, -1) if blocks else q[..., :0]

    weights = rows.new_zeros(batch, _rounded_up(queries), *rows.shape[-2:])
    if q.dim() == 4:
        weights[:, :queries] = rows
    else:
        sequence, index = locate_tokens(options["cu_seqlens_q"], len(q))
        used = (index >= 0) & (index < queries)
        weights[sequence[used], index[used]] = rows[used]
    return weights.transpose(1, 2).contiguous()


def _rounded_up(tokens: int) -> int:
    return (tokens + _BLOCK - 1) // _BLOCK * _BLOCK
