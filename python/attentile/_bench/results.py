"""A row's figures, and the JSON file that holds them."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

OURS = "attentile"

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
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def best_peer_us(self) -> float | None:
        return min((us for name, us in self.us.items() if name != OURS), default=None)

    @property
    def speedup(self) -> float | None:
        """The best peer's time over ours."""
        return self.best_peer_us / self.us[OURS] if self.best_peer_us and OURS in self.us else None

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


def contender_names(results: Sequence[Result]) -> list[str]:
    """attentile, then every peer that was tried on some row."""
    tried = {name for result in results for name in (*result.us, *result.failures)}
    return [OURS, *sorted(tried - {OURS})]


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
