"""What rows must reach, and the recorded times of peers that are hard to install."""

import json
from importlib.resources import files

from attentile._bench.results import FA3_PREQUANTISED, Result, is_variant


def add_target(result: Result) -> None:
    """On the kind of card that it was recorded on, a peer that this run did not time gets its time.

    The target is over the row's quickest peer, so without a time for that one there is none.
    """
    targets = json.loads(files("attentile._bench").joinpath("targets.json").read_text())
    if result.id not in targets:
        return
    if "rate" in targets[result.id]:
        result.rate_target = targets[result.id]["rate"]
        return
    card = "H100" if "h100_us" in targets[result.id] else "H200"
    recorded = targets[result.id][f"{card.lower()}_us"]
    if card in result.hardware.split():
        result.recorded_us = {name: us for name, us in recorded.items() if name not in result.us}
    if min((name for name in recorded if not is_variant(name)), key=recorded.get) in result.all_us:
        result.target = targets[result.id]["speedup"]
    if FA3_PREQUANTISED in result.all_us:
        result.prequantised_target = targets[result.id]["prequantised_speedup"]
