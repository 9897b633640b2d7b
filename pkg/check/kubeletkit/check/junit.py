"""Results as JUnit XML."""

from collections.abc import Sequence
from xml.etree import ElementTree

from kubeletkit.check.runner import Outcome, Result
from kubeletkit.internal.text import printable


def junit(suite: str, results: Sequence[Result]) -> bytes:
    """A warning is a test that passed, with its explanation as output."""
    outcomes = [result.outcome for result in results]
    root = ElementTree.Element("testsuites")
    cases = ElementTree.SubElement(
        root,
        "testsuite",
        name=suite,
        tests=str(len(results)),
        failures=str(outcomes.count(Outcome.FAIL)),
        errors="0",
        skipped=str(outcomes.count(Outcome.SKIP)),
        time=f"{sum(result.seconds for result in results):.3f}",
    )
    for result in results:
        name, seconds = f"{result.id}: {result.title}", f"{result.seconds:.3f}"
        case = ElementTree.SubElement(cases, "testcase", classname=suite, name=name, time=seconds)
        seen, explanation = printable(result.seen), "\n".join(map(printable, result.explanation()))
        if result.outcome is Outcome.FAIL:
            ElementTree.SubElement(case, "failure", message=seen).text = explanation
        elif result.outcome is Outcome.SKIP:
            ElementTree.SubElement(case, "skipped", message=seen)
        elif result.outcome is Outcome.WARN:
            ElementTree.SubElement(case, "system-out").text = f"Advice not followed.\n{explanation}"
        elif seen:
            ElementTree.SubElement(case, "system-out").text = seen
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))
