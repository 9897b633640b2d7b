"""The public API and command line as lines of text, and whether such a line still holds.

`python -m e2e.tests.released.surface` adds what is new to surface.txt. It removes nothing.
"""

import argparse
import ast
import dis
import importlib
import inspect
import re
import sys
from inspect import Parameter
from pathlib import Path
from unittest import mock

LISTING = Path(__file__).with_name("surface.txt")

PACKAGES = [
    "cli",
    "cluster",
    "core",
    "deviceplugin",
    "deviceplugin.kubelet",
    "dra",
    "dra.controller",
    "dra.kubelet",
    "podresources",
    "podresources.kubelet",
    "resize",
    "resize.kubelet",
    "testing",
]
COMMANDS = ["check", "cluster", "e2e", "explain", "plugin", "resize", "resources"]
PROGRAMS = {
    "python -m kubeletkit.dra.controller": "kubeletkit.dra.controller.__main__",
    "python -m kubeletkit.node": "kubeletkit.node.__main__",
    "//e2e:cgroup_v2": "tools.qa.guest.command",
    "//e2e:parity": "tools.qa.parity.command",
    "//e2e:soak": "tools.qa.soak.command",
}
PROTOCOL = re.compile(r"__(a?enter|a?iter|bool|len|[gs]etitem|add|sub|r?mul|neg|lt|int|float)__")
SIGNATURE = re.compile(r"(\S+)(\(.*\))( async)?")


def listed():
    return LISTING.read_text().splitlines()


def current():
    lines = set()
    for package in PACKAGES:
        module = importlib.import_module(f"kubeletkit.{package}")
        for name in module.__all__:
            lines.update(describe(f"{module.__name__}.{name}", getattr(module, name)))
    main = importlib.import_module("kubeletkit.cli").main
    for command in COMMANDS:
        lines.update(flags("kubeletkit", parser_of(lambda: main([command]))))  # noqa: B023
    for program, module in PROGRAMS.items():
        lines.update(flags(program, parser_of(importlib.import_module(module).main)))
    return lines


def describe(name, thing):
    yield name
    if inspect.isclass(thing):
        yield from describe_class(name, thing)
    elif callable(thing):
        yield name + signature(thing) + " async" * inspect.iscoroutinefunction(thing)


def describe_class(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("kubeletkit.")]
    if issubclass(kind, BaseException):
        bases = [base.__name__ for base in kind.__mro__[1:] if base.__name__[0] != "_"]
        yield from (f"{name} is a {base}" for base in bases[:-3])
    for base in ours:
        if inspect.isfunction(init := vars(base).get("__init__")):
            stored = [i.argval for i in dis.get_instructions(init) if i.opname == "STORE_ATTR"]
            yield from (f"{name}.{field}" for field in stored if field[0] != "_")
        for member in {*vars(base), *inspect.get_annotations(base)}:
            if PROTOCOL.fullmatch(member):
                yield f"{name}.{member}"
            elif member[0] != "_":
                yield from describe(f"{name}.{member}", getattr(kind, member, None))
    made_by_us = any({"__init__", "__new__"} & vars(base).keys() for base in ours)
    if made_by_us and not getattr(kind, "_is_protocol", False) and not hasattr(kind, "__members__"):
        yield name + signature(kind)


class Unspoken:
    """A default that has no literal."""

    def __repr__(self):
        return "..."


def signature(function):
    def plain(parameter):
        default = parameter.default
        if default is not Parameter.empty and type(default) not in (bool, int, float, str):
            default = None if default is None else Unspoken()
        return parameter.replace(default=default, annotation=Parameter.empty)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([plain(p) for p in parameters if p.name != "self"]))


def parser_of(main):
    """The parser that `main` builds. It is stopped before it acts."""

    def stop(parser, *_, **__):
        raise SystemExit(parser)

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop),
        mock.patch.object(sys, "argv", ["program"]),
    ):
        try:
            main()
        except SystemExit as stopped:
            return stopped.code


def flags(program, parser):
    yield program
    for position, action in enumerate(a for a in parser._actions if not a.option_strings):
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                yield from flags(f"{program} {name}", command)
        else:
            yield f"{program} ARGUMENT{position + 1}" + "..." * (action.nargs in ("*", "+"))
    for action in parser._actions:
        if type(action).__module__.startswith("absl"):
            continue
        values = action.choices or ["" if action.nargs == 0 else "VALUE"]
        for flag in action.option_strings:
            yield from (f"{program} {flag} {value}".strip() for value in values)
            if action.required:
                yield f"{program} needs {flag}"


def broken(released, now):
    """Why a program written against the `released` lines would fail `now`."""
    signatures = {m[1]: m for m in map(SIGNATURE.fullmatch, now) if m}
    for line in sorted(set(released) - now):
        old = SIGNATURE.fullmatch(line)
        new = old and signatures.get(old[1])
        if not new:
            if " needs " not in line:
                yield f"{line} is gone"
        elif old[3] != new[3] or not accepts(new[2], old[2]):
            yield f"{line} has become {new[0]}"
    for line in sorted(now - set(released)):
        if " needs " in line and line.partition(" needs ")[0] in released:
            yield f"{line}, which it did not"


def accepts(new, old):
    """Whether each call that suits the `old` signature means the same to the `new`."""
    new, old = (ast.parse(f"def f{text}: pass").body[0].args for text in (new, old))

    def positions(args):
        return ["/"] * len(args.posonlyargs) + [arg.arg for arg in args.args]

    def defaults(args):
        given = [None] * (len(positions(args)) - len(args.defaults)) + args.defaults
        names = [*range(len(args.posonlyargs)), *(a.arg for a in args.args + args.kwonlyargs)]
        values = [value and ast.unparse(value) for value in given + args.kw_defaults]
        return dict(zip(names, values, strict=True))

    before, after = defaults(old), defaults(new)
    return (
        positions(new)[: len(positions(old))] == positions(old)
        and all(name in after and value in (None, after[name]) for name, value in before.items())
        and all(value for name, value in after.items() if name not in before)
        and bool(new.vararg) >= bool(old.vararg)
        and bool(new.kwarg) >= bool(old.kwarg)
    )


if __name__ == "__main__":
    LISTING.write_text("".join(f"{line}\n" for line in sorted({*listed(), *current()})))
