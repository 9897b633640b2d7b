"""Device selectors, evaluated by cel-python in the environment that the scheduler gives them.

A result depends only on the attributes that the evaluation read. So a `Selector` notes those, and
evaluates once for all the devices that agree on them, whatever their serial numbers are.
"""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

import lark
from celpy.celparser import CELParser
from celpy.celtypes import MapType
from celpy.evaluation import Activation, CELEvalError, Evaluator

from kubeletkit.core import Quantity
from kubeletkit.explain._cel_library import (
    OPERATORS,
    Failure,
    Maybe,
    Semver,
    call,
    lift,
    select,
    strict,
)
from kubeletkit.explain._requests import field_of, fields_of
from kubeletkit.internal.model.devices import Device

_OPTIONAL_SYNTAX = """
%extend member: optional_dot | optional_index
optional_dot: member "." "?" IDENT
optional_index: member "[" "?" expr "]"
"""
_KINDS = ("attributes", "capacity")
_EVERYTHING = ("", "")

Tree = lark.Tree[lark.Token]


@dataclass(frozen=True)
class Error:
    """A selector gave no answer. If `certain`, it fails in the scheduler as well."""

    message: str
    certain: bool


class Selector:
    """One CEL expression."""

    def __init__(self, expression: str) -> None:
        self.expression = expression
        self._read: set[tuple[str, str]] = set()
        self._results: dict[object, bool | Error] = {}

    @property
    def names(self) -> list[tuple[str, str]]:
        """What it has read so far: "attributes" or "capacity", and a qualified name."""
        return sorted(self._read - {_EVERYTHING})

    def __call__(self, device: Device) -> bool | Error:
        if (result := self._results.get(self._key(device))) is None:
            known = len(self._read)
            result = self._evaluate(device)
            if len(self._read) > known:
                self._results.clear()
            self._results[self._key(device)] = result
        return result

    def _key(self, device: Device) -> object:
        if _EVERYTHING in self._read:
            values: object = [device.spec.get(kind) for kind in _KINDS]
        else:
            values = [field_of(device, kind, name) for kind, name in self._read]
        return device.id.driver, device.shareable, repr(values)

    @functools.cached_property
    def _tree(self) -> Tree:
        return _parser().parse(self.expression)

    def _evaluate(self, device: Device) -> bool | Error:
        try:
            own = {kind: _Domains(kind, fields_of(device, kind), self._read) for kind in _KINDS}
            own["driver"] = lift(device.id.driver)
            own["allowMultipleAllocations"] = lift(device.shareable)
            result = _Evaluator(self._tree, {"device": MapType(own)}).visit(self._tree)
        except Exception as error:  # What the library does not know, it refuses in many ways.
            return Error(str(error).strip().partition("\n")[0] or repr(error), certain=False)
        if isinstance(result, CELEvalError):
            return Error(str(result.args[0]), certain=isinstance(result, Failure))
        if type(result) is not type(lift(True)):
            return Error("the result is not a bool", certain=True)
        return bool(result)


@functools.cache
def _parser() -> lark.Lark:
    """The library's parser, with the two rules that it lacks."""
    return lark.Lark(
        resources.files("celpy").joinpath("cel.lark").read_text() + _OPTIONAL_SYNTAX,
        parser="lalr",
        start="expr",
        lexer_callbacks={"IDENT": CELParser.ambiguous_literals},
        propagate_positions=True,
        maybe_placeholders=False,
        priority="invert",
    )


class _Watched(MapType):
    """A map that notes when it is used as a whole."""

    _read: set[tuple[str, str]]

    def __iter__(self) -> Iterator[Any]:
        self._read.add(_EVERYTHING)
        return super().__iter__()

    def __len__(self) -> int:
        self._read.add(_EVERYTHING)
        return super().__len__()


class _Domain(_Watched):
    """The attributes or capacities of one domain."""

    def __init__(self, kind: str, domain: str, read: set[tuple[str, str]]) -> None:
        super().__init__()
        self._kind, self._domain, self._read = kind, domain, read

    def __contains__(self, key: object) -> bool:
        self._read.add((self._kind, f"{self._domain}/{key}"))
        return super().__contains__(key)

    def __getitem__(self, key: Any) -> Any:
        self._read.add((self._kind, f"{self._domain}/{key}"))
        return super().__getitem__(key)


