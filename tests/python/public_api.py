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


def public_heads(text):
    """The text ahead of each public definition's body, with the scopes around it."""
    text = " ".join(re.sub(r"//.*|^#.*", " ", text, flags=re.M).split())
    scopes, head = [], ""  # a scope is [name, whether what it now declares is public]
    for token in re.findall(r"= {}|\b(?:public|protected|private):|[{};]|.", text):
        if token in ("public:", "protected:", "private:"):
            scopes[-1][1] = token == "public:"
        elif token == "{":
            if all(is_public for _, is_public in scopes):
                yield [name for name, _ in scopes], head.strip()
            kind, name = [*head.split(), "", ""][:2]
            scopes.append([name, kind in ("namespace", "struct")])
        elif token == "}":
            scopes.pop()
        elif token != ";":
            head += token
            continue
        elif head.strip() and all(is_public for _, is_public in scopes):
            raise ValueError(f"only definitions can be pinned, and not `{head.strip()}`")
        head = ""


def cpp_function_facts(head):
    """A function may gain parameters that have defaults, and promises such as noexcept."""
    head = re.sub(r"\) : .*", ")", head).replace("/*", "").replace("*/", "")
    before, name, parameters, after = re.fullmatch(r"(.*?)(\w+)\((.*)\)(.*)", head).groups()
    result = re.sub(r"\b(inline|constexpr|explicit) ", "", before).strip()
    facts = [*re.findall("constexpr", before), *after.split()]
    if result:
        facts.append(f"returns {result}")
    elif "explicit" not in before:
        facts.append("implicit")
    parameters = [x.strip() for x in re.findall(r"(?:\(.*?\)|[^,])+", parameters)]
    facts.append(f"needs {sum('=' not in x for x in parameters)}")
    for place, parameter in enumerate(parameters):
        declaration, *default = parameter.split(" = ")
        kind = re.sub(r" \w+$|(?<=\(\*)\w+", "", declaration)
        facts.append("=".join([f"{place}:{kind}", *default]))
    return name, facts


def cpp_facts(text):
    for scopes, head in public_heads(text):
        if found := re.fullmatch(r"(?:class|struct) (\w+)(?: : (.*))?", head):
            yield "::".join([*scopes, found[1]]), [found[2] or "exists"]
        elif not head.startswith("namespace "):
            name, facts = cpp_function_facts(head)
            yield "::".join([*scopes, name]), facts


def header_facts():
    for path in sorted(HEADERS.iterdir()):
        yield f"attentile/{path.name}", ["exists"]
        yield from (c_facts if path.suffix == ".h" else cpp_facts)(path.read_text())


def current():
    return dict([*python_facts(), *header_facts()])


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
