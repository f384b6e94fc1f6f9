"""DeepSeek-V4's attention, written out as the dense attention that it stands for."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attentile._reference.accuracy import assert_accurate
from attentile._reference.forward import attention as dense_attention
from attentile._reference.sparse import keys_at


class _Entries(NamedTuple):
    cache: Tensor
    table: Tensor | None
    starts: Tensor | None

    def room(self, sequence: int) -> int:
        if self.starts is not None:
            return int(self.starts[sequence + 1] - self.starts[sequence])
        return self.cache.shape[1] * (1 if self.table is None else self.table.shape[1])

    def take(self, sequence: int, numbers: Tensor) -> Tensor:
        if self.starts is not None:
            return self.cache.flatten(1)[self.starts[sequence] + numbers]
        size = max(self.cache.shape[1], 1)
        pages = sequence if self.table is None else self.table[sequence][numbers // size].long()
        return keys_at(self.cache, pages * size + numbers % size)


def _places(q: Tensor, starts: Tensor | None) -> Iterator[tuple[int, int] | None]:
    """For each token, its sequence and how many of that's queries are left from it on."""
    if starts is None:
        yield from ((b, q.shape[1] - i) for b in range(len(q)) for i in range(q.shape[1]))
        return
    offsets = starts.tolist()
    yield from [None] * offsets[0]
    for b in range(len(offsets) - 1):
        yield from ((b, left) for left in range(offsets[b + 1] - offsets[b], 0, -1))
    yield from [None] * (len(q) - offsets[-1])


def written_out(
    q: Tensor, kv: Tensor, compressed: Tensor | None = None, *, ratio: int = 0,
    indices: Tensor | None = None, window: int = 128, rotary_table: Tensor | None = None,
    seqlens_k: Tensor | None = None, k_offset: int = 0, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None, cu_seqlens_compressed: Tensor | None = None,
    page_table: Tensor | None = None, compressed_page_table: Tensor | None = None,
    slots: bool = False, tokens: Sequence[int] | None = None, **options: Any,
) -> dict[str, Any]:  # fmt: skip
    """The arguments of a dense batch that has a sequence for each token, or for each of `tokens`.

    The values are the keys, turned as the output is. Gradients flow through k and v.
    """
    recent = _Entries(kv, page_table, cu_seqlens_k)
    places = list(_places(q, cu_seqlens_q))
    chosen = list(range(len(places)) if tokens is None else tokens)
    seen, positions = [], []
    for token in chosen:
        sequence, own = 0, -1
        if (place := places[token]) is not None:
            sequence = place[0]
            own = recent.room(sequence) if seqlens_k is None else int(seqlens_k[sequence])
            own = max(own - place[1], -1)
        positions.append(own + k_offset if own >= 0 else 0)
        if own < 0:
            seen.append(q.new_zeros(0, 512, dtype=torch.float64))
            continue
        numbers = torch.arange(max(own + 1 - window, 0), own + 1, device=q.device)
        parts = [recent.take(sequence, numbers)]
        if compressed is not None:
            count = compressed.shape[:2].numel() if slots else (positions[-1] + 1) // ratio
            if indices is None:
                numbers = torch.arange(count, device=q.device)
            else:
                numbers = indices.flatten(0, -2)[token].long()
                numbers = numbers[(numbers >= 0) & (numbers < count)]
            older = _Entries(compressed, compressed_page_table, cu_seqlens_compressed)
            parts.append(keys_at(compressed, numbers) if slots else older.take(sequence, numbers))
        seen.append(torch.cat(parts).double())
    nothing = q.new_zeros(0, 512, dtype=torch.float64)
    k = torch.nn.utils.rnn.pad_sequence([*seen, nothing], batch_first=True)[:-1, :, None]
    counts = torch.tensor([len(keys) for keys in seen], device=q.device)
    return {
        "q": q.flatten(0, -3)[chosen, None],
        "k": k,
        "v": k if rotary_table is None else turn_back(k, rotary_table[positions][:, None, None]),
        "key_mask": torch.arange(k.shape[1], device=q.device) < counts[:, None],
        **options,
    }


def turn_back(x: Tensor, angles: Tensor) -> Tensor:
    """The inverse RoPE of x's last 64 channels, by rows of a table that broadcast against it."""
    cos, sin = angles.to(x.dtype).chunk(2, -1)
    a, b = x[..., -64::2], x[..., -63::2]
    turned = torch.stack([a * cos + b * sin, b * cos - a * sin], -1)
    return torch.cat([x[..., :-64], turned.flatten(-2)], -1)


def attention(
    q: Tensor, kv: Tensor, compressed: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor]:
    """The FP64 output and LSE of `v4.attention`."""
    out, lse = dense_attention(**written_out(q, kv, compressed, **options))
    return out.view(q.shape), lse.reshape(q.shape[:-1]).mT


def assert_v4_accurate(
    out: Tensor, q: Tensor, kv: Tensor, compressed: Tensor | None = None, *,
    lse: Tensor | None = None, tokens: Sequence[int] | None = None, **options: Any,
) -> None:  # fmt: skip
    """Holds `v4.attention`'s results, or those of some `tokens`, to `assert_accurate`'s rule."""
    if out.shape != q.shape or (lse is not None and lse.mT.shape != q.shape[:-1]):
        raise AssertionError(f"out or lse has the wrong shape for a q of {list(q.shape)}")
    chosen = slice(None) if tokens is None else list(tokens)
    assert_accurate(
        out.flatten(0, -3)[chosen, None],
        lse=None if lse is None else lse.mT.flatten(0, -2)[chosen, :, None],
        **written_out(q, kv, compressed, tokens=tokens, **options),
    )
