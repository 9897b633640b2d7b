"""The soak's judge of who owns a device."""

import pytest

from tools.qa.soak.owners import HookRecords, clashes


@pytest.mark.parametrize(
    ("first", "second", "clash"),
    [
        ("plain1", "plain1", True),
        ("plain1", "plain10", False),
        ("card-a", "card-a-1", True),
        ("card-a-0", "card-a", True),
        ("card-a-0", "card-a-1", False),
        ("card-a", "card-b-0", False),
    ],
)
def test_a_device_clashes_with_itself_and_a_card_with_its_halves(first, second, clash):
    assert bool(clashes({"one": [first], "two": [second]})) == clash


def records(*lines):
    """Each line is an event, a claim and its device."""
    return [
        {"event": event, "name": claim, "uid": "u", "devices": [device]}
        for event, claim, device in map(str.split, lines)
    ]


def test_a_device_passes_on_once_unprepare_has_returned():
    hooks = HookRecords()
    hooks.check(records("prepare a card", "unprepare a card", "unprepare a card"))
    hooks.check(records("unprepared a card", "prepare b card-0"))
    assert hooks.held == {"b (u)": ["card-0"]}


@pytest.mark.parametrize(
    "lines",
    [
        ["prepare a card", "prepare b card-0"],
        ["prepare a card", "unprepare a card", "prepare b card"],
        ["prepare b card", "unprepare a card-0"],
    ],
)
def test_a_hook_for_what_another_claim_holds_fails_the_soak(lines):
    with pytest.raises(AssertionError, match=r"has card.* and .* has card"):
        HookRecords().check(records(*lines))


def test_a_claim_must_be_unprepared_before_it_gets_another_device():
    with pytest.raises(AssertionError, match="but the claim has"):
        HookRecords().check(records("prepare a plain1", "prepare a plain2"))


def test_unprepare_under_a_running_container_fails_the_soak():
    (record,) = records("unprepare a card")
    with pytest.raises(AssertionError, match="under a running container"):
        HookRecords().check([record | {"in_use": True}])
