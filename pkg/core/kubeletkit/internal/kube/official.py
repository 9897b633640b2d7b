"""The credentials of a client from the `kubernetes` package: what it would send, we send."""

import asyncio
import inspect
import ssl
import urllib.request
from pathlib import Path
from typing import Any

from yarl import URL

from kubeletkit.core import UsageError
from kubeletkit.internal.documents import Fields
from kubeletkit.internal.kube.credentials import Credentials, Identity, Pem, Tls
from kubeletkit.internal.kube.proxy import checked_proxy
from kubeletkit.internal.kube.resolve import impersonation

# Arguments for the async client's own session that decide who it is, or which way it goes.
_SESSION_ONLY = {"auth", "connector", "cookie_jar", "cookies", "middlewares", "proxy", "proxy_auth"}


def from_official(api: Any) -> Credentials:
    """`api` is an `ApiClient` or an API class, blocking or async."""
    try:
        return _credentials(getattr(api, "api_client", api))
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot use the official client's configuration: {error}") from error


def _credentials(client: Any) -> Credentials:
    config = client.configuration
    is_async = inspect.iscoroutinefunction(config.get_api_key_with_prefix)
    session = getattr(config, "client_session_kwargs", None) or {}
    if refused := sorted(_SESSION_ONLY.intersection(session)):
        raise ValueError(f"client_session_kwargs: {', '.join(refused)} is not supported")
    hostname = getattr(config, "assert_hostname", None)
    tls = Tls(_authority(config), verify=config.verify_ssl, check_hostname=hostname is not False)
    lock = asyncio.Lock()
    loader = _loader(config)
    acting_as = impersonation(Fields(loader._user.value, "the kubeconfig's user")) if loader else ()

    def key_pair() -> tuple[Pem, Pem]:
        if not config.cert_file:
            return b"", b""
        return Path(config.cert_file), Path(config.key_file or config.cert_file)

    async def api_key() -> Any:
        ask = config.get_api_key_with_prefix
        if is_async:
            return await ask("BearerToken", alias="authorization")
        # The refresh hook may run a program.
        return await asyncio.to_thread(ask, "BearerToken", alias="authorization")

    async def identify(rejected: Identity | None) -> Identity:
        try:
            async with lock:
                authorization = await api_key()
                if loader and rejected and ("Authorization", authorization) in rejected.headers:
                    await asyncio.to_thread(loader._load_authentication)
                    authorization = await api_key()
        except Exception as error:
            raise ValueError(f"refresh_api_key_hook raised {error!r}") from error
        given = {**dict(session.get("headers") or {}), **getattr(client, "default_headers", {})}
        headers = {name.title(): str(value) for name, value in given.items()}
        if cookie := getattr(client, "cookie", None):
            headers["Cookie"] = cookie
        if authorization:
            headers["Authorization"] = authorization
        # The caller's own choice of user stands, as `kubectl --as` does.
        dropped = () if headers.get("Impersonate-User") else acting_as
        return Identity(tls.following(*key_pair()), (*headers.items(), *dropped))

    proxy = _proxy(config, trust_env=is_async and session.get("trust_env", True))
    if proxy and proxy.startswith("https:") and getattr(config, "proxy_ssl_context", None):
        raise ValueError("proxy_ssl_context is not supported")
    return Credentials(
        config.host,
        tls.presenting(*key_pair()),
        identify,
        server_name=hostname if isinstance(hostname, str) else config.tls_server_name,
        proxy=checked_proxy(proxy, "proxy") if proxy else None,
        proxy_headers=getattr(config, "proxy_headers", None),
    )


def _loader(config: Any) -> Any:
    """The kubeconfig loader that gave `config` its token, or None.

    It drops `as` and ignores a 401. Its refresh hook is the only way back to what it read.
    """
    hook = config.refresh_api_key_hook
    owner = inspect.getclosurevars(hook).nonlocals.get("self") if inspect.isfunction(hook) else None
    return owner if getattr(owner, "_user", None) and hasattr(owner, "load_and_set") else None


def _authority(config: Any) -> bytes:
    data = getattr(config, "ca_cert_data", None) or ""
    pem = data if isinstance(data, str) else ssl.DER_cert_to_PEM_cert(data)
    file = Path(config.ssl_ca_cert).read_bytes() if config.ssl_ca_cert else b""
    return b"\n".join(filter(None, [file, pem.encode()]))


def _proxy(config: Any, *, trust_env: bool) -> str | None:
    """The blocking client has read the environment already; the async one leaves it to aiohttp."""
    if config.proxy:
        from kubernetes.client.rest import should_bypass_proxies

        bypass: Any = should_bypass_proxies
        return None if bypass(config.host, getattr(config, "no_proxy", "") or "") else config.proxy
    server = URL(config.host)
    if trust_env and not urllib.request.proxy_bypass(server.host or ""):
        return urllib.request.getproxies().get(server.scheme)
    return None
