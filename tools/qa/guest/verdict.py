"""Judges a run in the guest, which has all that a case needs: only a whole pass will do."""

from xml.etree import ElementTree


def shortfalls(status: int, junit: str | None) -> list[str]:
    """What kept a run with this exit status and JUnit report from passing. Empty if it passed."""
    try:
        cases = list(ElementTree.fromstring(junit or "").iter("testcase"))
    except ElementTree.ParseError:
        cases = []
    found = [
        f"{case.get('name', 'a case').partition(' ')[0]} {fault}"
        for case in cases
        if (fault := _fault(case))
    ]
    if not cases:
        found.append("no case ran")
    return found or ([f"it exited with status {status}"] if status else [])


def _fault(case: ElementTree.Element) -> str | None:
    if case.find("failure") is not None or case.find("error") is not None:
        return "failed"
    if case.find("properties/property[@name='partly skipped']") is not None:
        return "was partly skipped"
    if (skipped := case.find("skipped")) is not None:
        # A kubelet's known fault is not about cgroups, and the case has shown that it occurs.
        return None if skipped.get("type") == "pytest.xfail" else "was skipped"
    return None