class _Domains(_Watched):
    """`device.attributes` or `device.capacity`. A domain that the device lacks is empty."""

    def __init__(self, kind: str, named: Mapping[str, Any], read: set[tuple[str, str]]) -> None:
        super().__init__()
        self._kind, self._read = kind, read
        for qualified, field in named.items():
            domain, _, name = map(lift, qualified.partition("/"))
            fields: Any = self.setdefault(domain, self[domain])
            fields[name] = Quantity(field["value"]) if kind == "capacity" else _attribute(field)

    def __missing__(self, domain: str) -> _Domain:
        return _Domain(self._kind, domain, self._read)

    def __contains__(self, key: object) -> bool:
        self._read.add(_EVERYTHING)
        return super().__contains__(key)


def _attribute(field: Mapping[str, Any]) -> Any:
    ((kind, value),) = field.items()
    if kind == "versions":
        return lift([Semver.parse(each) for each in value])
    return Semver.parse(value) if kind == "version" else lift(value)


class _Evaluator(Evaluator):
    """Adds optionals and `cel.bind`, and takes every function from our library."""

    def __init__(self, tree: Any, variables: Mapping[str, Any]) -> None:
        super().__init__(tree, Activation(functions=OPERATORS))
        self._variables = variables

    def sub_evaluator(self, ast: Any) -> "_Evaluator":
        return _Evaluator(ast, self._variables)

    def set_activation(self, values: Any) -> "_Evaluator":
        self._variables = {**self._variables, **values}
        return self

    def ident_value(self, name: str, root_scope: bool = False) -> Any:
        return self._variables.get(name, CELEvalError(f"the name {name}"))

    def function_eval(self, name_token: Any, exprlist: Any = None) -> Any:
        return call(str(name_token), *exprlist)

    def macro_has_eval(self, exprlist: Any) -> Any:
        whole, field = _inner(exprlist).children
        found = strict(functools.partial(select, optional=True))(
            self.visit(whole), lift(str(field))
        )
        return call("hasValue", found)

    def member_dot(self, tree: Any) -> Any:
        return strict(select)(self.visit(tree.children[0]), lift(str(tree.children[1])))

    def optional_dot(self, tree: Any) -> Any:
        whole, key = self.visit_children(tree)
        key = lift(str(key)) if isinstance(key, lark.Token) else key
        return strict(functools.partial(select, optional=True))(whole, key)

    optional_index = optional_dot

    def member_dot_arg(self, tree: Any) -> Any:
        receiver, name, *rest = tree.children
        arguments = rest[0].children if rest else []
        if (space := _identifier(receiver)) in {"cel", "sets", "optional"} - set(self._variables):
            if (space, name) == ("cel", "bind"):
                return self._bound(arguments[0], self.visit(arguments[1]), arguments[2])
            return call(f"{space}.{name}", *map(self.visit, arguments))
        if name in ("all", "exists", "exists_one", "map", "filter", "min"):
            try:
                return super().member_dot_arg(tree)
            except CELEvalError as error:  # As a value, `||` may still outweigh it.
                return error
        target = self.visit(receiver)
        if isinstance(target, Maybe):
            # These evaluate an argument only if they need it.
            if name in ("or", "orValue"):
                kept = target if name == "or" else (*target.values, None)[0]
                return kept if target.values else self.visit(arguments[0])
            if name in ("optMap", "optFlatMap") and target.values:
                mapped = self._bound(arguments[0], target.values[0], arguments[1])
                return call("optional.of", mapped) if name == "optMap" else mapped
            if name in ("optMap", "optFlatMap"):
                return target
        return call(str(name), target, *map(self.visit, arguments))

    def _bound(self, variable: Any, value: Any, body: Any) -> Any:
        return _Evaluator(body, {**self._variables, _identifier(variable): value}).visit(body)


def _inner(tree: Any) -> Any:
    """Skips the grammar's levels of precedence, each of which wraps the next."""
    while len(tree.children) == 1 and isinstance(tree.children[0], lark.Tree):
        tree = tree.children[0]
    return tree


def _identifier(tree: Any) -> str:
    return str(inner.children[0]) if (inner := _inner(tree)).data == "ident" else ""
