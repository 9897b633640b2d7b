"""How much of a shared device a claim may ask for."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

from kubeletkit.core import Quantity, UsageError
from kubeletkit.internal.model import Json

Amount: TypeAlias = Quantity | str | int

_MAX_VALUES = 10


def amount(what: str, value: Amount) -> Quantity:
    try:
        quantity = Quantity(value)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{what}: {error}") from None
    if quantity < Quantity(0):
        raise UsageError(f"{what} must not be negative")
    return quantity


@dataclass(frozen=True)
class Capacity:
    """A capacity of a `shared` device, with a policy for requests: `values`, or a range.

    A request is rounded up to the next amount that the policy allows. If there is none, the
    scheduler passes the device over.

    Attributes:
        total: what all claims together may have.
        default: what a claim gets if it names no amount. By default the least that is allowed.
        values: up to 10 amounts that are allowed.
        min: the start of a range. By default `step`, or else 0.
        max: its end. By default there is none but `total`.
        step: allows only `min`, `min + step` and so on.
    """

    total: Amount
    _: KW_ONLY
    default: Amount | None = None
    values: Sequence[Amount] = ()
    min: Amount | None = None
    max: Amount | None = None
    step: Amount | None = None

    def __post_init__(self) -> None:
        total = amount("Capacity: total", self.total)

        def part(name: str, value: Amount) -> Quantity:
            if (quantity := amount(f"Capacity: {name}", value)) > total:
                raise UsageError(f"Capacity: {name} {quantity} is more than the total of {total}")
            return quantity

        if not isinstance(self.values, list | tuple) or len(self.values) > _MAX_VALUES:
            raise UsageError(f"Capacity: values must be a list of at most {_MAX_VALUES} amounts")
        values = tuple(sorted({part("the value", value) for value in self.values}))
        given = {
            name: part(name, getattr(self, name))
            for name in ("default", "min", "max", "step")
            if getattr(self, name) is not None
        }
        if given.keys() - {"default"}:
            if values:
                raise UsageError("Capacity: give values or a range (min, max, step), not both")
            given.setdefault("default", given.setdefault("min", given.get("step", Quantity(0))))
            _check_range(total, given)
        elif values and given.setdefault("default", values[0]) not in values:
            raise UsageError(f"Capacity: the default {given['default']} is not among the values")
        elif not given:
            raise UsageError("Capacity: give a default, values or a range, or use a plain amount")
        for name, value in {"total": total, "values": values, **given}.items():
            object.__setattr__(self, name, value)


def _check_range(total: Quantity, given: dict[str, Quantity]) -> None:
    least, step = given["min"], given.get("step")
    if not least <= given["default"] <= given.get("max", total):
        raise UsageError("Capacity: min, default and max must be in this order")
    # Before Kubernetes 1.37 the scheduler rounds each up to a whole number.
    if any(quantity != Quantity(quantity.value) for quantity in given.values()):
        raise UsageError("Capacity: a range takes whole numbers, so count in a smaller unit")
    if step is None:
        return
    if not step or least + step > total:
        raise UsageError("Capacity: step must be above 0, and min + step at most the total")
    for name in ("default", "max"):
        if (given.get(name, least) - least).value % step.value:
            raise UsageError(f"Capacity: {name} must be min plus a multiple of step")


def to_json(capacity: Capacity | Amount) -> Json:
    if not isinstance(capacity, Capacity):
        return {"value": str(capacity)}
    policy: Json = {"default": str(capacity.default)}
    if capacity.values:
        policy["validValues"] = [str(value) for value in capacity.values]
    elif capacity.min is not None:
        bounds = {"min": capacity.min, "max": capacity.max, "step": capacity.step}
        policy["validRange"] = {key: str(n) for key, n in bounds.items() if n is not None}
    return {"value": str(capacity.total), "requestPolicy": policy}
