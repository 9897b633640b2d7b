import argparse
import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.internal.text import (
    duration_flag,
    parse_duration,
    positive_duration_flag,
    printable,
)


def test_control_characters_are_spelt_unless_kept():
    assert printable("é\x1b[2J\u202e\udcff\n") == "é\\x1b[2J\\u202e\\udcff\\n"
    assert printable("a\n\tb\r", keep="\n\t") == "a\n\tb\\r"


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("0", 0), ("10s", 10), ("1m30s", 90), ("500ms", 0.5), (".5h", 1800), ("1s500µs", 1.0005)],
)
def test_go_durations(text, seconds):
    assert parse_duration(text) == duration_flag(text) == pytest.approx(seconds)


@pytest.mark.parametrize("text", ["", "5", "s", "1m30", "1d", "-1s", "1s\n", "9" * 70 + "s"])
def test_other_text_is_no_duration(text):
    with pytest.raises(ValueError, match="such as 10s or 1m30s"):
        parse_duration(text)


@given(st.text("0123456789.vhmsx", max_size=40))
def test_any_text_gives_a_time_or_a_refusal(text):
    with contextlib.suppress(argparse.ArgumentTypeError):
        assert duration_flag(text) >= 0


@pytest.mark.parametrize("text", ["0", "0s", "-1", "nan", "inf", "soon", "1m30"])
def test_a_positive_flag_refuses_the_rest(text):
    with pytest.raises(argparse.ArgumentTypeError, match="is not a time"):
        positive_duration_flag(text)
