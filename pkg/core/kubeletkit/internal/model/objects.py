"""Accessors for API objects. They stay JSON, so that fields we do not know survive."""

from typing import Any

Json = dict[str, Any]


def uid(obj: Json) -> str:
    return str(obj["metadata"]["uid"])


def name(obj: Json) -> str:
    return str(obj["metadata"]["name"])


def namespace(obj: Json) -> str:
    return str(obj["metadata"].get("namespace", "default"))


def init_containers(pod: Json) -> list[Json]:
    """Ordinary init containers and sidecars, in the order they start."""
    return list(pod["spec"].get("initContainers") or ())


def app_containers(pod: Json) -> list[Json]:
    return list(pod["spec"].get("containers") or ())


def all_containers(pod: Json) -> list[Json]:
    """Init containers, then app containers: the order of admission."""
    return init_containers(pod) + app_containers(pod)


def is_sidecar(init_container: Json) -> bool:
    return init_container.get("restartPolicy") == "Always"


def is_finished(pod: Json) -> bool:
    """Whether the pod has ended for good, and so holds no resources."""
    return (pod.get("status") or {}).get("phase") in ("Succeeded", "Failed")
