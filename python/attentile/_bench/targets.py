"""What rows must reach, and the recorded times of peers that are hard to install."""

import json
from importlib.resources import files
from typing import Any

from attentile._bench.results import FA3_PREQUANTISED, Result, is_variant

_CARDS = {"H100": "h100_us", "H200": "h200_us"}


def add_target(result: Result) -> None:
    """On the kind of card that it was recorded on, a peer that this run did not time gets its time.

    The target is over the row's quickest peer, so without a time for that one there is none.
    """
    if (entry := _entries().get(result.id)) is None:
        return
    if "rate" in entry:
        result.rate_target = entry["rate"]
        return
    for card, key in _CARDS.items():
        if card in result.hardware.split() and key in entry:
            result.recorded_us = {
                peer: us for peer, us in entry[key].items() if peer not in result.us
            }
    recorded = entry.get("h100_us") or entry["h200_us"]
    if min((name for name in recorded if not is_variant(name)), key=recorded.get) in result.all_us:
        result.target = entry["speedup"]
    if FA3_PREQUANTISED in result.all_us:
        result.prequantised_target = entry["prequantised_speedup"]


def contested_rows() -> list[str]:
    """The rows whose target is a speed-up over another project."""
    return [row for row, entry in _entries().items() if "speedup" in entry]


def _entries() -> dict[str, dict[str, Any]]:
    entries: dict[str, dict[str, Any]] = json.loads(
        files("attentile._bench").joinpath("targets.json").read_text()
    )
    return entries
