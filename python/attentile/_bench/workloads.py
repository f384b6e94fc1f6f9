"""The benchmark's rows of dense attention: their shapes and their cost."""

import math
from dataclasses import dataclass

BACKWARD_SUFFIX = "/backward"
HOST_SUFFIX = "/host"
OPERATOR_FAMILIES = ("masks", "v32", "v4", "nsa")
FAMILIES = ("forward", "backward", "decode", "fp8", *OPERATOR_FAMILIES)


@dataclass(frozen=True)
class Workload:
    """Self-attention over sequences of the given lengths: BF16 on a GPU, FP32 on the CPU."""

    id: str
    device: str
    lengths: tuple[int, ...]
    packed: bool
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    causal: bool
    visible_keys: int | None = None  # A causal window's width, the query's own key included.
    backward: bool = False
    fp8: bool = False  # For fp8_attention, whose inputs are BF16 on the CPU too.

    @property
    def family(self) -> str:
        if self.fp8:
            return "fp8"
        return "backward" if self.backward else "forward"

    @property
    def window(self) -> tuple[int, int] | None:
        """The window as `attention` takes it."""
        return None if self.visible_keys is None else (self.visible_keys - 1, 0)

    @property
    def flops(self) -> int:
        """The cost of the products, two forward or five backward, over visible pairs alone."""
        pairs = sum(self._visible_pairs(length) for length in self.lengths)
        return (5 if self.backward else 2) * pairs * self.heads * (self.head_dim + self.value_dim)

    @property
    def input_bytes(self) -> int:
        channels = (self.heads + self.kv_heads) * self.head_dim + self.kv_heads * self.value_dim
        return self._bytes(channels)

    @property
    def traffic_bytes(self) -> int:
        """One pass over the inputs and the output, and backward over their gradients too."""
        forward = self.input_bytes + self._bytes(self.heads * self.value_dim)
        return 2 * forward if self.backward else forward

    def _bytes(self, channels_per_token: int) -> int:
        element_bytes = 4 if self.device == "cpu" and not self.fp8 else 2
        return sum(self.lengths) * channels_per_token * element_bytes

    def _visible_pairs(self, length: int) -> int:
        if not self.causal:
            return length * length
        width = min(length, self.visible_keys or length)
        return width * (width + 1) // 2 + (length - width) * width


@dataclass(frozen=True)
class DecodeWorkload:
    """The last few tokens of each sequence attend to a paged cache of the given lengths."""

    id: str
    device: str
    lengths: tuple[int, ...]
    queries: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    page_size: int
    fp8: bool = False  # The cache alone; the queries are then BF16 on the CPU too.
    latent: bool = False  # MLA: the values are the keys' first channels.
    host: bool = False  # Times what an eager call costs the host.

    family = "decode"

    @property
    def causal(self) -> bool:
        """Whether the causal mask hides anything."""
        return self.queries > 1

    @property
    def page_counts(self) -> list[int]:
        return [math.ceil(length / self.page_size) for length in self.lengths]

    @property
    def flops(self) -> int:
        hidden = self.queries * (self.queries - 1) // 2
        pairs = sum(self.queries * length - hidden for length in self.lengths)
        return 2 * pairs * self.heads * (self.head_dim + self.value_dim)

    @property
    def input_bytes(self) -> int:
        channels = self.kv_heads * (self.head_dim + (0 if self.latent else self.value_dim))
        cache = sum(self.lengths) * channels * (1 if self.fp8 else self._element_bytes)
        return cache + self._row_bytes(self.head_dim)

    @property
    def traffic_bytes(self) -> int:
        """One pass over the cache, the queries and the output."""
        return self.input_bytes + self._row_bytes(self.value_dim)

    @property
    def _element_bytes(self) -> int:
        return 4 if self.device == "cpu" and not self.fp8 else 2

    def _row_bytes(self, channels: int) -> int:
        return len(self.lengths) * self.queries * self.heads * channels * self._element_bytes


AnyWorkload = Workload | DecodeWorkload
