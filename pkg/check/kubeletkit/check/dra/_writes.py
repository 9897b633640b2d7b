"""Records what the driver sends to the API server, which may store less of it, or nothing.

A mutating webhook is the one place where an object can be seen before the server drops fields or
refuses it, in whichever version and encoding the driver speaks. This one changes nothing. What the
server made of a write is found by sending it again as a dry run.
"""

import base64
import contextlib
import datetime
import ipaddress
import socket
import ssl
import tempfile
from collections import deque
from collections.abc import Callable
from typing import Self

from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from kubeletkit.check.host import NODE_NAME
from kubeletkit.core import KubeletKitError
from kubeletkit.dra.protocol import RESOURCE_API
from kubeletkit.internal.kube import Client, resource_api, url
from kubeletkit.internal.model import Json, uid
from kubeletkit.internal.tasks import Backoff

_OURS = "kubeletkit-check"
_ADMISSION = "admissionregistration.k8s.io/v1"
_CONFIGURATION = url("mutatingwebhookconfigurations", name=_OURS, api=_ADMISSION)
_LOOPBACK = "127.0.0.1"
_KEPT = 256
_TRIES = 200


class Writes:
    """Only the newest writes are kept, since a driver may send without end."""

    def __init__(self, client: Client, on_change: Callable[[], None]) -> None:
        self.slices: deque[Json] = deque(maxlen=_KEPT)
        """The `spec` of each slice that was created or updated."""
        self.trials: deque[Json] = deque(maxlen=_KEPT)
        """The same for dry runs, with which a careful driver asks what the server keeps."""
        self.statuses: deque[tuple[str, list[Json]]] = deque(maxlen=_KEPT)
        """A claim's UID and its new `status.devices`, for each write that would change them."""
        self._client = client
        self._on_change = on_change
        self._called = False

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as stack:
            application = web.Application(client_max_size=8 << 20)
            application.router.add_post("/", self._review)
            runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            listener = socket.create_server((_LOOPBACK, 0))  # The site closes it.
            tls, certificate = _self_signed()
            await web.SockSite(runner, listener, ssl_context=tls).start()
            body = _configuration(listener.getsockname()[1], certificate)
            await self._client.patch(_CONFIGURATION, body, "apply", fieldManager=_OURS)
            stack.push_async_callback(self._client.delete, _CONFIGURATION)
            await self._await_first_call()
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def replay(self, spec: Json) -> Json:
        """The `spec` that the server stores for this one. Raises ApiError if it refuses."""
        body = {"metadata": {"name": _OURS}, "spec": spec}
        path = url("resourceslices", api=RESOURCE_API)
        stored: Json = (await self._client.create(path, body, dryRun="All"))["spec"]
        return stored

    async def _await_first_call(self) -> None:
        """The server takes a moment to heed a new webhook."""
        pool = {"name": _OURS, "resourceSliceCount": 1}
        backoff = Backoff(0.01, 0.2)
        for _ in range(_TRIES):
            await self.replay({"driver": _OURS, "nodeName": NODE_NAME, "pool": pool})
            if self._called:
                return
            await backoff.sleep()
        raise KubeletKitError("the API server does not call the checks' webhook on loopback")

    async def _review(self, call: web.Request) -> web.Response:
        review = await call.json()
        request, self._called = review.pop("request"), True
        version, resource = request["resource"]["version"], request["resource"]["resource"]
        sent = resource_api.to_v1(version, resource, request["object"])
        if resource == "resourceslices":
            if request.get("name") != _OURS:
                (self.trials if request["dryRun"] else self.slices).append(sent["spec"])
        elif not request["dryRun"] and _statuses(sent) != _statuses(request["oldObject"]):
            self.statuses.append((uid(request["oldObject"]), _statuses(sent)))
        self._on_change()
        return web.json_response(review | {"response": {"uid": request["uid"], "allowed": True}})


def _statuses(claim: Json) -> list[Json]:
    return claim["status"].get("devices") or []


def _configuration(port: int, certificate: bytes) -> Json:
    rule = {
        "apiGroups": ["resource.k8s.io"],
        "apiVersions": ["*"],
        "resources": ["resourceslices", "resourceclaims/status"],
        "operations": ["CREATE", "UPDATE"],
    }
    webhook = {
        "name": "check.kubeletkit.dev",
        "clientConfig": {
            "url": f"https://{_LOOPBACK}:{port}/",
            "caBundle": base64.b64encode(certificate).decode(),
        },
        "rules": [rule],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "failurePolicy": "Ignore",
    }
    return {
        "apiVersion": _ADMISSION,
        "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": _OURS},
        "webhooks": [webhook],
    }


def _self_signed() -> tuple[ssl.SSLContext, bytes]:
    """A server's context for loopback, and the certificate that a client must trust."""
    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    name = x509.Name.from_rfc4514_string(f"CN={_OURS}")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    address = x509.IPAddress(ipaddress.ip_address(_LOOPBACK))
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([address]), critical=False)
        .sign(key, hashes.SHA256())
        .public_bytes(pem)
    )
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(secret + certificate)
        tls.load_cert_chain(file.name)
    return tls, certificate
