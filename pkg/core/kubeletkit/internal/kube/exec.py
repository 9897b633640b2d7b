"""Credential plugins: the programs that a kubeconfig's `exec` names.

A plugin is run for the first request. Its answer serves until it expires or meets a 401. Requests
that need a new one at the same time share a single run.
"""

import asyncio
import contextlib
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from subprocess import DEVNULL

from kubeletkit.internal.documents import Fields, parse_documents
from kubeletkit.internal.kube.credentials import Headers, Identity, Tls, bearer
from kubeletkit.internal.model import Json
from kubeletkit.internal.text import printable

_V1 = "client.authentication.k8s.io/v1"
_V1BETA1 = "client.authentication.k8s.io/v1beta1"
_UNATTENDED_SECONDS = 300  # Long enough for a login in a browser.


class ExecPlugin:
    """`command` is resolved already. `cluster` is what `provideClusterInfo` hands over."""

    def __init__(
        self, config: Fields, command: str, cluster: Json, tls: Tls, headers: Headers
    ) -> None:
        self._version = config.choice("apiVersion", (_V1, _V1BETA1))
        modes = ("Never", "IfAvailable", "Always")
        if self._version == _V1BETA1 and not config.text("interactiveMode", ""):
            mode = "IfAvailable"
        else:
            mode = config.choice("interactiveMode", modes)
        self._interactive = mode != "Never" and os.isatty(0)
        if mode == "Always" and not self._interactive:
            raise config.error("interactiveMode", "is Always, but standard input is not a terminal")
        # Found on our own PATH, as by kubectl, even if `env` gives the plugin another.
        if not (program := shutil.which(command)):
            hint = printable(config.text("installHint", ""), keep="\n")
            raise config.error("command", f"executable {command} not found\n\n{hint}".strip())
        self._argv = [program, *config.get("args", list[str], ())]
        spec: Json = {"interactive": self._interactive}
        if config.get("provideClusterInfo", bool, False):
            spec["cluster"] = cluster
        request = {"kind": "ExecCredential", "apiVersion": self._version, "spec": spec}
        self._env = {each.text("name"): each.text("value", "") for each in config.sections("env")}
        self._env["KUBERNETES_EXEC_INFO"] = json.dumps(request, separators=(",", ":"), default=str)
        self._tls = tls
        self._headers = headers
        self._lock = asyncio.Lock()
        self._identity: Identity | None = None
        self._expiry: datetime | None = None

    async def identify(self, rejected: Identity | None) -> Identity:
        async with self._lock:
            expired = self._expiry is not None and self._expiry <= datetime.now(UTC)
            if self._identity is None or self._identity is rejected or expired:
                self._identity = None
                output = await _run(self._argv, {**os.environ, **self._env}, self._interactive)
                self._identity, self._expiry = self._read(output)
            return self._identity

    def _read(self, output: bytes) -> tuple[Identity, datetime | None]:
        source = f"the output of exec plugin {self._argv[0]}"
        document = next(iter(parse_documents(output, source)), None)
        if not isinstance(document, dict):  # It may be a bare token, so it is not quoted.
            raise ValueError(f"{source} is not an ExecCredential")
        answer = Fields(document, source)
        answer.choice("apiVersion", [self._version])
        answer.choice("kind", ["ExecCredential"], None)
        status = answer.section("status")
        token, certificate, key = (
            status.text(name, "") for name in ("token", "clientCertificateData", "clientKeyData")
        )
        if bool(certificate) != bool(key):
            raise ValueError("exec plugin returned only certificate or key, not both")
        if not token and not certificate:
            raise ValueError("exec plugin didn't return a token or cert/key pair")
        tls = self._tls.presenting(certificate.encode(), key.encode())
        identity = Identity(tls, bearer(token) + self._headers)
        return identity, status.parsed("expirationTimestamp", _expiry, None)


def _expiry(text: str) -> datetime | None:
    moment = datetime.fromisoformat(text)
    if moment.tzinfo is None:
        raise ValueError(f"{text} has no time zone")
    return moment if moment.year > 1 else None  # Go writes "never" as the year 1.


class _Output(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.data = b""
        self.ended = asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.data += data

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended.set()


async def _run(argv: Sequence[str], env: Mapping[str, str], interactive: bool) -> bytes:
    """The program's output. It keeps our standard error, where it prompts and explains."""
    # Unlike a `Process`, a transport can be closed while a child of the plugin holds the pipe.
    process, output = await asyncio.get_running_loop().subprocess_exec(
        _Output, *argv, env=env, stdin=None if interactive else DEVNULL, stderr=None
    )
    try:
        with contextlib.closing(process):
            async with asyncio.timeout(None if interactive else _UNATTENDED_SECONDS):
                await output.ended.wait()
    except TimeoutError:
        raise OSError(f"exec: executable {argv[0]} ran for over {_UNATTENDED_SECONDS} s") from None
    finally:
        await output.ended.wait()
    if code := process.get_returncode():
        raise OSError(f"exec: executable {argv[0]} failed with exit code {code}")
    return output.data
