"""An allocated claim whose devices must report a condition before the pod is bound."""

from kubeletkit.explain._findings import Cause, Finding, some
from kubeletkit.explain._snapshot import condition, status
from kubeletkit.internal.model import Json, name


def results(claim: Json) -> list[Json]:
    allocation = status(claim).get("allocation") or {}
    return list((allocation.get("devices") or {}).get("results") or ())


def device_name(result: Json) -> str:
    return "/".join(result[key] for key in ("driver", "pool", "device"))


def binding(claim: Json) -> Finding | None:
    reports = {device_name(each): each for each in status(claim).get("devices") or ()}
    waiting: dict[str, list[str]] = {}
    for result in results(claim):
        device = device_name(result)
        report = reports.get(device, {})
        for kind in result.get("bindingFailureConditions") or ():
            if (found := condition(report, kind)).get("status") == "True":
                summary = f"{device} of claim {name(claim)} reports the binding failure {kind}"
                fix = "see the log of the driver's controller; the scheduler will allocate again"
                return Finding(Cause.BINDING, summary, fix=fix).noting(found.get("message", ""))
        for kind in result.get("bindingConditions") or ():
            if (found := condition(report, kind)).get("status") != "True":
                state = (
                    f"is {found['status']}: {found.get('message')}" if found else "is not reported"
                )
                waiting.setdefault(kind, []).append(f"{device}: {kind} {state}")
    if not waiting:
        return None
    since = status(claim)["allocation"].get("allocationTimestamp")
    return Finding(
        Cause.BINDING,
        f"claim {name(claim)} is allocated, and waits for the binding condition {some(waiting)}",
        [some(lines, 2, "; ") for lines in waiting.values()],
        "the driver's controller sets it: see that it runs, and its log",
    ).noting(since and f"allocated at {since}; the scheduler waits 10 minutes by default")
