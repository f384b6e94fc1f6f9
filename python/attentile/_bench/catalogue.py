"""Reads the benchmark's rows from their JSON files, and selects them by name."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from importlib.resources import files
from typing import Any

from attentile._bench.compress import Compress
from attentile._bench.indexer import IndexerDecode, IndexerPrefill
from attentile._bench.indexer_loss import IndexerLoss
from attentile._bench.masks import BlockSparse, PrefixLm
from attentile._bench.nsa import Nsa, NsaCompression, NsaDecode
from attentile._bench.operator_rows import OperatorRow
from attentile._bench.prepare_query import PrepareQuery
from attentile._bench.sparse_backward import SparseBackward
from attentile._bench.sparse_rows import SparseDecode, SparsePrefill
from attentile._bench.two_segment import TwoSegmentDecode
from attentile._bench.v4_decode import V4Decode
from attentile._bench.workloads import (
    BACKWARD_SUFFIX,
    HOST_SUFFIX,
    AnyWorkload,
    DecodeWorkload,
    Workload,
)

_FILES = {"cuda": "workloads.json", "cpu": "cpu_workloads.json"}
_MLA_SHAPE = {"hk": 1, "d": 576, "dv": 512, "page": 64}
# An entry that names its family is an operator row, whose fields are the entry's.
_OPERATORS: dict[str, Callable[..., OperatorRow]] = {
    "prepare_query": PrepareQuery,
    "compress": Compress,
    "two_segment_decode": TwoSegmentDecode,
    "indexer_prefill": IndexerPrefill,
    "indexer_decode": IndexerDecode,
    "indexer_loss": IndexerLoss,
    "sparse_prefill": SparsePrefill,
    "sparse_backward": SparseBackward,
    "sparse_decode": SparseDecode,
    "v4_decode": V4Decode,
    "block_sparse": BlockSparse,
    "prefix_lm": PrefixLm,
    "nsa_compression": NsaCompression,
    "nsa": Nsa,
    "nsa_decode": NsaDecode,
}

Row = AnyWorkload | OperatorRow


def all_rows() -> list[Row]:
    return [row for entry, device in _entries() for row in _parse(entry, device)]


def shapes() -> dict[str, str]:
    """Each row's sizes and options, as its file spells them."""
    return {row.id: _shape(entry) for entry, device in _entries() for row in _parse(entry, device)}


def select_rows(patterns: Sequence[str]) -> list[Row]:
    """The rows whose ids match any of the shell-style patterns, in the files' order."""
    rows = all_rows()
    for pattern in patterns:
        if not any(fnmatchcase(row.id, pattern) for row in rows):
            known = ", ".join(row.id for row in rows)
            raise ValueError(f"--rows got {pattern!r}, which matches no row; it takes {known}")
    return [row for row in rows if any(fnmatchcase(row.id, pattern) for pattern in patterns)]


def _entries() -> Iterator[tuple[dict[str, Any], str]]:
    for device, name in _FILES.items():
        for entry in json.loads(files("attentile._bench").joinpath(name).read_text()):
            yield entry, device


def _shape(entry: dict[str, Any]) -> str:
    words = []
    for key, value in entry.items():
        if key in ("id", "op", "family", "backward", "host") or value is False:
            continue
        if key == "lengths":
            words.append(f"documents={len(value)} tokens={sum(value)}")
        else:
            words.append(key if value is True else f"{key}={value}")
    return " ".join(words)


def _parse(entry: dict[str, Any], device: str) -> Iterator[Row]:
    if "family" in entry:
        fields = {key: value for key, value in entry.items() if key not in ("op", "backward")}
        make = partial(_OPERATORS[entry["op"]], device=device, **fields)
        yield make()
        if entry.get("backward"):
            yield make(id=entry["id"] + BACKWARD_SUFFIX, backward=True)
        return
    row: AnyWorkload
    if entry["op"] in ("dense", "varlen", "fp8"):
        packed = entry["op"] == "varlen"
        row = Workload(
            id=entry["id"],
            device=device,
            lengths=tuple(entry["lengths"] if packed else [entry["s"]] * entry["b"]),
            packed=packed,
            heads=entry["hq"],
            kv_heads=entry["hk"],
            head_dim=entry["d"],
            value_dim=entry.get("dv", entry["d"]),
            causal=entry["causal"],
            visible_keys=entry.get("window"),
            fp8=entry["op"] == "fp8",
        )
    else:
        row = _parse_decode(entry, device)
    yield row
    if isinstance(row, DecodeWorkload) and entry.get("host"):
        yield replace(row, id=row.id + HOST_SUFFIX, host=True)
    if isinstance(row, Workload) and entry.get("backward"):
        yield replace(row, id=row.id + BACKWARD_SUFFIX, backward=True)


def _parse_decode(entry: dict[str, Any], device: str) -> DecodeWorkload:
    latent = entry["op"] == "mla_decode"
    shape = _MLA_SHAPE if latent else entry
    return DecodeWorkload(
        id=entry["id"],
        device=device,
        lengths=(entry.get("first_s", entry["s"]), *[entry["s"]] * (entry["b"] - 1)),
        queries=entry["sq"],
        heads=entry["hq"],
        kv_heads=shape["hk"],
        head_dim=shape["d"],
        value_dim=shape.get("dv", shape["d"]),
        page_size=shape["page"],
        fp8=entry.get("fp8", False),
        latent=latent,
    )
