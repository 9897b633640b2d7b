"""The variables that tell a container where the Services are. No I/O."""

from collections.abc import Iterable, Iterator

from kubeletkit.internal.model import Json, name, namespace


def service_links(pod: Json, services: Iterable[Json]) -> dict[str, str]:
    """For the API server's Service, and with `enableServiceLinks` those of the pod's namespace."""
    shown: dict[str, Json] = {}
    for service in services:
        if service["spec"].get("clusterIP", "") in ("", "None"):
            continue
        if (namespace(service), name(service)) == ("default", "kubernetes"):
            shown.setdefault(name(service), service)
        elif namespace(service) == namespace(pod) and pod["spec"].get("enableServiceLinks", True):
            shown[name(service)] = service
    return {
        f"{prefix}_{key}".upper().replace("-", "_"): str(value)
        for prefix, service in shown.items()
        for key, value in _variables(service["spec"]["clusterIP"], service["spec"]["ports"])
    }


def _variables(ip: str, ports: list[Json]) -> Iterator[tuple[str, object]]:
    yield "SERVICE_HOST", ip
    yield "SERVICE_PORT", ports[0]["port"]
    for port in ports:
        number, protocol = port["port"], port.get("protocol", "TCP").lower()
        if port.get("name"):
            yield f"SERVICE_PORT_{port['name']}", number
        # The rest are those of Docker's links.
        link = f"{protocol}://[{ip}]:{number}" if ":" in ip else f"{protocol}://{ip}:{number}"
        if port is ports[0]:
            yield "PORT", link
        for suffix, value in (("", link), ("_PROTO", protocol), ("_PORT", number), ("_ADDR", ip)):
            yield f"PORT_{number}_{protocol}{suffix}", value
