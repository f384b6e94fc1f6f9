"""The rows of `v4.compress`: a prefill from the model's FP32 projections into a quantised cache."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attentile import v4
from attentile._bench.operator_rows import Call, Peer, normal, shuffled_pages
from attentile._bench.results import OURS
from attentile._reference import cache_formats, compress, preparation

_PAGE_TOKENS = 256
# Half a step of E4M3, after half a step of BF16.
_ROUNDING = 2**-4 + 2**-8
# Subnormal codes are 2^-9 of a scale apart, and no scale of these entries is above 2^-4.
_SUBNORMAL_ROUNDING = 2**-14


class Inputs(NamedTuple):
    arguments: dict[str, Any]
    cache: Tensor
    page_table: Tensor


@dataclass(frozen=True)
class Compress:
    id: str
    s: int
    ratio: int
    d: int
    device: str
    family: str = "v4"

    fp8 = False

    @property
    def flops(self) -> int:
        """Nothing is a matrix product."""
        return 0

    @property
    def input_bytes(self) -> int:
        return 2 * 4 * self.s * self._width

    @property
    def traffic_bytes(self) -> int:
        return self.input_bytes + self.s // self.ratio * self._entry_bytes

    @property
    def _width(self) -> int:
        return 2 * self.d if self.ratio == 4 else self.d

    @property
    def _entry_bytes(self) -> int:
        return cache_formats.V4_TOKEN_BYTES if self.d == 512 else cache_formats.INDEX_TOKEN_BYTES

    def make_inputs(self, generator: torch.Generator) -> Inputs:
        def floats(*shape: int) -> Tensor:
            return normal(generator, *shape, dtype=torch.float32)

        content, gate = floats(1, self.s, 2 * self._width).chunk(2, -1)
        arguments = {
            "content": content,
            "gate": gate,
            "position_bias": floats(self.ratio, self._width),
            "norm_weight": 1 + floats(self.d) / 8,
            "rotary_table": preparation.rotary_table(self.s, self.device),
        }
        pages = self.s // _PAGE_TOKENS
        shape = (pages, _PAGE_TOKENS // self.ratio, self._entry_bytes)
        cache = torch.zeros(shape, dtype=torch.uint8, device=self.device)
        return Inputs(arguments, cache, shuffled_pages(generator, 1, pages))

    def contenders(self) -> dict[str, Call]:
        return {OURS: lambda x: v4.compress(**x.arguments, cache=x.cache, page_table=x.page_table)}

    def peers(self) -> dict[str, Peer]:
        return {}

    def check(self, name: str, inputs: Inputs, result: Any) -> None:
        pages = inputs.cache[inputs.page_table[0]]
        if self.d == 512:
            stored = cache_formats.unpack_v4(pages)
        else:
            codes, scales = cache_formats.unpack_index(pages)
            stored = codes.float() * scales[..., None]
        torch.testing.assert_close(
            stored.flatten(0, 1).double(),
            compress.compress(**inputs.arguments)[0],
            rtol=_ROUNDING,
            atol=_SUBNORMAL_ROUNDING,
        )
