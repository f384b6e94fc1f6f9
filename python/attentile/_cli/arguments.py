"""Types of argument that several commands take."""

from argparse import ArgumentTypeError
from importlib.util import find_spec
from pathlib import Path

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"got {text!r}; it takes a positive integer")
    return int(text)


def output_path(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise ArgumentTypeError(f"got {text!r}; it takes a file in a folder that exists")
    return path


def plot_path(text: str) -> Path:
    if Path(text).suffix not in _PLOT_SUFFIXES:
        raise ArgumentTypeError(f"got {text!r}; it takes a {', '.join(_PLOT_SUFFIXES)} file")
    if not find_spec("matplotlib"):
        raise ArgumentTypeError("needs matplotlib: pip install 'attentile[plot]'")
    return output_path(text)
