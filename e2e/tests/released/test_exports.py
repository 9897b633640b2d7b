"""A public signature names only public types, and all that is public has a docstring."""

import ast
import importlib
import inspect
import re
import sys
import typing
from functools import cache, cached_property

import pytest

from .surface import PACKAGES

MODULES = [importlib.import_module(f"kubeletkit.{package}") for package in PACKAGES]
EXPORTS = {f"{m.__name__}.{name}": getattr(m, name) for m in MODULES for name in m.__all__}
PUBLIC = {thing for thing in EXPORTS.values() if inspect.isclass(thing)}


def ours(thing):
    module = getattr(thing, "__module__", "")
    return module.startswith("kubeletkit.") and not module.startswith("kubeletkit.proto.")


@cache
def names_in(module):
    """A module's globals, with what it imports only for type checkers."""
    names = dict(vars(sys.modules[module]))
    for node in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test):
            exec(ast.unparse(node.body), names)
    return names


def members(kind):
    """A class's public methods and properties, inherited ones included, as functions."""
    for name in dir(kind):
        member = inspect.getattr_static(kind, name)
        if isinstance(member, property | cached_property):
            member = member.fget if isinstance(member, property) else member.func
        member = inspect.unwrap(getattr(member, "__func__", member))
        if inspect.isfunction(member) and ours(member) and not re.match("_[^_]", name):
            # This word keeps a constructor that is not for users out of the API reference.
            yield from [] if "@private" in (member.__doc__ or "") else [(name, member)]


def parts(thing):
    """All that carries the annotations and the docstrings of an exported name."""
    if not inspect.isclass(thing):
        return [inspect.unwrap(thing)] if inspect.isfunction(thing) else []
    return [*filter(ours, thing.__mro__), *(function for _, function in members(thing))]


def classes_in(hint, names):
    hint = getattr(hint, "__forward_arg__", hint)
    if isinstance(hint, str):
        yield from classes_in(eval(hint, names), names)
    elif isinstance(hint, list):
        for item in hint:
            yield from classes_in(item, names)
    elif isinstance(hint, typing.TypeVar):
        yield from classes_in([hint.__bound__, *hint.__constraints__], names)
    elif origin := typing.get_origin(hint):
        if origin is not typing.Literal:
            yield from classes_in([origin, *typing.get_args(hint)], names)
    elif inspect.isclass(hint):
        yield hint


def hidden_types(thing):
    for part in parts(thing):
        hints = [hint for name, hint in inspect.get_annotations(part).items() if name[0] != "_"]
        for kind in classes_in(hints, names_in(part.__module__)):
            if ours(kind) and kind not in PUBLIC:
                yield f"{part.__qualname__} names {kind.__module__}.{kind.__name__}"


def errors(kind=Exception):
    for child in kind.__subclasses__():
        yield from filter(ours, [child])
        yield from errors(child)


@pytest.mark.parametrize("name", EXPORTS)
def test_annotations_name_only_exported_types(name):
    assert sorted(set(hidden_types(EXPORTS[name]))) == []


def test_an_unexported_type_is_found_however_deep():
    from kubeletkit.internal.tasks import Backoff

    def leaky() -> "dict[str, typing.Callable[[Backoff], None]] | None": ...

    names_in(leaky.__module__)["Backoff"] = Backoff
    [found] = hidden_types(leaky)
    assert found.endswith("names kubeletkit.internal.tasks.Backoff")


def test_errors_that_docstrings_name_are_exported():
    hidden = {kind.__name__ for kind in errors()} - {kind.__name__ for kind in PUBLIC}
    assert not {
        (part.__qualname__, word)
        for thing in EXPORTS.values()
        for part in parts(thing)
        for word in hidden.intersection(re.findall(r"\w+", part.__doc__ or ""))
    }


def only_fields(kind):
    public = [member for name, member in vars(kind).items() if name[0] != "_"]
    return typing.Protocol in kind.__bases__ and all(isinstance(m, property) for m in public)


def test_every_class_function_and_method_has_a_docstring():
    bare = []
    for name, thing in EXPORTS.items():
        # A dataclass or a named tuple without a docstring is given its signature as one.
        if parts(thing) and (not thing.__doc__ or thing.__doc__.startswith(f"{thing.__name__}(")):
            bare.append(name)
        # A protocol's properties stand for plain fields.
        if inspect.isclass(thing) and not only_fields(thing):
            bare += [f"{name}.{n}" for n, f in members(thing) if n[0] != "_" and not f.__doc__]
    assert not bare, " ".join(bare)
