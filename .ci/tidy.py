"""Runs clang-tidy on the translation units of a configured build, those for nvcc included."""

import argparse
import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def choose_units(build: Path) -> dict[Path, list[str]]:
    """Each source file's compile command. Generated kernels differ only in template arguments, so
    one plain and one general kernel stand for all that share a compiler."""
    units, generated_kinds = {}, set()
    for entry in json.loads((build / "compile_commands.json").read_text()):
        path = Path(entry["file"])
        if path.is_relative_to(build / "generated") and path.stem.endswith(("plain", "general")):
            kind = (path.suffix, path.stem.rpartition("_")[2])
            if kind in generated_kinds:
                continue
            generated_kinds.add(kind)
        units[path] = shlex.split(entry["command"])
    return units


def clang_flags(path: Path, command: list[str]) -> list[str]:
    """The part of a g++ or nvcc command that decides how the file parses."""
    words = iter(command)
    flags = []
    for word in words:
        if word in ("-isystem", "-include"):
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
        command += [f"--header-filter=^{ROOT}/(include|src|tests|examples)/", str(path)]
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
