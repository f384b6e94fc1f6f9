"""What programs may rely on, as facts by name. Run this file to pin the facts that are new."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

PINS = Path(__file__).with_name("public_api.txt")
HEADERS = Path(__file__).parents[2] / "include" / "attentile"
# The drop-ins are held to their originals' signatures instead, in test_compat_signatures.py.
MODULES = [
    "", ".indexer", ".masks", ".mla", ".nsa", ".parallel", ".v4", ".compat",
    ".integrations.diffusers", ".integrations.sdpa", ".integrations.transformers",
]  # fmt: skip


def signature_facts(function):
    parameters = inspect.signature(function).parameters.values()
    variadic = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    required = [x.name for x in parameters if x.default is x.empty and x.kind not in variadic]
    facts = [f"needs ({', '.join(required)})"]
    for place, x in enumerate(parameters):
        where = f"{place}:" if x.kind is x.POSITIONAL_OR_KEYWORD else ""
        default = "" if x.default is x.empty else f"={x.default!r}"
        facts.append(variadic.get(x.kind) or f"{where}{x.name}{default}")
    return facts


def python_facts():
    for suffix in MODULES:
        module = importlib.import_module(f"attentile{suffix}")
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path, signature_facts(value) if callable(value) else ["exists"]
            if not dataclasses.is_dataclass(value):
                continue
            for member_name, member in inspect.getmembers(value):
                if not member_name.startswith("_"):
                    facts = signature_facts(member) if callable(member) else ["exists"]
                    yield f"{path}.{member_name}", facts


def c_facts(text):
    """A struct's layout follows from its fields in order. Only a versioned one may grow."""
    text = " ".join(re.sub(r"/\*.*?\*/|^#.*?$", " ", text, flags=re.S | re.M).split())
    for body, name in re.findall(r"typedef struct \w+ {(.*?)} (\w+);", text):
        fields = [field.strip() for field in body.split(";")[:-1]]
        closed = [] if fields[0] == "size_t struct_size" else [f"{len(fields)} fields"]
        yield name, [*closed, *(f"{place}:{field}" for place, field in enumerate(fields))]
    for body in re.findall(r"\benum\b[\w ]*{(.*?)}", text):
        for constant in filter(None, map(str.strip, body.split(","))):
            name, value = constant.split(" = ")
            yield name, [value]
    for result, name, parameters in re.findall(r"ATTENTILE_API ([^(;]*?) (\w+)\((.*?)\);", text):
        types = [re.sub(r"(?<=[\w*]) \w+$", "", x.strip()) for x in parameters.split(",")]
        yield name, [f"{result} ({', '.join(types)})"]
    for result, name, parameters in re.findall(r"typedef (\w+) \(\*(\w+)\)\((.*?)\);", text):
        yield name, [f"pointer to {result} ({parameters})"]


def current():
    headers = [pair for path in sorted(HEADERS.glob("*.h")) for pair in c_facts(path.read_text())]
    return dict([*python_facts(), *headers])


def pinned():
    lines = (line.split(" | ") for line in PINS.read_text().splitlines())
    return {name: facts for name, *facts in lines}


def missing(wanted, given):
    """The facts of `wanted` that `given` lacks."""
    return [
        f"{name}: {fact}"
        for name, facts in wanted.items()
        for fact in facts
        if fact not in given.get(name, ())
    ]


if __name__ == "__main__":
    pins = pinned()
    for name, facts in current().items():
        pins[name] = list(dict.fromkeys([*pins.get(name, ()), *facts]))
    PINS.write_text("".join(" | ".join([name, *pins[name]]) + "\n" for name in sorted(pins)))
