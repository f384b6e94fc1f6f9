"""Where a whole run leaves attentile beside the best peers, and what its figures rest on."""

from collections.abc import Sequence
from statistics import geometric_mean

from attentile._bench.results import CEILING_SHARE, OURS, Result, hardware_names
from attentile._bench.targets import contested_rows

# Runs differ by about this much, so a row that is nearer to its peer is level with it.
_LEVEL = 0.98


def standing(results: Sequence[Result]) -> list[str]:
    """Sentences on the rows that have another project as a peer, if the run has any.

    A row counts only beside its best peer, since a slower one would flatter the mean.
    """
    contested = contested_rows()
    run = [result for result in results if result.id in contested]
    counted = [(row, speedup) for row in run if row.target and (speedup := row.speedup(OURS))]
    if not counted:
        return []
    mean = geometric_mean(speedup for _, speedup in counted)
    sentences = [
        f"On {hardware_names(run)}, the geometric mean of the speed-ups over the best peer is "
        f"{mean:.2f}×, in {len(counted)} of the {len(contested)} rows that have one."
    ]
    behind = [(row, speedup) for row, speedup in counted if speedup < _LEVEL]
    for at_ceiling, which in ((False, ""), (True, f", but at {CEILING_SHARE:.0%} of a ceiling")):
        rows = [
            f"{row.id} ({min(x, _LEVEL - 0.001):.3f}×)"  # Never rounded up to the level.
            for row, x in behind
            if row.is_at_ceiling(OURS) == at_ceiling
        ]
        if rows:
            sentences.append(f"Under {_LEVEL}×{which}: {', '.join(rows)}.")
    if recorded := sum(row.best_peer in row.recorded_us for row, _ in counted):
        sentences.append(f"In {recorded} of those counted, the peer's time is from an earlier run.")
    if left_out := [row.id for row in run if not (row.target and OURS in row.us)]:
        sentences.append(f"Without our time or the best peer's: {', '.join(left_out)}.")
    return sentences


def notes(results: Sequence[Result]) -> list[str]:
    """Sentences that explain a table of these rows."""
    ceilings = (
        f"Ceilings in this run: read {result.read_gb_per_s:.0f} GB/s, "
        + (f"copy {result.copy_gb_per_s:.0f} GB/s, " if result.copy_gb_per_s else "")
        + f"product {rounded(result.product_tflop_per_s)} TFLOP/s."
        for result in results
        if result.read_gb_per_s and result.product_tflop_per_s
    )
    sentences = list(dict.fromkeys(ceilings))
    if any(result.target for result in results):
        sentences.append(f"A row at {CEILING_SHARE:.0%} of its ceiling meets any target.")
    if any(result.recorded_us for result in results):
        sentences.append("* Recorded earlier on this kind of card, and not timed in this run.")
    return sentences


def rounded(rate: float) -> str:
    return f"{rate:.0f}" if rate >= 10 else f"{rate:.2g}"
