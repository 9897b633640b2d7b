"""Where the API server is, and how we prove who we are.

The official client resolves credentials: it knows merged files, exec plugins and OIDC. But it
takes over a second and 20 MB to import, so the two cases that nodes and plugins meet at every
start, a plain kubeconfig and a service account, are read here.
"""

import base64
import inspect
import os
import ssl
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kubeletkit.core._documents import load_document
from kubeletkit.core._errors import KubeletKitError, UsageError
from kubeletkit.core._model import Json
from kubeletkit.core._paths import StrPath

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_PLAIN_CLUSTER = {"server", "certificate-authority", "certificate-authority-data"}
_PLAIN_USER = {
    "token",
    "client-certificate",
    "client-certificate-data",
    "client-key",
    "client-key-data",
}


@dataclass(frozen=True)
class Credentials:
    server: str
    tls: ssl.SSLContext
    authorization: Callable[[], Awaitable[str | None]]
    """The header's value. Asked before each request, since tokens expire."""
    namespace: str = "default"
    server_name: str | None = None
    proxy: str | None = None


async def find_credentials(kubeconfig: StrPath | None, context: str | None) -> Credentials:
    """Look where kubectl does: `kubeconfig`, `$KUBECONFIG`, the home folder, then the pod."""
    home = Path("~/.kube/config").expanduser()
    files = os.fspath(kubeconfig or os.environ.get("KUBECONFIG") or (home if home.exists() else ""))
    try:
        if not files:
            return _in_cluster()
        plain = _plain(Path(files), context) if os.pathsep not in files else None
        return plain or await _official(files, context)
    except KubeletKitError:
        raise
    except (OSError, ValueError) as error:
        source = files or "the pod's service account"
        raise UsageError(f"cannot use the credentials of {source}: {error}") from error


def from_configuration(configuration: Any, namespace: str = "default") -> Credentials:
    """The credentials in a `Configuration` of the official client, blocking or async."""
    tls = ssl.create_default_context(cafile=configuration.ssl_ca_cert)
    if configuration.cert_file:
        tls.load_cert_chain(configuration.cert_file, configuration.key_file)
    if not configuration.verify_ssl:
        tls.check_hostname = False
        tls.verify_mode = ssl.CERT_NONE
    # Many cluster CAs lack extensions that Python 3.13 began to insist on and kubectl does not.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT

    async def authorization() -> str | None:
        value = configuration.get_api_key_with_prefix("BearerToken", alias="authorization")
        header: str | None = await value if inspect.isawaitable(value) else value
        return header

    return Credentials(
        configuration.host,
        tls,
        authorization,
        namespace,
        configuration.tls_server_name,
        configuration.proxy,
    )


def _in_cluster() -> Credentials:
    host = os.environ.get("KUBERNETES_SERVICE_HOST")
    if not host:
        raise UsageError("no cluster is configured: set KUBECONFIG or pass a kubeconfig file")
    address = f"[{host}]" if ":" in host else host

    async def authorization() -> str:
        return f"Bearer {(_SERVICE_ACCOUNT / 'token').read_text().strip()}"

    return Credentials(
        f"https://{address}:{os.environ.get('KUBERNETES_SERVICE_PORT', '443')}",
        _trusting((_SERVICE_ACCOUNT / "ca.crt").read_bytes()),
        authorization,
        (_SERVICE_ACCOUNT / "namespace").read_text().strip(),
    )


def _plain(path: Path, context_name: str | None) -> Credentials | None:
    """Credentials from a file with only certificates or a token; None for any other file."""
    config = load_document(path)

    def entry(kind: str, name: object) -> Json:
        return next(dict(item[kind]) for item in config[kind + "s"] if item["name"] == name)

    try:
        context = entry("context", context_name or config["current-context"])
        cluster, user = entry("cluster", context["cluster"]), entry("user", context["user"])
        server = cluster["server"]
    except (LookupError, TypeError, StopIteration):
        return None
    if cluster.keys() - _PLAIN_CLUSTER or user.keys() - _PLAIN_USER:
        return None

    def pem(section: Json, key: str) -> bytes:
        if section.get(f"{key}-data"):
            return base64.b64decode(section[f"{key}-data"])
        return (path.parent / str(section[key])).read_bytes() if section.get(key) else b""

    tls = _trusting(pem(cluster, "certificate-authority"))
    if certificate := pem(user, "client-certificate"):
        # `ssl` reads a key only from a file.
        with tempfile.TemporaryDirectory() as private:
            chain = Path(private, "client.pem")
            chain.write_bytes(certificate + b"\n" + pem(user, "client-key"))
            tls.load_cert_chain(chain)

    async def authorization() -> str | None:
        return f"Bearer {user['token']}" if user.get("token") else None

    return Credentials(server, tls, authorization, context.get("namespace") or "default")


def _trusting(authority: bytes) -> ssl.SSLContext:
    tls = ssl.create_default_context(cadata=authority.decode() or None)
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return tls


async def _official(files: str, context: str | None) -> Credentials:
    import kubernetes.aio

    official: Any = kubernetes.aio
    configuration = official.client.Configuration()
    try:
        loader = await official.config.load_kube_config(
            files, context, configuration, persist_config=False
        )
        namespace = loader.current_context["context"].get("namespace") or "default"
    # A malformed file surfaces as whatever error its shape happens to provoke.
    except Exception as error:
        raise UsageError(f"cannot use the kubeconfig {files}: {error}") from error
    return from_configuration(configuration, namespace)
