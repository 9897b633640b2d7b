from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated

import pytest

from kubeletkit.internal.convert import HANDWRITTEN, STRICT, InvalidValue, Style, Via, convert
from kubeletkit.internal.store import Checkpoint, CorruptCheckpoint


@dataclass(frozen=True)
class Port:
    number: int
    host_name: Annotated[str, Via(str, str.lower)] = "any"

    def __post_init__(self):
        if self.number < 0:
            raise InvalidValue("is negative", "number")


@dataclass(frozen=True)
class Server:
    ports: tuple[Port, ...] = ()
    started: datetime | None = None
    notes: list[Annotated[str, ["someone else's annotation"]]] = field(default_factory=list)


def test_nested_values_are_built():
    data = {"ports": [{"number": 1, "hostName": "A"}], "started": "2026-01-02T00:00:00+00:00"}
    assert convert(Server, data) == Server((Port(1, "a"),), datetime(2026, 1, 2, tzinfo=UTC))


@pytest.mark.parametrize(
    ("data", "style", "complaint"),
    [
        ({"number": "1"}, STRICT, "number: expected a whole number, got '1'"),
        ({"number": True}, STRICT, "number: expected a whole number, got True"),
        ({"number": 1, "hostName": None}, STRICT, "hostName: expected a string, got None"),
        ({"number": -1}, STRICT, "number: is negative"),
        ({"number": None}, HANDWRITTEN, "number: is required"),
        ({"host_name": "a"}, HANDWRITTEN, "host_name: unknown key; did you mean hostName?"),
        ({"x": 1}, STRICT, "x: unknown key; known keys: number, hostName"),
    ],
)
def test_an_error_names_the_source_and_the_whole_path(data, style, complaint):
    with pytest.raises(InvalidValue) as refusal:
        convert(dict[str, Server], {"web": {"ports": [{"number": 0}, data]}}, style, "f.yaml")
    assert str(refusal.value) == f"f.yaml: web.ports[1].{complaint}"


def test_handwritten_input_may_have_quotes_nulls_and_a_lone_value():
    data = {"ports": {"number": "80", "hostName": None}, "notes": 7}
    assert convert(Server, data, HANDWRITTEN) == Server((Port(80),), notes=["7"])


def test_unknown_keys_can_be_skipped():
    assert convert(Port, {"number": 1, "x": 2}, Style(skip_unknown=True)) == Port(1)


def test_a_checkpoint_of_the_wrong_shape_is_corrupt(tmp_path):
    checkpoint = Checkpoint(tmp_path / "c", kind="Port", version=1)
    assert checkpoint.load_as(Port) is None
    checkpoint.save({"number": 1})
    assert checkpoint.load_as(Port) == Port(1)
    checkpoint.save({"number": []})
    with pytest.raises(CorruptCheckpoint, match="number: expected a whole number"):
        checkpoint.load_as(Port)
