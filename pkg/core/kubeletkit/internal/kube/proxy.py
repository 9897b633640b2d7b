"""Which proxy leads to the API server, by the rules of Go's HTTP client."""

import ipaddress
import re
from collections.abc import Mapping

from yarl import URL


def checked_proxy(address: str, source: str) -> str:
    """`address`, if we can use such a proxy. Errors leave it out, as it may hold a password."""
    try:
        proxy = URL(address)
    except ValueError:
        proxy = URL()
    if proxy.scheme.startswith("socks"):
        raise ValueError(f"{source}: {proxy.scheme} proxies are not supported; use an HTTP one")
    if proxy.scheme not in ("http", "https") or not proxy.host:
        raise ValueError(f"{source}: expected an http:// or https:// address")
    return address


def proxy_from_environment(server: URL, environ: Mapping[str, str]) -> str | None:
    def variable(name: str) -> str:
        return environ.get(name) or environ.get(name.lower(), "")

    name = f"{server.scheme.upper()}_PROXY"
    address = variable(name)
    if not address or _is_direct(server, variable("NO_PROXY")):
        return None
    return checked_proxy(address if "://" in address else f"http://{address}", name)


def _is_direct(server: URL, no_proxy: str) -> bool:
    host = server.raw_host or ""
    ip = _ip(host)
    if host == "localhost" or (ip and ip.is_loopback):
        return True
    return any(_matches(entry.strip(), host, server.port) for entry in no_proxy.lower().split(","))


def _matches(entry: str, host: str, port: int | None) -> bool:
    if entry == "*":
        return True
    if with_port := re.fullmatch(r"(?:\[(.+)\]|([^:]+)):([0-9]+)", entry):
        if int(with_port[3]) != port:
            return False
        entry = with_port[1] or with_port[2]
    if ip := _ip(host):
        try:
            return ip in ipaddress.ip_network(entry, strict=False)
        except ValueError:
            return False
    if entry.startswith((".", "*.")):
        return host.endswith(entry.removeprefix("*"))
    return bool(entry) and f".{host}".endswith(f".{entry}")


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
