"""`write_cache` of `mla`, `indexer` and `v4`, held to every byte of the cache."""

from attentile import v4
from entry_caches import EntryCache
from fuzz.calls import Fault, call
from fuzz.draws import INT32_MIN
from fuzz.placement import Layout
from harness import ON_CPU, randn
from preparing import FAR_NUMBERS, TABLE_ROWS
from test_v4_preparation import check_written, new_keys
from test_write_cache import FORMS, Write


def _spoil(case, options, slots):
    """Returns the slots and positions to pass, the Fault, and the tokens that are not written."""
    given = {name: case.integers(options[name]) for name in ("slots", "positions")}
    tokens = range(len(given["slots"]))
    padding = [token for token in tokens if case.chance(0.15)]
    given["slots"] = case.spoiled(given["slots"], padding, case.pick(-1, INT32_MIN, -(2**32)))
    given["positions"] = case.spoiled(given["positions"], padding, case.outside(TABLE_ROWS))
    others = [token for token in tokens if token not in padding]
    if not others or case.chance(0.75):
        return given, None, padding
    name, value, message = case.pick(
        ("slots", case.pick(slots, *FAR_NUMBERS), "slot"),
        ("positions", case.outside(TABLE_ROWS), "position"),
    )
    token = case.choice(others)
    given[name] = case.spoiled(given[name], token, value)
    return given, Fault(message), list(tokens) if ON_CPU else [*padding, token]


def fuzz(case):
    pages, page_size, dtype = case.randint(1, 4), case.pick(1, 3, 4, 16, 64), case.dtype()
    slots = pages * page_size
    tokens = case.count(min(slots, 40))
    norm = case.pick({}, {"norm_eps": 0.5}, {"norm_weight": None})

    def run(function, given, fault):
        call(case, function, given, layouts={"cache": Layout.PAGES}, written=["cache"], fault=fault)

    if case.chance(0.3):
        cache = EntryCache(pages, page_size, case.pick(512, 584, 584), dtype)
        given = new_keys(tokens, slots, dtype) | norm
        bad, fault, left_out = _spoil(case, given, slots)
        run(v4.write_cache, given | bad | {"cache": cache.tensor}, fault)
        check_written(cache, given, [token for token in range(tokens) if token not in left_out])
        return
    write = Write(case.choice(list(FORMS)), tokens, pages, page_size, dtype, **norm)
    if "tight_scales" in write.options:
        # Ratios of 16-bit numbers make exact ties, which a scale's last bit would decide.
        write.options["norm_weight"] = randn(512)
    elif "norm_weight" in norm:
        write.options.pop("norm_bias", None)
    names = ("k",) if write.format == "index" else ("latent", "k_rope")
    given = dict(zip(names, write.rows, strict=True)) | write.options
    bad, fault, left_out = _spoil(case, given, slots)
    given |= bad | {"cache": write.cache_in(write.buffer)}
    write.check(left_out, lambda: run(write.function, given, fault))
