"""The rules that `make check-wheel` holds a wheel to each catch their fault."""

import runpy
import subprocess
import zipfile
from pathlib import Path

import pytest

from harness import cpu_only

pytestmark = cpu_only

RULES = runpy.run_path(str(Path(__file__).parents[1] / "install" / "wheel_contents.py"))
CHECKOUT = Path("/home/someone/attentile")
BINDING = "attentile/lib/libattentile_torch.so"


def library(path, source="", *flags):
    command = ["c++", "-shared", "-fPIC", "-o", path, "-Wl,--no-as-needed", *flags, "-xc++", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    return path.read_bytes()


@pytest.fixture
def faults(tmp_path):
    """Those of a sound wheel after these changes. A file whose contents are None is left out."""
    sound = dict.fromkeys(RULES["LIBRARIES"], library(tmp_path / "a.so", "", "-Wl,-rpath,$ORIGIN"))

    def judge(changes, tag="py3-none"):
        wheel = tmp_path / f"attentile-1-{tag}-linux_x86_64.whl"
        with zipfile.ZipFile(wheel, "w") as archive:
            for name, contents in (sound | {"attentile/__init__.py": ""} | changes).items():
                if contents is not None:
                    archive.writestr(name, contents)
        return "; ".join(RULES["faults"](wheel, CHECKOUT))

    return judge


def test_names_and_sizes(faults):
    assert faults({}) == ""
    assert "not tagged py3-none" in faults({}, tag="cp311-cp311")
    assert "the limit is 60" in faults({"attentile/big.json": bytes(60_000_000)})
    assert faults({BINDING: None}) == f"{BINDING} is missing"
    assert "does not belong" in faults({"attentile/lib/libattentile_emulated.so": ""})
    assert "mentions" in faults({"attentile/paths.py": f"'{CHECKOUT}/build'"})


def test_links(faults, tmp_path):
    def with_binding(source, *flags):
        return faults({BINDING: library(tmp_path / "binding.so", source, *flags)})

    library(tmp_path / "libcuda.so")
    assert "links to libcuda.so" in with_binding("", f"-L{tmp_path}", "-lcuda")
    assert "PATH $ORIGIN:/opt" in with_binding("", "-Wl,-rpath,$ORIGIN:/opt")
    assert "needs c10::f()" in with_binding("namespace c10 { void f(); } void g() { c10::f(); }")
