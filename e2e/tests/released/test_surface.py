"""A program written against a release keeps working: surface.txt may only grow."""

import pytest

from . import surface


def test_all_that_was_released_still_holds():
    assert list(surface.broken(surface.listed(), surface.current())) == []


@pytest.mark.parametrize(
    ("released", "now", "holds"),
    [
        ("f(a, b=1)", "f(a, b=1, c=None, *, d=2)", True),
        ("f(a, *, b)", "f(a=0, b=1)", True),
        ("f(a, /)", "f(renamed, /)", True),
        ("f(a)", "f(renamed)", False),
        ("f(a, b)", "f(b, a)", False),
        ("f(a, b)", "f(a, *, b)", False),
        ("f(a)", "f(a, *, b)", False),
        ("f(*, a=1)", "f(*, a=2)", False),
        ("f(a=1)", "f(a)", False),
        ("f(*, a=1)", "f(**rest)", False),
        ("f(*rest)", "f()", False),
        ("f()", "f() async", False),
        ("f()", "g()", False),
        ("cmd|cmd --a VALUE|cmd needs --a", "cmd|cmd --a VALUE", True),
        ("cmd|cmd --a VALUE", "cmd|cmd --a", False),
        ("cmd", "cmd|cmd --a VALUE|cmd needs --a", False),
    ],
)
def test_only_a_change_that_breaks_a_caller_is_refused(released, now, holds):
    assert (not list(surface.broken(released.split("|"), set(now.split("|"))))) == holds
