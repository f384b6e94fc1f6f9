"""A row's figures, and the JSON file that holds them."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from attentile._bench.workloads import BACKWARD_SUFFIX

OURS = "attentile"
# These contenders are shown, but are never the best peer.
DETERMINISTIC_SUFFIX = "-deterministic"

# A row with fewer FLOPs a byte than this is bound by memory, and bandwidth describes it better.
_MEMORY_BOUND_INTENSITY = 150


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

    @property
    def backward(self) -> bool:
        return self.id.endswith(BACKWARD_SUFFIX)

    @property
    def best_peer_us(self) -> float | None:
        peers = (name for name in self.us if not is_ours(name) and not is_deterministic(name))
        return min((self.us[name] for name in peers), default=None)

    def speedup(self, name: str) -> float | None:
        """The best peer's time over a contender's."""
        return self.best_peer_us / self.us[name] if self.best_peer_us and name in self.us else None

    def extra_memory(self, name: str) -> str:
        return f"{self.extra_bytes[name] / 1e6:.0f} MB" if name in self.extra_bytes else ""

    def rate(self, name: str) -> str:
        """A contender's throughput, in the unit that suits the row."""
        if not self.flops or name not in self.us:
            return ""
        gigaflops = self.flops / self.us[name] / 1e3
        if gigaflops < 10_000:
            return f"{gigaflops:.0f} GFLOP/s"
        if self.flops < _MEMORY_BOUND_INTENSITY * self.bytes:
            return f"{self.bytes / self.us[name] / 1e3:.0f} GB/s"
        return f"{gigaflops / 1e3:.0f} TFLOP/s"


def is_ours(name: str) -> bool:
    return name.removesuffix(DETERMINISTIC_SUFFIX) == OURS


def is_deterministic(name: str) -> bool:
    return name.endswith(DETERMINISTIC_SUFFIX)


def by_direction(results: Sequence[Result]) -> dict[str, list[Result]]:
    """The forward rows and the backward rows, where there are any."""
    groups = {
        "forward": [result for result in results if not result.backward],
        "backward": [result for result in results if result.backward],
    }
    return {direction: group for direction, group in groups.items() if group}


def contender_names(results: Sequence[Result]) -> list[str]:
    """Every contender that was tried on some row, ours first."""
    tried = {name for result in results for name in (*result.us, *result.failures)}
    return sorted(tried, key=lambda name: (not is_ours(name), name))


def hardware_names(results: Sequence[Result]) -> str:
    return ", ".join(dict.fromkeys(result.hardware for result in results if result.hardware))


def save(results: Sequence[Result], path: Path) -> None:
    rows = ",\n".join(json.dumps(asdict(result)) for result in results)
    path.write_text(f"[\n{rows}\n]\n")


def load(path: Path) -> list[Result]:
    try:
        results = [Result(**row) for row in json.loads(path.read_text())]
        if not results or not all(us > 0 for result in results for us in result.us.values()):
            raise ValueError("it has no rows, or a time that is not positive")
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a file written by bench --json: {error}") from error
    return results
