"""An API server with one pod, and a proxy before it. Both note what arrives."""

import asyncio
import contextlib
import ipaddress
import ssl
from datetime import UTC, datetime

from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PODS = {"name": "pods", "namespaced": True, "kind": "Pod", "verbs": ["get"]}
DISCOVERY = {
    "/api": {"kind": "APIVersions", "versions": ["v1"]},
    "/apis": {"kind": "APIGroupList", "apiVersion": "v1", "groups": []},
    "/api/v1": {"kind": "APIResourceList", "groupVersion": "v1", "resources": [PODS]},
}
POD = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web", "uid": "u"}}


class Certificate:
    """An authority if it has no issuer. `crt` and `key` are PEM."""

    def __init__(self, name, issuer=None):
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name.from_rfc4514_string(f"CN={name}")
        signer = issuer or self
        start, end = (datetime(year, 1, 1, tzinfo=UTC) for year in (2020, 2120))
        hosts = [x509.DNSName("api.test"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
        made = (
            x509.CertificateBuilder(signer._name, self._name, self._key.public_key(), 1, start, end)
            .add_extension(x509.BasicConstraints(issuer is None, None), critical=True)
            .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
            .sign(signer._key, hashes.SHA256())
        )
        pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
        self.crt = made.public_bytes(pem).decode()
        self.key = self._key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain).decode()


CA = Certificate("ca")
SERVER = Certificate("server", CA)


class RecordingServer:
    """`arrived` describes the last request for the pod that was answered with it.

    The token `stale` gets a 401, `hasty` gets one 429, and paths below /old are redirected.
    """

    def __init__(self):
        self.ports = {}
        self.reset()

    def reset(self):
        self.arrived = None
        self._connection = {}
        self._throttled = False

    @contextlib.asynccontextmanager
    async def serving(self, folder):
        (folder / "server.pem").write_text(SERVER.crt + SERVER.key)
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cadata=CA.crt)
        tls.load_cert_chain(folder / "server.pem")
        tls.verify_mode = ssl.CERT_OPTIONAL
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        tls.sni_callback = lambda _, name, __: self._connection.update(sni=name)
        runner = web.ServerRunner(web.Server(self._handle, access_log=None))
        await runner.setup()
        self._tunnels = []
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(runner.cleanup)
            for name, context in (("https", tls), ("http", None)):
                await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start()
                self.ports[name] = runner.addresses[-1][1]
                proxy = await asyncio.start_server(self._proxy, "127.0.0.1", 0, ssl=context)
                stack.callback(proxy.close)
                self.ports[f"{name}_proxy"] = proxy.sockets[0].getsockname()[1]
            yield self
        await asyncio.gather(*self._tunnels)

    async def _handle(self, request):
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        path = request.path.removeprefix("/prefix")
        if path.startswith("/old/"):
            return web.Response(status=307, headers={"Location": path.removeprefix("/old")})
        if token == "stale":
            return web.json_response({}, status=401)
        if not path.endswith("/pods/web"):
            return web.json_response(DISCOVERY.get(path), status=200 if path in DISCOVERY else 404)
        if token == "hasty" and not self._throttled:
            self._throttled = True
            return web.json_response({}, status=429, headers={"Retry-After": "1"})
        peer = request.get_extra_info("peercert")
        arrived = {
            **self._connection,
            "path": request.path,
            "certificate": peer and peer["subject"][0][0][1],
            **{
                name.lower(): ", ".join(request.headers.getall(name))
                for name in request.headers
                if name.lower().startswith(("authorization", "impersonate-"))
            },
        }
        self.arrived = {key: value for key, value in arrived.items() if value}
        return web.json_response(POD)

    async def _proxy(self, reader, writer):
        """Leads to our own server, whichever one is asked for."""
        self._tunnels.append(asyncio.current_task())
        head = await reader.readuntil(b"\r\n\r\n")
        first, *lines = head.decode().splitlines()
        headers = dict(line.split(": ", 1) for line in lines if line)
        self._connection["proxy"] = headers.get("Proxy-Authorization", "anonymous")
        tunnel = first.startswith("CONNECT")
        port = self.ports["https" if tunnel else "http"]
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", port)
        if tunnel:
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            server_writer.write(head)
        await asyncio.gather(_copy(reader, server_writer), _copy(server_reader, writer))


async def _copy(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
