import contextlib
import ssl
import stat

import aiohttp
import pytest
from aiohttp import web

from kubeletkit.cluster._handle.pki import create
from kubeletkit.podgroups import server

from .fakes import killed_cluster


@pytest.fixture
def folder(short_tmp):
    setup = killed_cluster(short_tmp)
    create(setup)
    return setup.folder


def handshake(pki, server_name, client_name, host):
    """Runs mutual TLS in memory, as strictly as Python can, and returns the client's subject."""
    ends = []
    for protocol, name in (
        (ssl.PROTOCOL_TLS_CLIENT, client_name),
        (ssl.PROTOCOL_TLS_SERVER, server_name),
    ):
        context = ssl.SSLContext(protocol)
        context.verify_mode, context.verify_flags = ssl.CERT_REQUIRED, ssl.VERIFY_X509_STRICT
        context.load_verify_locations(pki / "ca.crt")
        context.load_cert_chain(pki / f"{name}.crt", pki / f"{name}.key")
        ends.append(context)
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = ends[0].wrap_bio(down, up, server_hostname=host)
    server = ends[1].wrap_bio(up, down, server_side=True)
    for end in (client, server, client, server):
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return dict(part[0] for part in server.getpeercert()["subject"])


@pytest.mark.parametrize("host", ["127.0.0.1", "10.96.0.1", "kubernetes.default.svc"])
def test_the_node_and_the_api_server_accept_each_other(folder, host):
    assert handshake(folder.pki, "apiserver", "node", host) == {
        "organizationName": "system:nodes",
        "commonName": "system:node:kubeletkit",
    }


@pytest.mark.parametrize("client", ["front-proxy-client", "extension"])
def test_a_certificate_for_another_purpose_is_no_client_identity(folder, client):
    with pytest.raises(ssl.SSLError):
        handshake(folder.pki, "apiserver", client, "127.0.0.1")


def test_credentials_are_private_and_the_authoritys_key_is_not_kept(folder):
    files = [folder.kubeconfig, *folder.pki.iterdir()]
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
    assert not (folder.pki / "ca.key").exists()


async def test_only_the_api_servers_certificate_is_served_by_the_podgroup_layer(
    folder, monkeypatch
):
    calls = []

    async def handle(request):
        calls.append(request)
        return web.Response()

    async def status(identity):
        tls = ssl.create_default_context(cafile=folder.pki / "ca.crt")
        if identity:
            tls.load_cert_chain(folder.pki / f"{identity}.crt", folder.pki / f"{identity}.key")
        async with (
            aiohttp.ClientSession(headers={"X-Remote-User": "kubeletkit-admin"}) as session,
            session.get(f"https://127.0.0.1:{port}/", ssl=tls) as answer,
        ):
            return answer.status

    async with server.serve(folder.pki, 0, [web.get("/", handle)]) as port:
        for identity in (None, "node", "admin"):
            with pytest.raises(aiohttp.ClientConnectionError):
                await status(identity)
        with monkeypatch.context() as changed:
            changed.setattr(server, "_CALLER", (("commonName", "another-proxy"),))
            assert await status("front-proxy-client") == 401
        assert not calls
        assert await status("front-proxy-client") == 200
