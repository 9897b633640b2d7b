"""The credentials that kubectl would use: those of a kubeconfig's context, or else the pod's."""

import base64
import contextlib
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from urllib.parse import quote

from yarl import URL

from kubeletkit.core import StrPath, UsageError
from kubeletkit.internal.documents import Fields
from kubeletkit.internal.kube.credentials import (
    Credentials,
    Headers,
    Identify,
    Identity,
    Pem,
    Tls,
    basic,
    bearer,
    read,
    read_token,
)
from kubeletkit.internal.kube.exec import ExecPlugin
from kubeletkit.internal.kube.kubeconfig import Entry, Kubeconfig, load_kubeconfig
from kubeletkit.internal.kube.oidc import Oidc
from kubeletkit.internal.kube.proxy import checked_proxy, proxy_from_environment
from kubeletkit.internal.model import Json

log = logging.getLogger(__name__)

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_NOBODY = Entry(Fields(None, ""), Path())


def find_credentials(kubeconfig: StrPath | None, context: str | None) -> Credentials:
    """Raises `UsageError` for whatever we cannot do as kubectl would."""
    environ, source = os.environ, "the kubeconfig"
    try:
        config = load_kubeconfig(kubeconfig, environ)
        if name := context or config.current_context:
            source = f"context {name!r} of {config}"
            return _from_context(config, name, environ)
        if not kubeconfig and environ.get("KUBERNETES_SERVICE_HOST"):
            source = "the pod's service account"
            return _in_cluster(environ)
    except UsageError:
        raise
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot use {source}: {error}") from error
    if any(file.exists() for file in config.files):
        raise UsageError(f"current-context is not set in {config}: set it, or name a context")
    master = " (KUBERNETES_MASTER is not supported)" if environ.get("KUBERNETES_MASTER") else ""
    raise UsageError(
        f"no cluster is configured, as {config} does not exist: "
        f"set KUBECONFIG or pass a kubeconfig file{master}"
    )


def _in_cluster(environ: Mapping[str, str]) -> Credentials:
    host, port = environ["KUBERNETES_SERVICE_HOST"], environ.get("KUBERNETES_SERVICE_PORT") or "443"
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    tls = Tls((SERVICE_ACCOUNT / "ca.crt").read_bytes())
    return Credentials(
        server,
        tls.presenting(),
        _rereading(tls, b"", b"", lambda: bearer(read_token(SERVICE_ACCOUNT / "token"))),
        _pod_namespace(environ),
        proxy=proxy_from_environment(URL(server), environ),
    )


def _pod_namespace(environ: Mapping[str, str]) -> str:
    namespace = environ.get("POD_NAMESPACE")
    with contextlib.suppress(OSError):
        namespace = namespace or (SERVICE_ACCOUNT / "namespace").read_text().strip()
    return namespace or "default"


def _from_context(config: Kubeconfig, name: str, environ: Mapping[str, str]) -> Credentials:
    context = config.entry("context", name).fields
    cluster = config.entry("cluster", context.text("cluster", ""))
    server = cluster.fields.parsed("server", _server)
    secure = server.scheme == "https"
    user_name = context.text("user", "")
    anonymous = ("user", user_name) not in config.entries and not (user_name and secure)
    user = _NOBODY if anonymous else config.entry("user", user_name)
    headers = impersonation(user.fields)
    if not secure:
        if unsent := [key for key in user.fields if not key.startswith(("as", "extensions"))]:
            log.warning("as with kubectl, %s is not used over http://", ", ".join(unsent))
        user = _NOBODY

    authority = read(cluster.pem("certificate-authority"))
    insecure = cluster.fields.get("insecure-skip-tls-verify", bool, False)
    if authority and insecure and secure:
        raise cluster.fields.error(
            "insecure-skip-tls-verify", "is not allowed together with a certificate-authority"
        )
    tls = Tls(authority, verify=not insecure)
    if "auth-provider" in user.fields:
        if (provider := user.fields.section("auth-provider").text("name", "")) != "oidc":
            raise user.fields.error("auth-provider", f"{provider!r} is not supported; use exec")
        if "exec" in user.fields:
            raise user.fields.error("auth-provider", "cannot be provided in combination with exec")
    certificate, key = _key_pair(user)
    authorization = _authorization(user, server)
    # A plugin is the last resort: with any other credentials, kubectl does not run it.
    if "exec" in user.fields and not (certificate or authorization()):
        plugin = user.fields.section("exec")
        command = plugin.text("command")
        command = str(user.path(command)) if os.sep in command else command
        info = _cluster_info(cluster.fields, authority)
        identify: Identify = ExecPlugin(plugin, command, info, tls, headers).identify
    elif "auth-provider" in user.fields and not authorization():
        identify = Oidc(user, user_name, tls.presenting(certificate, key), headers).identify
    else:
        identify = _rereading(tls, certificate, key, lambda: authorization() + headers)
    first = Identity(tls.presenting(certificate, key), authorization() + headers)

    in_pod = environ.get("KUBERNETES_SERVICE_HOST") and (SERVICE_ACCOUNT / "token").is_file()
    proxy = cluster.fields.text("proxy-url", "")
    return Credentials(
        str(server.with_user(None)),
        first.tls,
        identify,
        context.text("namespace", "") or (_pod_namespace(environ) if in_pod else "default"),
        cluster.fields.text("tls-server-name", "") or None,
        checked_proxy(proxy, "proxy-url") if proxy else proxy_from_environment(server, environ),
    )


