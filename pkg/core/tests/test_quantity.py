import copy
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kubeletkit.core import Quantity, UsageError

seeded = settings(derandomize=True, deadline=None, database=None)
quantities = st.from_regex(
    r"[+-]?[0-9]{1,12}(\.[0-9]{0,12})?([numkMGTPE]|[KMGT]i|e-?[0-9]{1,2})?", fullmatch=True
).map(Quantity)


@pytest.mark.parametrize(
    ("given_as", "canonical"),
    [
        ("1000m", "1"),
        ("1.5", "1500m"),
        ("1000", "1k"),
        ("1024", "1024"),
        ("1024Mi", "1Gi"),
        ("1.5Gi", "1536Mi"),
        ("0.5Ki", "512"),
        ("1.1Ki", "1126400m"),
        ("0.1n", "1n"),
        ("-0.1n", "-1n"),
        ("0Gi", "0"),
        ("1E", "1E"),
        ("1E3", "1e3"),
        ("12e2", "1200"),
        ("1e-4", "100e-6"),
        ("1000E", "1000E"),
        ("9Ei", str(2**63 - 1)),
        (".5", "500m"),
        ("1.", "1"),
        (0.1, "100m"),
        (2, "2"),
    ],
)
def test_prints_canonical_text(given_as, canonical):
    assert str(Quantity(given_as)) == canonical


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("1K", "did you mean 1Ki or 1k?"),
        ("1 Gi", "did you mean 1Gi?"),
        ("1gb", "did you mean 1Gi or 1G?"),
        ("512MiB", "did you mean 512Mi?"),
        ("1_000", "did you mean 1000?"),
        ("1,5Gi", "did you mean 1.5Gi?"),
        ("1,000m", "did you mean 1000m?"),
        ("2 cores", "did you mean 2?"),
        ("NaN", "write a number"),
        ("", "write a number"),
        ("\N{ARABIC-INDIC DIGIT ONE}", "write a number"),
        (float("inf"), "write a number"),
        ("1e999999999", "exponent is beyond 1000"),
        ("1e-999999999", "exponent is beyond 1000"),
        ("9" * 257, "over 256 characters"),
        (10**300, "too large"),
        (True, "not a bool"),
        (None, "not a NoneType"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_refuses_bad_input_with_advice(text, advice):
    with pytest.raises(UsageError) as refusal:
        Quantity(text)
    assert advice in str(refusal.value)


def test_whole_and_milli_values_round_away_from_zero():
    assert (Quantity("1001u").value, Quantity("1001u").milli) == (1, 2)
    assert (Quantity("-1001u").value, Quantity("-1001u").milli) == (-1, -2)


def test_a_sum_keeps_the_left_format_unless_the_left_is_zero():
    assert str(Quantity("1Ki") + Quantity("1024")) == "2Ki"
    assert str(Quantity("1024") + Quantity("1Ki")) == "2048"
    assert str(Quantity(0) + Quantity("1Ki")) == "1Ki"


def test_compares_and_hashes_by_value():
    assert {Quantity("1Ki"), Quantity(1024), Quantity.from_milli(1024000)} == {Quantity("1.024k")}
    assert Quantity("1G") < Quantity("1Gi") <= Quantity.from_bytes(2**30)


def test_survives_copying_and_pickling():
    assert str(pickle.loads(pickle.dumps(copy.deepcopy(Quantity("2Gi"))))) == "2Gi"


@seeded
@given(quantities, quantities)
def test_arithmetic_is_exact_and_text_keeps_the_value(a, b):
    assert a + b - b == a == a + b + -b
    assert Quantity(str(a)) == a


@seeded
@given(st.text() | st.text("0123456789+-.eEinumkKMGTP ,_b"))
def test_any_text_gives_a_value_or_a_printable_refusal(text):
    try:
        outcome = f"read as {Quantity(text)}"
    except UsageError as refusal:
        outcome = str(refusal)
    assert outcome.startswith("read as ") or "is not a quantity" in outcome
    assert outcome.isprintable()
