import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.core import UsageError
from kubeletkit.internal.model.cpuset import MAX_CPUS, format_cpus, parse_cpus


@pytest.mark.parametrize(
    ("text", "cpus", "shortest"),
    [
        ("\n", set(), ""),
        ("0-2,5\n", {0, 1, 2, 5}, "0-2,5"),
        ("3, 1 ,0,1-1", {0, 1, 3}, "0-1,3"),
        ("0-0", {0}, "0"),
    ],
)
def test_a_list_is_read_and_written_in_its_shortest_form(text, cpus, shortest):
    assert parse_cpus(text) == cpus
    assert format_cpus(cpus) == shortest


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,,2", "write it like 0-2,5"),
        ("-1", "write it like"),
        ("0 1", "write it like"),
        ("\N{ARABIC-INDIC DIGIT ONE}", "write it like"),
        ("3-1", "write 1-3"),
        ("0-999999999", "the highest is 8191"),
        pytest.param("1," * 40_000, "at most 65536 characters", id="long"),
    ],
)
def test_a_bad_list_is_refused_with_its_cause(text, cause):
    with pytest.raises(UsageError, match=cause):
        parse_cpus(text)


@given(st.frozensets(st.integers(0, 20) | st.integers(0, MAX_CPUS - 1)))
def test_every_set_survives_a_round_trip(cpus):
    assert parse_cpus(format_cpus(cpus)) == cpus


@given(st.text() | st.text("0129-, "))
def test_any_text_gives_cpus_or_our_error(text):
    with contextlib.suppress(UsageError):
        assert all(0 <= cpu < MAX_CPUS for cpu in parse_cpus(text))
