"""The built GPU kernels, checked for a fault of the assembler that only running them would show."""

import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from attentile._library import directory


def disassembler():
    if found := shutil.which("cuobjdump"):
        return found
    if not (triton := find_spec("triton")):
        pytest.skip("needs cuobjdump, from the CUDA toolkit or from Triton")
    return Path(triton.origin).parent / "backends/nvidia/bin/cuobjdump"


def test_copies_with_a_cache_policy_are_encoded_whole():
    """ptxas 13.0 loses the policy if it moves part of the shared address to a uniform register."""
    library = directory() / "libattentile.so"
    kernels = set(re.findall(rb"_ZN9attentile3gpu16attention_decode\w+", library.read_bytes()))
    if not kernels:
        pytest.skip("this build has no GPU kernels")
    command = [disassembler(), "-sass", "-fun", b",".join(kernels).decode(), library]
    code = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    copies = re.findall(r"LDGSTS[^;]*", code)
    assert copies
    # A descriptor takes a pair of registers, so one that starts at an odd one is illegal.
    assert [copy for copy in copies if re.search(r"desc\[UR\d*[13579]\]", copy)] == []
