"""The checks that any pod must pass, as far as a resize can break them, in the server's words."""

from collections.abc import Iterator

from kubeletkit.core import Quantity
from kubeletkit.internal import model
from kubeletkit.internal.model import Json
from kubeletkit.resize._decisions import restarts_on
from kubeletkit.resize._rules import Rules
from kubeletkit.resize._sizes import CONTAINER_LISTS, RESIZABLE, SIDES, amounts, runs_once


def spec_errors(old: Json, new: Json, rules: Rules) -> Iterator[str]:
    """Both pods are `as_stored`."""
    whose = "pod " if rules.has("ResizeChecksInitPolicy") else ""
    for key in reversed(CONTAINER_LISTS):
        for index, container in enumerate(new["spec"][key]):
            path = f"spec.{key}[{index}]"
            yield from _amount_errors(f"{path}.resources", container["resources"])
            if new["spec"].get("restartPolicy") == "Never" and restarts_on(container):
                yield (
                    f'{path}.resizePolicy: Invalid value: "RestartContainer": '
                    f"must be 'NotRequired' when {whose}`restartPolicy` is 'Never'"
                )
    if rules.has("ResizeChecksInitPolicy") and not any(_init_policy_errors(old)):
        yield from _init_policy_errors(new)
    if new["spec"]["resources"] is not None:
        yield from _pod_level_errors(new)


def _init_policy_errors(pod: Json) -> Iterator[str]:
    for index, container in enumerate(model.init_containers(pod)):
        for position, policy in enumerate(container["resizePolicy"]):
            if runs_once(pod, container) and policy.get("restartPolicy") == "RestartContainer":
                yield (
                    f"spec.initContainers[{index}].resizePolicy[{position}].restartPolicy: "
                    'Invalid value: "RestartContainer": '
                    "must not be set to 'RestartContainer' for non-sidecar initContainers"
                )


def _pod_level_errors(pod: Json) -> Iterator[str]:
    path, block = "spec.resources", pod["spec"]["resources"]
    if block.get("claims"):
        yield f"{path}.claims: Forbidden: claims may not be set for Resources at pod-level"
    for side in reversed(SIDES):
        for resource in amounts(block, side):
            if not model.fits_pod_level(resource):
                yield (
                    f'{path}.{side}[{resource}]: Unsupported value: "{resource}": '
                    'supported values: "cpu", "hugepages-", "memory"'
                )
    yield from _amount_errors(path, block)
    for side, of_container in (("requests", model.requests), ("limits", model.limits)):
        totals = model.aggregate(pod, of_container)
        for resource, amount in amounts(block, side).items():
            # The containers' limits on CPU and memory may add up to more than the pod's.
            checked = side == "requests" or resource.startswith("hugepages-")
            if checked and totals.get(resource, amount) > amount:
                yield (
                    f'{path}.{side}[{resource}]: Invalid value: "{amount}": must be greater than '
                    f"or equal to aggregate container {side} of {totals[resource]}"
                )
    ceilings = amounts(block, "limits")
    for index, container in enumerate(model.app_containers(pod)):
        for resource, limit in model.limits(container).items():
            if limit > ceilings.get(resource, limit):
                yield (
                    f'{path}.containers[{index}][{resource}].limits: Invalid value: "{limit}": '
                    f"must be less than or equal to pod limits of {ceilings[resource]}"
                )


def _amount_errors(path: str, block: Json) -> Iterator[str]:
    limits = amounts(block, "limits")
    for side in reversed(SIDES):
        for resource, amount in amounts(block, side).items():
            invalid = f'Invalid value: "{amount}": must be'
            extended = "/" in resource and "kubernetes.io/" not in resource
            if amount < Quantity(0):
                yield f"{path}.{side}[{resource}]: {invalid} greater than or equal to 0"
            if extended and amount.milli % 1000:
                yield f"{path}.{side}[{resource}]: {invalid} an integer"
            if side == "limits":
                continue
            limit = limits.get(resource)
            bound = f"{resource} limit of {limit}"
            exact = extended or resource.startswith("hugepages-")
            if limit is None:
                if exact:
                    yield (
                        f"{path}.limits: Required value: "
                        "Limit must be set for non overcommitable resources"
                    )
            elif exact and amount != limit:
                yield f"{path}.requests: {invalid} equal to {bound}"
            elif amount > limit:
                yield f"{path}.requests: {invalid} less than or equal to {bound}"
    named = {resource for side in SIDES for resource in amounts(block, side)}
    if named.isdisjoint(RESIZABLE) and any(r.startswith("hugepages-") for r in named):
        yield f"{path}: Forbidden: HugePages require cpu or memory"
