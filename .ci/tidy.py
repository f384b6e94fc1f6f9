"""Runs clang-tidy on the translation units of a configured build, those for nvcc included."""

import argparse
import json
import shlex
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = ("include", "src", "tests", "examples")


def kernel_kind(path: Path) -> tuple[str, ...]:
    """The words of a generated kernel's name that select code, rather than sizes or types."""
    direction, *_, role, scores = path.stem.split("_")
    has_roles = direction in ("forward", "backward", "fp8")
    return (direction, role, scores) if has_roles else (direction, scores)


def choose_units(build: Path) -> dict[Path, list[str]]:
    """Each source file's compile command. Generated kernels differ only in template arguments, so
    one of each kind stands for the rest: nvcc's where there is one, or else the emulator's."""
    entries = json.loads((build / "compile_commands.json").read_text())
    units, samples, kinds = {}, defaultdict(str), set()
    for entry in sorted(entries, key=lambda entry: not entry["file"].endswith(".cu")):
        path, command = Path(entry["file"]), shlex.split(entry["command"])
        if path.is_relative_to(build / "_deps") or path.name.startswith("cmake_pch"):
            continue  # A fetched GoogleTest and precompiled headers are not ours to lint.
        if not path.match("generated/*_rows_[0-9]*"):
            units[path] = command
            continue
        sample = path.with_stem(path.stem.partition("_rows")[0] + "_sample")
        for line in path.read_text().splitlines(keepends=True):
            row = Path(line.split('"')[1])
            kind = (row.parent.name, *kernel_kind(row))
            if kind not in kinds:
                kinds.add(kind)
                samples[sample] += line
                units[sample] = command
    for sample, text in samples.items():
        sample.write_text(text)
    return units


def clang_flags(path: Path, command: list[str]) -> list[str]:
    """The part of a g++ or nvcc command that decides how the file parses."""
    words = iter(command)
    flags = []
    for word in words:
        if word == "-isystem":
            flags += [word, next(words)]
        elif word.startswith("-isystem="):
            flags += word.split("=", 1)
        elif word.startswith(("-I", "-D", "-std=", "-m")):
            flags.append(word)
    if path.suffix == ".cu":
        toolkit = next(Path(w) for w in command if Path(w).name == "nvcc").resolve().parent.parent
        flags += ["-x", "cuda", f"--cuda-path={toolkit}", "--cuda-gpu-arch=sm_90a"]
        flags += ["--cuda-device-only", "-isystem", f"{toolkit}/include/cccl"]
        flags += ["-Wno-unknown-cuda-version"]
    return flags


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--only", default="", help="check only the paths that contain this text")
    parser.add_argument("--clang-tidy", default="clang-tidy-22")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    units = choose_units(arguments.build.resolve())
    paths = [path for path in units if arguments.only in str(path)]

    def passes(path: Path) -> bool:
        command = [arguments.clang_tidy, "--quiet", f"--config-file={ROOT / '.clang-tidy'}"]
        command += [f"--header-filter=^{ROOT}/({'|'.join(FOLDERS)})/", str(path)]
        command += ["--", *clang_flags(path, units[path])]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        if run.returncode:
            print(f"{path}:\n{run.stdout}{run.stderr}", flush=True)
        return run.returncode == 0

    with ThreadPoolExecutor(arguments.jobs) as pool:
        passed = sum(pool.map(passes, paths))
    print(f"clang-tidy passed {passed} of {len(paths)} files")
    return 0 if paths and passed == len(paths) else 1


if __name__ == "__main__":
    sys.exit(main())
