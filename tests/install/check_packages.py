"""Installs attentile as a user would, outside the checkout, and runs its self-test and the demo."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import wheel_contents

ROOT = Path(__file__).resolve().parents[2]
OLDEST_TORCH = "torch==2.10.*"
# On a GPU the demo runs in BF16, where a near tie may go either way.
LEAST_AGREEMENT = 0.8
DESCRIBE_IMPORT = """
import json, platform, torch, attentile
with open("/proc/self/maps") as maps:
    mapped = {line.split(maxsplit=5)[5].strip() for line in maps if "libattentile" in line}
print(json.dumps({
    "files": [attentile.__file__, *mapped],
    "backends": attentile._library.built_backends(),
    "versions": f"Python {platform.python_version()}, PyTorch {torch.__version__}",
}))
"""


class CheckFailed(Exception):
    pass


class Environment:
    """A new virtual environment in `folder`, where its commands also run."""

    def __init__(self, folder: Path, python: str, borrows_dependencies: bool) -> None:
        self.folder = folder
        self.prefix = folder / "venv"
        self.variables = {
            name: value
            for name, value in os.environ.items()
            if name != "PYTHONPATH" and not name.startswith("ATTENTILE_")
        }
        # pip builds under TMPDIR, and ccache then sees the same relative paths as in the checkout.
        self.variables |= {"TMPDIR": str(folder), "CCACHE_BASEDIR": str(folder)}
        if not borrows_dependencies:
            self.variables["PATH"] = _path_without_development_tools()
            self.run(python, "-m", "venv", self.prefix)
            return
        self.run(sys.executable, "-m", "venv", "--without-pip", self.prefix)
        # Python reads no .pth file in a folder that is added so, and the checkout stays hidden.
        (packages,) = self.prefix.glob("lib/python*/site-packages")
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def run(self, *command: str | Path) -> str:
        """Shows the command's output as it comes, and returns it."""
        lines = []
        with subprocess.Popen(
            command, cwd=self.folder, env=self.variables, text=True,
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        ) as process:  # fmt: skip
            for line in process.stdout or ():
                print(line, end="", flush=True)
                lines.append(line)
        if process.returncode:
            words = " ".join(map(str, command))
            raise CheckFailed(f"`{words}` ended with status {process.returncode}")
        return "".join(lines)

    def python(self, *arguments: str | Path) -> str:
        return self.run(self.prefix / "bin" / "python", *arguments)

    def pip_install(self, *arguments: str) -> str:
        return self.python("-m", "pip", "install", "--no-compile", *arguments)


def _path_without_development_tools() -> str:
    """A source build must find CMake and Ninja by itself."""
    tools = sysconfig.get_path("scripts") if sys.prefix != sys.base_prefix else None
    return os.pathsep.join(x for x in os.get_exec_path() if x != tools)


def install(environment: Environment, url: str, options: list[str]) -> None:
    if url.endswith(".whl"):
        environment.pip_install(url, *options)
        return
    log = environment.pip_install("-v", url, *options)
    if not re.search(r"\[ *\d+(/\d+|%)\] .*Building", log):
        raise CheckFailed("the build showed no progress")


def check_import(environment: Environment, backends: list[str]) -> str:
    """Returns the versions of Python and PyTorch."""
    facts = json.loads(environment.python("-c", DESCRIBE_IMPORT).splitlines()[-1])
    for file in facts["files"]:
        if not Path(file).resolve().is_relative_to(environment.prefix):
            raise CheckFailed(f"{file} was loaded from outside the new environment")
    if set(facts["backends"]) != set(backends):
        raise CheckFailed(f"it has the back ends {facts['backends']}, and should have {backends}")
    return str(facts["versions"])


def check_demo(environment: Environment) -> None:
    demo = shutil.copy(ROOT / "examples" / "demo.py", environment.folder)
    report = environment.python(demo, "--max-new-tokens", "16")
    counts = re.search(r"the same next token at (\d+) of (\d+)", report)
    if counts is None or int(counts[1]) < LEAST_AGREEMENT * int(counts[2]):
        raise CheckFailed("the demo disagrees with eager attention")


def check_route(route: str, path: Path, arguments: argparse.Namespace) -> str:
    """Returns a line that says what was checked."""
    url, notes = path.as_uri(), []
    options = ["--no-index", "--no-build-isolation"] if arguments.borrow_dependencies else []
    if route == "wheel":
        if faults := list(wheel_contents.faults(path, ROOT)):
            raise CheckFailed("; ".join(faults))
        notes.append(f"{path.stat().st_size / 1e6:.1f} MB")
        # The source builds get the newest PyTorch, so this one covers the other end.
        options += [] if arguments.borrow_dependencies else [OLDEST_TORCH]
    elif route == "repository":
        url = f"git+{url}"
    with tempfile.TemporaryDirectory(prefix="attentile-") as folder:
        environment = Environment(
            Path(folder).resolve(), arguments.python, arguments.borrow_dependencies
        )
        install(environment, url, options)
        notes.append(check_import(environment, arguments.backends))
        environment.python("-m", "attentile", "check")
        # The extra comes only now, so that the self-test had nothing but the plain dependencies.
        environment.pip_install("attentile[transformers]", *options)
        check_demo(environment)
    return ", ".join(notes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheel", type=Path)
    parser.add_argument("--sdist", type=Path)
    parser.add_argument("--repository", type=Path, help="its last commit is installed by git URL")
    parser.add_argument("--backends", nargs="+", required=True, help="those that each must hold")
    dependencies = parser.add_mutually_exclusive_group()
    dependencies.add_argument("--python", default=sys.executable, help="makes the environments")
    dependencies.add_argument(
        "--borrow-dependencies",
        action="store_true",
        help="use this Python's packages, and install nothing but attentile",
    )
    arguments = parser.parse_args()
    routes = {x: path for x in ("wheel", "sdist", "repository") if (path := getattr(arguments, x))}
    if not routes:
        parser.error("give --wheel, --sdist or --repository")

    verdicts, status = [], 0
    for route, path in routes.items():
        print(f"Checking the {route}, {path}", flush=True)
        start = time.monotonic()
        try:
            notes = check_route(route, path.resolve(), arguments)
        except CheckFailed as failure:
            verdicts.append(f"FAILED  {route}: {failure}")
            status = 1
        else:
            verdicts.append(f"ok      {route}: {notes}, {time.monotonic() - start:.0f} s")
    print("", *verdicts, sep="\n")
    return status


if __name__ == "__main__":
    sys.exit(main())
