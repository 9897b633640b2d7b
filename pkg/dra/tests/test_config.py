import enum
from dataclasses import dataclass, field, make_dataclass
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.core import Quantity, UsageError
from kubeletkit.dra._config import config_reader, parameters_for
from kubeletkit.internal.convert import InvalidValue

from .fakes import DRIVER, opaque


class Colour(enum.Enum):
    RED = "red"


@dataclass(frozen=True)
class Sharing:
    clients: int
    strategy: Literal["time", "space"] = "time"

    def __post_init__(self):
        if self.clients < 1:
            raise ValueError("there must be a client")


@dataclass(frozen=True)
class Settings:
    time_slice: float = 1.0
    memory: Quantity | None = None
    colour: Colour = Colour.RED
    debug: bool = False
    sharing: Sharing | None = None
    flags: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)


def read(*entries, kind=Settings, request="main"):
    return config_reader(kind)(parameters_for(entries, DRIVER, request))


def test_every_supported_type_is_read_and_the_envelope_is_ignored():
    parameters = {
        "apiVersion": "example.com/v1",
        "kind": "Settings",
        "timeSlice": 2,
        "memory": "1.5Gi",
        "colour": "red",
        "debug": True,
        "sharing": {"clients": 2},
        "flags": ["a"],
        "env": {"K": "v"},
    }
    assert read(opaque(parameters)) == Settings(
        2.0, Quantity("1536Mi"), Colour.RED, True, Sharing(2), ("a",), {"K": "v"}
    )


def test_the_claim_overrides_the_class_and_later_overrides_earlier_key_by_key():
    settings = read(
        opaque({"time_slice": 3, "sharing": {"clients": 2}}),
        opaque({"timeSlice": 4}),
        opaque({"timeSlice": 9, "sharing": {"clients": 9, "strategy": "space"}}, "FromClass"),
        opaque("not ours", driver="other.io"),
    )
    assert settings == Settings(time_slice=4, sharing=Sharing(2, "space"))


@pytest.mark.parametrize(
    ("requests", "applies"),
    [([], True), (["gpu"], True), (["x", "gpu/big"], True), (["gpu/small"], False), (["x"], False)],
)
def test_an_entry_applies_to_the_requests_it_names(requests, applies):
    assert read(opaque({"debug": True}, requests=requests), request="gpu/big").debug is applies


@pytest.mark.parametrize(
    ("parameters", "complaint"),
    [
        ([1], "expected an object, got [1]"),
        ({"debug": "yes"}, "debug: expected true or false, got 'yes'"),
        ({"timeSlice": True}, "timeSlice: expected a number, got True"),
        ({"timeSlice": 10**400}, "timeSlice: int too large"),
        ({"memory": "1GB"}, "memory: "),
        ({"colour": "blue"}, "colour: expected one of 'red', got 'blue'"),
        ({"flags": ["a", 1]}, "flags[1]: expected a string, got 1"),
        ({"sharing": {}}, "sharing.clients: is required"),
        ({"sharing": {"clients": 0}}, "sharing: there must be a client"),
        ({"sharing": {"\x1b": 0}}, "sharing.'\\x1b': unknown key; known keys: clients, strategy"),
    ],
)
def test_a_mistake_is_named_with_its_place(parameters, complaint):
    with pytest.raises(InvalidValue) as refusal:
        read(opaque(parameters))
    assert str(refusal.value).startswith(f"invalid configuration: {complaint}")


def test_a_driver_may_take_plain_json_or_nothing():
    assert read(opaque({"kind": "K", "a": [1]}), kind=dict) == {"kind": "K", "a": [1]}
    assert read(kind=None) is None
    with pytest.raises(InvalidValue, match="this driver takes none"):
        read(opaque({"a": 1}), kind=None)


def test_nesting_is_limited():
    parameters = {}
    for _ in range(5000):
        parameters = {"a": parameters}
    with pytest.raises(InvalidValue, match="limit of 32"):
        read(opaque(parameters), kind=dict)


@pytest.mark.parametrize("kind", [bytes, set[str], int | str, dict[int, str], tuple[int, str]])
def test_a_type_that_json_cannot_fill_is_refused_up_front(kind):
    with pytest.raises(UsageError, match="configuration cannot hold"):
        config_reader(make_dataclass("Odd", [("value", kind)]))


KEYS = st.sampled_from([*Settings.__annotations__, *Sharing.__annotations__]) | st.text(max_size=3)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=2),
)


@given(st.lists(st.dictionaries(KEYS, VALUES, max_size=2), max_size=2))
def test_any_json_gives_a_value_or_a_config_error(entries):
    try:
        result = read(*map(opaque, entries))
    except InvalidValue as error:
        result = error
    assert isinstance(result, Settings | InvalidValue)
