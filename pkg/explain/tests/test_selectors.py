import pytest

from kubeletkit.explain import _cel
from kubeletkit.explain._cel import Error, Selector
from kubeletkit.internal.model.devices import Device, DeviceId


def gpu(serial="1", **attributes):
    own = {
        "model": {"string": "A100"},
        "index": {"int": 2},
        "nullable": {"bool": False},
        "firmware": {"version": "1.10.0-rc.2+abc"},
        "lanes": {"ints": [4, 8]},
        "serial": {"string": serial},
        "other.io/root": {"string": "pci0"},
    }
    spec = {"attributes": own | attributes, "capacity": {"memory": {"value": "80Gi"}}}
    return Device(DeviceId("gpu.io", "pool", "gpu"), spec, {}, ())


def selector(text):
    text = text.replace("$a", 'device.attributes["gpu.io"]')
    return Selector(text.replace("$c", 'device.capacity["gpu.io"]'))


@pytest.mark.parametrize(
    "text",
    [
        'device.driver == "gpu.io" && !device.allowMultipleAllocations',
        'device.attributes["other.io"].root == "pci0"',
        'size(device.attributes["absent.io"]) == 0 && !("absent.io" in device.attributes)',
        '$a.index != "2" && $a.index != true && $a.index == 2.0 && $a.index < 2.5',
        "!$a.nullable && $a.index in [1, 2] && $a.index-1 == 1",
        "$a.absent || true",
        "!(false && $a.absent) && !($a.absent && false)",
        'has($a.model) && !has($a.absent) && "model" in $a && !("absent" in $a)',
        '$a.?absent.orValue(7) == 7 && $a[?"index"].orValue(7) == 2',
        '!device.attributes[?"absent.io"].model.hasValue()',
        "$a.?absent.or($a.?index).value() == 2 && $a.?index.orValue($a.absent) == 2",
        "$a.?index.optMap(i, i * 2) == optional.of(4) && $a.?absent == optional.none()",
        "cel.bind(g, $a, cel.bind(n, g.index, [1, 2].exists(i, i == n)))",
        '$c.memory == quantity("81920Mi") && $c.memory.compareTo(quantity("80G")) == 1',
        '$c.memory.sub(1).isLessThan(quantity("80Gi")) && !isQuantity("80 GB")',
        '$a.firmware.isGreaterThan(semver("1.9.0")) && $a.firmware.isLessThan(semver("1.10.0"))',
        '$a.firmware.isLessThan(semver("1.10.0-rc.10")) && $a.firmware == semver("1.10.0-rc.2")',
        '$a.firmware.minor() == 10 && !isSemver("1.2")',
        '$a.model.lowerAscii().matches("^a[0-9]+$") && $a.model.substring(1, 2) == "1"',
        '$a.model.split("1").join("-") == "A-00" && $a.model.indexOf("0") == 2',
        'string($a.nullable) == "false" && int($a.serial) == 1',
        "$a.lanes.includes(8) && $a.index.includes(2) && $a.lanes.map(n, n / 4) == [1, 2]",
        "sets.contains($a.lanes, [4]) && $a.lanes.max() == 8 && $a.lanes.sum() == 12",
        '$a.model.find("1") == "1" || true',
        "$a.lanes.filter(n, $a.absent).size() == 0 || true",
        "$a.index > 1 ? true : $a.absent // a comment",
    ],
)
def test_it_evaluates_as_kubernetes_does(text):
    assert selector(text)(gpu()) is True
    assert selector(f"!({text}\n)")(gpu()) is False


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("$a.absent == 1", "no such key: absent"),
        ("$a.absent && $a.missing", "no such key: absent"),
        ("$a.absent ? true : true", "no such key: absent"),
        ("has($a.absent.deeper)", "no such key: absent"),
        ('$a.index > "1"', "no such overload"),
        ('$a.firmware == "1.10.0"', "no such overload"),
        ('$a.model.isLessThan(semver("1.0.0"))', "no such overload"),
        ("$a.index", "the result is not a bool"),
    ],
)
def test_what_fails_in_the_scheduler_fails_for_certain(text, message):
    assert selector(text)(gpu()) == Error(message, certain=True)


@pytest.mark.parametrize(
    "text",
    [
        '$a.model.find("1") == "1"',
        '$a.absent || ip("10.0.0.1").family() == 4',
        '$a.all(key, value, key != "")',
        "[?$a.?index] == [2]",
        'timestamp("2020-01-01T00:00:00Z") < timestamp("2021-01-01T00:00:00Z")',
        "type($a.index) == int",
        "(" * 3000 + "true" + ")" * 3000,
    ],
    ids=lambda text: text[:30],
)
def test_what_it_cannot_evaluate_is_not_guessed(text):
    assert selector(text)(gpu()).certain is False


def test_devices_that_agree_on_what_is_read_are_evaluated_once(monkeypatch):
    runs, evaluate = [], _cel.Selector._evaluate
    monkeypatch.setattr(Selector, "_evaluate", lambda *a: runs.append(1) or evaluate(*a))
    devices = [gpu(str(n), index={"int": n % 2}) for n in range(50)]
    assert list(map(selector("$a.index == 1"), devices)) == [False, True] * 25
    assert len(runs) == 2


@pytest.mark.parametrize(
    "text",
    [
        '$a.index == 2 ? false : $a.serial == "2"',
        '$a.index != 2 && $a.exists(key, key == "extra")',
        "size($a) == 7",
        '$a.index != 2 && $a["ser" + "ial"] == "2"',
    ],
)
def test_an_attribute_that_is_read_only_later_still_counts(text):
    other = {"index": {"int": 3}}
    devices = [gpu("2"), gpu("1", **other), gpu("2", extra={"int": 1}, **other)]
    assert list(map(selector(text), devices)) == [False, False, True]
