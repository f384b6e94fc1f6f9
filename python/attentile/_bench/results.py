"""A row's figures, and the JSON file that holds them."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from attentile._bench.workloads import BACKWARD_SUFFIX, FAMILIES, HOST_SUFFIX

OURS = "attentile"
# These contenders are shown, but are never the best peer.
DETERMINISTIC_SUFFIX = "-deterministic"
FUSED_SUFFIX = "-fused"
INVARIANT_SUFFIX = "-invariant"
LOGITS_ONLY_SUFFIX = "-logits-only"
PREALLOCATED_SUFFIX = "-preallocated"
PREQUANTISED_SUFFIX = "-prequantised"
SIXTEEN_BIT_SUFFIX = "-16bit"
_VARIANT_SUFFIXES = (
    DETERMINISTIC_SUFFIX,
    FUSED_SUFFIX,
    INVARIANT_SUFFIX,
    LOGITS_ONLY_SUFFIX,
    PREALLOCATED_SUFFIX,
    PREQUANTISED_SUFFIX,
    SIXTEEN_BIT_SUFFIX,
)
# These two skip the quantisation, so they are set against each other alone.
OURS_PREQUANTISED = OURS + PREQUANTISED_SUFFIX
FA3_PREQUANTISED = "fa3-fp8" + PREQUANTISED_SUFFIX
# So are these two, which skip the top-k.
OURS_LOGITS_ONLY = OURS + LOGITS_ONLY_SUFFIX
DEEPGEMM_LOGITS_ONLY = "deepgemm" + LOGITS_ONLY_SUFFIX
COUNTERPARTS = {OURS_PREQUANTISED: FA3_PREQUANTISED, OURS_LOGITS_ONLY: DEEPGEMM_LOGITS_ONLY}

# A row with fewer FLOPs a byte than this is bound by memory, and bandwidth describes it better.
_MEMORY_BOUND_INTENSITY = 150
# A row this close to what the device can do meets any target.
CEILING_SHARE = 0.93


@dataclass
class Result:
    id: str
    us: dict[str, float]
    hardware: str = ""
    kernel: str = ""
    flops: int = 0
    bytes: int = 0
    # A backward pass's peak GPU memory, beyond the gradients that it returns.
    extra_bytes: dict[str, int] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    decode: bool = False
    fp8: bool = False
    operator_family: str = ""
    # The device's ceilings, as measured in the same run. A GPU's fp8 rows have the FP8 product.
    read_gb_per_s: float | None = None
    copy_gb_per_s: float | None = None
    product_tflop_per_s: float | None = None
    # Earlier times on the same kind of card, of peers that this run did not time.
    recorded_us: dict[str, float] = field(default_factory=dict)
    # The speed-up over the best peer that the row must reach.
    target: float | None = None
    # Likewise for inputs that are already FP8, over FlashAttention-3.
    prequantised_target: float | None = None
    # For a row without a peer: a share of the "read" or the "copy" ceiling, or "TFLOP/s".
    rate_target: dict[str, float] = field(default_factory=dict)

    @property
    def family(self) -> str:
        if self.operator_family:
            return self.operator_family
        if self.fp8:
            return "fp8"
        if self.decode:
            return "decode"
        return "backward" if self.id.endswith(BACKWARD_SUFFIX) else "forward"

    @property
    def section(self) -> str:
        """The table that shows the row."""
        return "host" if self.id.endswith(HOST_SUFFIX) else self.family

    @property
    def memory_bound(self) -> bool:
        return self.flops < _MEMORY_BOUND_INTENSITY * self.bytes

    @property
    def all_us(self) -> dict[str, float]:
        return self.recorded_us | self.us

    @property
    def best_peer(self) -> str | None:
        peers = (name for name in self.all_us if not is_ours(name) and not is_variant(name))
        return min(peers, key=self.all_us.__getitem__, default=None)

    @property
    def best_peer_us(self) -> float | None:
        return self.all_us[self.best_peer] if self.best_peer else None

    def target_of(self, name: str) -> float | None:
        return {OURS: self.target, OURS_PREQUANTISED: self.prequantised_target}.get(name)

    def meets_target(self, name: str) -> bool:
        if (target := self.target_of(name)) is None or (speedup := self.speedup(name)) is None:
            return False
        return speedup >= target or self.is_at_ceiling(name)

    def is_at_ceiling(self, name: str) -> bool:
        return (self.ceiling_share(name) or 0) >= CEILING_SHARE

    def ceiling_share(self, name: str) -> float | None:
        """A contender's share of the ceiling that bounds the row."""
        if self.memory_bound:
            rate, ceiling = self.gb_per_s(name), self.read_gb_per_s
        else:
            rate, ceiling = self.tflop_per_s(name), self.product_tflop_per_s
        return rate / ceiling if ceiling else None

    def rate_as(self, measure: str) -> float | None:
        """Ours, in one of the measures of `rate_target`."""
        if OURS not in self.us:
            return None
        if measure == "TFLOP/s":
            return self.tflop_per_s(OURS)
        ceiling = {"read": self.read_gb_per_s, "copy": self.copy_gb_per_s}[measure]
        return self.gb_per_s(OURS) / ceiling if ceiling else None

    def gb_per_s(self, name: str) -> float:
        return self.bytes / self.us[name] / 1e3

    def tflop_per_s(self, name: str) -> float:
        return self.flops / self.us[name] / 1e6

    def speedup(self, name: str) -> float | None:
        """The best peer's time, or that of the contender's counterpart, over the contender's."""
        us = self.all_us.get(COUNTERPARTS[name]) if name in COUNTERPARTS else self.best_peer_us
        return us / self.us[name] if us and name in self.us else None

    def extra_memory(self, name: str) -> str:
        return f"{self.extra_bytes[name] / 1e6:.0f} MB" if name in self.extra_bytes else ""

    def rate(self, name: str) -> str:
        """A contender's throughput, in the unit that suits the row."""
        if not (self.flops or self.bytes) or name not in self.us:
            return ""
        teraflops = self.tflop_per_s(name)
        if self.memory_bound and (self.decode or self.operator_family or teraflops >= 10):
            return f"{self.gb_per_s(name):.0f} GB/s"
        return f"{teraflops:.0f} TFLOP/s" if teraflops >= 10 else f"{teraflops * 1e3:.0f} GFLOP/s"


