"""Operator rows that have a backward pass, and are checked on a sample of their queries."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from attentile._bench.operator_rows import Call, normal, spread
from attentile._reference import nsa as reference

_CHECKED_TOKENS = 4

Forward = Callable[..., Tensor]


@dataclass
class Inputs:
    tensors: Sequence[Tensor]  # q, k and v, and then any gates
    d_out: Tensor
    # A backward row's forward passes run once, and their graphs are kept.
    outputs: dict[Forward, Tensor] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class TrainingRow(ABC):
    id: str
    s: int
    hq: int
    hk: int
    d: int
    device: str
    dv: int | None = None
    b: int = 1
    backward: bool = False
    family: str

    fp8 = False

    @property
    def flops(self) -> int:
        forward = 2 * self.b * self.hq * self._visible_pairs * (self.d + self._value_dim)
        return forward * 5 // 2 if self.backward else forward

    @property
    def input_bytes(self) -> int:
        key_elements = self._keys * self.hk * (self.d + self._value_dim)
        return 2 * self.b * (self.s * self.hq * self.d + key_elements)

    @property
    def traffic_bytes(self) -> int:
        forward = self.input_bytes + 2 * self.b * self.s * self.hq * self._value_dim
        return 2 * forward if self.backward else forward

    def make_inputs(self, generator: torch.Generator) -> Inputs:
        tensors = [normal(generator, self.b, *shape) for shape in self._shapes]
        d_out = normal(generator, self.b, self.s if self.backward else 0, self.hq, self._value_dim)
        return Inputs([x.requires_grad_(self.backward) for x in tensors], d_out)

    def check(self, name: str, inputs: Inputs, result: Any) -> None:
        """Of the gradients it checks those of the sampled queries."""
        tokens = torch.tensor(spread(self.s, _CHECKED_TOKENS), device=self.device)
        q, k, v, *gates = (x.detach() for x in inputs.tensors)
        sampled = [q[:, tokens], k, v, *(x[:, tokens] for x in gates)]
        d_out = inputs.d_out[:, tokens] if self.backward else None
        compute = reference.with_gradients(self._reference(name, inputs, tokens), sampled, d_out)
        if self.backward:
            out = next(reversed(inputs.outputs.values()))
            results = [out[:, tokens], result[0][:, tokens]]
        else:
            results = [result[:, tokens]]
        reference.assert_like_plain(results, lambda dtype: compute(dtype)[:2], q.dtype)

    @property
    def _value_dim(self) -> int:
        return self.dv or self.d

    @property
    def _shapes(self) -> list[tuple[int, ...]]:
        keys = (self._keys, self.hk)
        return [(self.s, self.hq, self.d), (*keys, self.d), (*keys, self._value_dim)]

    @property
    @abstractmethod
    def _keys(self) -> int: ...

    @property
    @abstractmethod
    def _visible_pairs(self) -> int: ...

    @abstractmethod
    def _reference(self, name: str, inputs: Inputs, tokens: Tensor) -> Forward: ...

    def _timed(self, forward: Forward) -> Call:
        if not self.backward:
            return lambda inputs: forward(*inputs.tensors)

        @torch.enable_grad()
        def differentiate(inputs: Inputs) -> Sequence[Tensor]:
            if forward not in inputs.outputs:
                inputs.outputs[forward] = forward(*inputs.tensors)
            return torch.autograd.grad(
                inputs.outputs[forward], inputs.tensors, inputs.d_out, retain_graph=True,
                allow_unused=True,
            )  # fmt: skip

        return differentiate


def flex(visible: Callable[..., Tensor], queries: int, keys: int) -> Forward:
    """FlexAttention on the GPU, under a mask function that all heads share."""
    from torch.nn.attention.flex_attention import create_block_mask

    return flex_with(create_block_mask(visible, None, None, queries, keys, device="cuda"))


def flex_with(mask: Any) -> Forward:
    from torch._functorch import config
    from torch.nn.attention.flex_attention import flex_attention

    compiled: Any = torch.compile(flex_attention, dynamic=False)

    def attend(*tensors: Tensor) -> Tensor:
        # A backward pass that may overwrite its saved tensors could not be repeated.
        with config.patch(donated_buffer=False):
            heads_first = (x.transpose(1, 2) for x in tensors)
            out: Tensor = compiled(*heads_first, block_mask=mask, enable_gqa=True)
        return out.transpose(1, 2)

    return attend