def _server(text: str) -> URL:
    server = URL(text if "://" in text else f"http://{text}")
    if server.scheme not in ("http", "https") or not server.host:
        raise ValueError("expected an https:// or http:// address")
    return server.with_query(None).with_fragment(None)


def _rereading(tls: Tls, certificate: Pem, key: Pem, headers: Callable[[], Headers]) -> Identify:
    async def identify(_rejected: Identity | None) -> Identity:
        return Identity(tls.following(certificate, key), headers())

    return identify


def _key_pair(user: Entry) -> tuple[Pem, Pem]:
    if not (certificate := user.pem("client-certificate")):
        return b"", b""
    if not (key := user.pem("client-key")):
        raise user.fields.error("client-key", "must be specified with a client-certificate")
    return certificate, key


def _authorization(user: Entry, server: URL) -> Callable[[], Headers]:
    token, file, username, password = (
        user.fields.text(key, "") for key in ("token", "tokenFile", "username", "password")
    )
    if (token or file) and (username or password):
        raise user.fields.error("username", "a token and a password may not both be given")
    if password and not username:
        raise user.fields.error("username", "is required with a password")
    path = user.path(file)

    def authorization() -> Headers:
        if server.user:
            return basic(server.user, server.password or "")
        if username:
            return basic(username, password)
        try:
            return bearer(read_token(path) if file else token)
        except (OSError, ValueError):
            if token:
                return bearer(token)
            raise

    try:
        authorization()
    except (OSError, ValueError) as error:
        raise user.fields.error("tokenFile", error) from error
    return authorization


def impersonation(user: Fields) -> Headers:
    headers = [("Impersonate-Group", group) for group in user.get("as-groups", list[str], ())]
    if uid := user.text("as-uid", ""):
        headers.append(("Impersonate-Uid", uid))
    extra = user.section("as-user-extra")
    for key in extra:
        # What a header's name cannot hold is percent-encoded.
        name = "Impersonate-Extra-" + quote(key, safe="!#$&'*+^`|")
        headers += [(name, value) for value in extra.get(key, list[str], ())]
    if name := user.text("as", ""):
        return (("Impersonate-User", name), *headers)
    if headers:
        raise user.error("as", "is required with as-uid, as-groups or as-user-extra")
    return ()


def _cluster_info(cluster: Fields, authority: bytes) -> Json:
    info: Json = {
        **{key: cluster.text(key, "") for key in ("server", "tls-server-name", "proxy-url")},
        "certificate-authority-data": base64.b64encode(authority).decode(),
        "insecure-skip-tls-verify": cluster.get("insecure-skip-tls-verify", bool, False),
        "disable-compression": cluster.get("disable-compression", bool, False),
    }
    extensions = {each.text("name", ""): each.raw for each in cluster.sections("extensions")}
    config = extensions.get("client.authentication.k8s.io/exec", {}).get("extension")
    return {**{key: value for key, value in info.items() if value}, "config": config}
