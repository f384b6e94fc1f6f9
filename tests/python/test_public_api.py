"""A program that is written against one release keeps working with every later one."""

import ctypes
import re

import pytest

import public_api
from attentile import _library
from harness import cpu_only
from public_api import c_facts, cpp_facts, missing, signature_facts

pytestmark = cpu_only


def test_nothing_that_is_pinned_has_changed():
    assert missing(public_api.pinned(), public_api.current()) == []


def test_all_that_is_public_is_pinned():
    new = missing(public_api.current(), public_api.pinned())
    assert new == [], "run `python tests/python/public_api.py`"


def test_every_declared_function_is_pinned_and_exported():
    library = ctypes.CDLL(str(_library.directory() / "libattentile.so"))
    text = "".join(path.read_text() for path in public_api.HEADERS.glob("*.h"))
    names = re.findall(r"^ATTENTILE_API[^(]*?(\w+)\(", text, flags=re.M)
    assert len(names) == text.count("\nATTENTILE_API") > 0
    assert [x for x in names if x not in public_api.pinned() or not hasattr(library, x)] == []


@pytest.mark.parametrize(
    ("later", "breaks"),
    [
        (lambda q, k=1, v=2, *, scale=None, causal=False: 0, False),
        (lambda q, v=2, k=1, *, scale=None: 0, True),
        (lambda q, k=1, *, scale=1.0: 0, True),
        (lambda q, k=1, *, scale=None, causal: 0, True),
        (lambda query, k=1, *, scale=None: 0, True),
    ],
)
def test_which_changes_of_a_signature_are_breaks(later, breaks):
    first = signature_facts(lambda q, k=1, *, scale=None: 0)
    assert bool(missing({"f": first}, {"f": signature_facts(later)})) == breaks


@pytest.mark.parametrize(
    ("old", "new", "breaks"),
    [
        ("int32_t a;", "int32_t a; /* more */ float b;", False),
        ("int32_t a;", "float b; int32_t a;", True),
        ("int32_t a;", "int64_t a;", True),
        ("int64_t step;", "int64_t step; int64_t more;", True),
        ("ONE = 1", "ONE = 2", True),
        ("size_t bytes", "size_t size", False),
        ("size_t bytes", "int bytes", True),
    ],
)
def test_which_changes_of_a_header_are_breaks(old, new, breaks):
    header = """
        typedef struct p { size_t struct_size; int32_t a; } p;
        typedef struct s { int64_t step; } s;
        enum { ONE = 1 };
        ATTENTILE_API void run(const p* problem, size_t bytes);
    """
    assert bool(missing(dict(c_facts(header)), dict(c_facts(header.replace(old, new))))) == breaks


@pytest.mark.parametrize(
    ("old", "new", "breaks"),
    [
        ("size_t bytes", "size_t size", False),
        ("size_t bytes", "int bytes", True),
        ("s = {})", "s = {}, int more = 0)", False),
        ("s = {})", "s)", True),
        ("const {", "const noexcept {", False),
        ("const {", "{", True),
        ("constexpr", "inline", True),
        ("int twice", "long twice", True),
        ("(*task)(void*, int)", "(*job)(void*, int)", False),
        ("(*task)(void*, int)", "(*task)(void*)", True),
        ("Plan(int a", "explicit Plan(int a", True),
        ("public Base", "private Base", True),
        ("  void run", "private: void run", True),
        ("void help()", "int assist()", False),
        ("a_(a + b)", "a_(b)", False),
    ],
)
def test_which_changes_of_a_cpp_header_are_breaks(old, new, breaks):
    header = """
        namespace n {
        constexpr int twice(int x, void (*task)(void*, int)) { return 2 * x; }
        class Plan : public Base {
         public:
          Plan(int a, int b) : a_(a + b) {}
          void run(size_t bytes, const stream& s = {}) const { if (bytes) { help(); } }
         private:
          void help() {}
          int a_;
        };
        }  // namespace n
    """
    assert old in header
    first, later = dict(cpp_facts(header)), dict(cpp_facts(header.replace(old, new)))
    assert bool(missing(first, later)) == breaks


def test_a_public_cpp_declaration_that_cannot_be_pinned_is_not_passed_over():
    with pytest.raises(ValueError, match="using Size = int"):
        dict(cpp_facts("namespace n { using Size = int; }"))
