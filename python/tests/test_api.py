"""Holds the public API to its listing, in which nothing may change or go.

Run this file as a program to record additions.
"""

import ast
import importlib
import inspect
import re
import sys
from pathlib import Path

from processes import run

LISTING = Path(__file__).with_name("api.txt")
ROOT = Path(__file__).parents[2]
MODULES = ["", ".aio", ".aio.rpc", ".graph", ".kv", ".queue", ".rpc", ".torch", ".transfer"]
PROTOCOLS = {"__iter__", "__aiter__", "__enter__", "__aenter__", "__getitem__", "__dlpack__"}


def is_ours(thing):
    return thing.__module__.partition(".")[0] == "tensorduct"


def function_lines(name, function):
    """A line for each argument, so that a new one with a default is only an addition."""
    required = []
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        if argument.name == "native":
            return
        is_optional = argument.default is not argument.empty
        if not is_optional:
            required.append(argument.name)
        where = f"{place}: " if argument.kind <= argument.POSITIONAL_OR_KEYWORD else ""
        default = f"={argument.default!r}" if is_optional else ""
        yield f"{name}({where}{argument.name}{default})"
    kind = "async " if inspect.iscoroutinefunction(function) else ""
    yield f"{name} is {kind}callable with ({', '.join(required)})"


def class_lines(name, kind):
    yield from (
        f"{name} is a {base.__name__}" for base in kind.__mro__[1:] if base.__module__ == "builtins"
    )
    bases = [base for base in kind.__mro__ if is_ours(base)]
    if issubclass(kind, Exception):
        yield from (f"{name} is a {base.__name__}" for base in bases[1:])
        bases = bases[:1]
    if (
        any({"__init__", "__new__"} & set(vars(base)) for base in bases)
        and kind.__name__ != "SharedTensor"
    ):
        yield from function_lines(name, kind)
    for member in {
        member for base in bases for member in [*vars(base), *inspect.get_annotations(base)]
    }:
        value = getattr(kind, member, None)
        if member in PROTOCOLS or not member.startswith("_"):
            yield f"{name}.{member}"
        if callable(value) and not member.startswith("_"):
            assert inspect.getdoc(value), f"{name}.{member} has no docstring"
            yield from function_lines(f"{name}.{member}", value)


def api():
    lines = set()
    for suffix in MODULES:
        module = importlib.import_module(f"tensorduct{suffix}")
        for short in module.__all__:
            name, thing = f"td{suffix}.{short}", getattr(module, short)
            assert inspect.getdoc(thing), f"{name} has no docstring"
            lines.add(name)
            if inspect.isclass(thing):
                lines.update(class_lines(name, thing))
            elif inspect.isroutine(thing):
                lines.update(function_lines(name, thing))
    return lines


def test_the_api_is_the_listed_one():
    listed, found = set(LISTING.read_text().splitlines()), api()
    assert not listed - found, "these are released, and have changed or gone"
    assert not found - listed, f"these are new; if they are to last, run {__file__}"


def test_the_stubs_have_the_native_modules_names_and_arguments():
    from tensorduct import _native

    def names(scope):
        return {name for name in vars(scope) if not name.startswith("_")}

    def check(node, scope):
        defined = {n.name: n for n in node.body if isinstance(n, ast.FunctionDef | ast.ClassDef)}
        assert {name for name in defined if not name.startswith("_")} == names(scope)
        for name in names(scope):
            stub, real = defined[name], getattr(scope, name)
            if isinstance(stub, ast.ClassDef):
                check(stub, real)
            elif callable(real):
                assert [arg.arg for arg in stub.args.args] == list(
                    inspect.signature(real).parameters
                )

    check(ast.parse(Path(_native.__file__).with_name("_native.pyi").read_text()), _native)


def test_the_examples_in_the_manual_run():
    pages = (ROOT / page for page in ["README.md", "docs/python.md"])
    blocks = [
        block
        for page in pages
        for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    ]
    done = run([sys.executable, "-c", "\n".join(blocks)])
    assert len(blocks) > 5 and done.returncode == 0, done.stderr


if __name__ == "__main__":
    LISTING.write_text(
        "".join(f"{line}\n" for line in sorted(api() | set(LISTING.read_text().splitlines())))
    )
