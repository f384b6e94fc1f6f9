"""What a wheel may hold, judged without installing it."""

import re
import subprocess
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

MAX_BYTES = 60_000_000
LIBRARIES = {"attentile/lib/libattentile.so", "attentile/lib/libattentile_torch.so"}
# No driver, CUDA runtime or Python is among these.
ALLOWED_LINKS = re.compile(
    r"(lib(attentile|torch_cpu|c|m|dl|rt|pthread|gcc_s|stdc\+\+)|ld-linux[\w-]*)\.so[.\d]*"
)
# The stable ABI is plain C, so a name in one of PyTorch's namespaces lies outside it.
UNSTABLE_SYMBOL = re.compile(r"\b(at|c10|caffe2|torch)::")


def faults(wheel: Path, checkout: Path) -> Iterator[str]:
    """Each reason why this wheel, built in that folder, would not serve other machines."""
    if not re.search(r"-py3-none-\w*linux\w+\.whl$", wheel.name):
        yield "it is not tagged py3-none for Linux"
    if (size := wheel.stat().st_size) >= MAX_BYTES:
        yield f"it has {size / 1e6:.1f} MB, and the limit is {MAX_BYTES / 1e6:.0f}"
    # A checkout at /src must not match within ../src/.
    checkout_path = re.compile(rb"(?<![\w.-])" + re.escape(bytes(checkout)) + b"/")
    with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as folder:
        names = archive.namelist()
        for name in sorted(LIBRARIES.difference(names)):
            yield f"{name} is missing"
        for name in names:
            if checkout_path.search(archive.read(name)):
                yield f"{name} mentions {checkout}"
            if name in LIBRARIES:
                yield from (f"{name} {x}" for x in _link_faults(archive.extract(name, folder)))
            elif not re.fullmatch(r"attentile/.*\.(py|json|typed)|[^/]*\.dist-info/.*", name):
                yield f"{name} does not belong in it"


def _link_faults(library: str) -> Iterator[str]:
    dynamic_section = _output("readelf", "--dynamic", "--wide", library)
    for tag, value in re.findall(r"\((NEEDED|RPATH|RUNPATH)\).*\[(.*)\]", dynamic_section):
        if tag == "NEEDED" and not ALLOWED_LINKS.fullmatch(value):
            yield f"links to {value}"
        if tag != "NEEDED" and value != "$ORIGIN":
            yield f"has the {tag} {value}"
    for line in _output("nm", "--dynamic", "--undefined-only", "--demangle", library).splitlines():
        if UNSTABLE_SYMBOL.search(line):
            yield f"needs {line.split(maxsplit=1)[1]}, which is outside PyTorch's stable ABI"


def _output(*command: str) -> str:
    return subprocess.check_output(command, text=True)