def default_name(name: str) -> str:
    """The contender that this one is a variant of, or else itself."""
    for suffix in _VARIANT_SUFFIXES:
        name = name.removesuffix(suffix)
    return name


def is_ours(name: str) -> bool:
    return default_name(name) == OURS


def is_variant(name: str) -> bool:
    return default_name(name) != name


def by_section(results: Sequence[Result]) -> dict[str, list[Result]]:
    """The rows of each section that has any."""
    groups = {
        section: [result for result in results if result.section == section]
        for section in (*FAMILIES, "host")
    }
    return {section: group for section, group in groups.items() if group}


def contender_names(results: Sequence[Result]) -> list[str]:
    """Every contender that was tried on some row, ours first."""
    tried = {name for result in results for name in (*result.all_us, *result.failures)}
    return sorted(tried, key=lambda name: (not is_ours(name), name))


def hardware_names(results: Sequence[Result]) -> str:
    return ", ".join(dict.fromkeys(result.hardware for result in results if result.hardware))


def save(results: Sequence[Result], path: Path) -> None:
    rows = ",\n".join(json.dumps(asdict(result)) for result in results)
    path.write_text(f"[\n{rows}\n]\n")


def load(path: Path) -> list[Result]:
    try:
        results = [Result(**row) for row in json.loads(path.read_text())]
        if not results or not all(us > 0 for result in results for us in result.all_us.values()):
            raise ValueError("it has no rows, or a time that is not positive")
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a file written by bench --json: {error}") from error
    return results
