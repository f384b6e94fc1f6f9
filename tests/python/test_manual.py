"""The manual's code runs, and its signatures and links are true.

A page's Python blocks run in order and share their variables. A block whose first line is
`# Signature` is compared with the function that it names.
"""

import functools
import inspect
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import attentile
from attentile import _library
from attentile.compat import _install
from attentile.integrations import sdpa
from harness import cpu_only
from manual_inputs import SET_UPS

pytestmark = cpu_only

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
SIGNATURE = "# Signature\n"
PARTS = re.compile(r"^(#+) ([^\n]*)|^ *```(\w*)[^\n]*\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: str
    heading: str
    line: int
    language: str
    code: str


def blocks_of(page):
    text, heading = PAGES[page].read_text(), ""
    for part in PARTS.finditer(text):
        level, title, language, code = part.groups()
        if level:
            heading = "" if level == "#" else title
        else:
            yield Block(page, heading, text.count("\n", 0, part.start(4)) + 1, language, code)


BLOCKS = [block for page in PAGES for block in blocks_of(page)]
PYTHON = [block for block in BLOCKS if block.language in ("python", "py", "pycon")]
SIGNATURES = [block for block in PYTHON if block.code.startswith(SIGNATURE)]
EXAMPLES = [block for block in PYTHON if block not in SIGNATURES]


@pytest.fixture
def drop_ins_removed_afterwards(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(_install, "_is_importable", lambda name: False)
    # transformers would go on believing in flash-attn.
    monkeypatch.setattr(_install, "_tell_transformers", lambda stand_in: None)
    names = {name for x in _install._STAND_INS for name in x.modules} - sys.modules.keys()
    yield
    for name in names:
        sys.modules.pop(name, None)
    sdpa.unregister()


@pytest.mark.parametrize("page", sorted({block.page for block in EXAMPLES}))
def test_examples_run(page, request, monkeypatch, drop_ins_removed_afterwards):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    variables, set_ups = {}, dict(SET_UPS)
    for block in (x for x in EXAMPLES if x.page == page):
        if set_up := set_ups.pop((page, block.heading), None):
            variables |= set_up(*map(request.getfixturevalue, inspect.signature(set_up).parameters))
        # With these blank lines, a traceback shows the page's own lines.
        exec(compile("\n" * (block.line - 1) + block.code, PAGES[page], "exec"), variables)
        for name in {"out", "loss"} & variables.keys():
            assert variables[name].isfinite().all(), f"{name}, after {page}:{block.line}"


def test_every_set_up_has_an_example():
    assert SET_UPS.keys() <= {(block.page, block.heading) for block in EXAMPLES}


@pytest.mark.parametrize("block", SIGNATURES, ids=lambda x: x.code.split()[2].split("(")[0])
def test_signatures_are_the_real_ones(block):
    name, parameters = block.code.removeprefix(SIGNATURE).strip().split("(", 1)
    written = eval(f"(lambda {parameters.removesuffix(')')}: None)", {"torch": torch})
    real = functools.reduce(getattr, name.split("."), attentile)
    assert described(written) == described(real)


def described(function):
    return [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]


C_SURROUNDINGS = """
#include <attentile/attentile.h>
#include <stdio.h>
#include <stdlib.h>

enum { kElements = 512 * 8 * 64 };
float q[kElements], k[kElements], v[kElements], out[kElements];
float *d_out, *d_q, *d_k, *d_v, *k_pool;
int32_t *table, *lengths, pages, table_width, heads, dim;
attentile_attention_problem problem;
attentile_attention_tensors tensors;
attentile_strides strides;
attentile_stream stream;
attentile_plan* plan;
#define device_alloc malloc
#define fail(message) (puts(message), exit(1))

void example_0(void);
int main(void) {
  v[0] = 3; /* The first query sees this key alone. */
  example_0();
  return out[0] != 3;
}
"""


def test_c_examples_link_and_the_first_runs(tmp_path):
    """The later ones are fragments of programs."""
    functions = [
        f'void example_{number}(void) {{\n#line {block.line} "{block.page}"\n{block.code}}}\n'
        for number, block in enumerate(x for x in blocks_of("c-api.md") if x.language == "c")
    ]
    source, program = tmp_path / "examples.c", tmp_path / "examples"
    source.write_text(C_SURROUNDINGS + "".join(functions))
    folder = _library.directory()
    compiler = ["cc", "-std=c99", "-pedantic-errors", "-Wall", "-Werror", f"-I{ROOT / 'include'}"]
    linking = [f"-L{folder}", f"-Wl,-rpath,{folder}", "-lattentile"]
    subprocess.run([*compiler, source, "-o", program, *linking], check=True)
    subprocess.run([program], check=True)


def anchors(path):
    titles = (part[2] for part in PARTS.finditer(path.read_text()) if part[1])
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    broken = []
    for page, path in PAGES.items():
        prose = PARTS.sub("", path.read_text())
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = path.parent / file if file else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page}: {file}#{anchor}")
    assert not broken
