"""Renewing the ID token of the `oidc` auth-provider."""

import asyncio
import base64
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from kubeletkit.internal.kube import ApiError, Client
from kubeletkit.internal.kube.resolve import find_credentials

from .kubeconfigs import write_kubeconfig

OLD, NEW = (
    f"e30.{base64.urlsafe_b64encode(json.dumps({'exp': exp}).encode()).decode().rstrip('=')}.c2ln"
    for exp in (1, 4_000_000_000)
)


@pytest.fixture
async def issuer():
    """Takes the refresh token `first` once, from a client that names itself in the form."""
    unused = {"first"}

    async def handle(request):
        if request.method == "GET":
            return web.json_response({"token_endpoint": str(request.url.with_path("/token"))})
        form = await request.post()
        if form.get("client_id") != "c" or form["refresh_token"] not in unused:
            return web.Response(status=400)
        unused.clear()
        return web.json_response({"id_token": NEW, "refresh_token": "second"})

    async with RawTestServer(handle) as server:
        yield str(server.make_url("/"))


def write(folder, issuer, refresh):
    config = {"idp-issuer-url": issuer, "client-id": "c", "id-token": OLD, "refresh-token": refresh}
    user = {"auth-provider": {"name": "oidc", "config": config}}
    return write_kubeconfig(folder / "config", "https://127.0.0.1:0", user)


async def test_an_expired_token_is_renewed_once_and_saved_for_other_clients(issuer, tmp_path):
    path = write(tmp_path, issuer, "first")
    for credentials in [find_credentials(path, None) for _ in range(2)]:
        for identity in await asyncio.gather(*(credentials.identify(None) for _ in range(3))):
            assert identity.headers == (("Authorization", f"Bearer {NEW}"),)
    assert "refresh-token: second" in path.read_text()


@pytest.mark.parametrize(("refresh", "cause"), [("", "No valid id-token"), ("x", "Bad Request")])
async def test_a_failed_renewal_is_an_error_to_retry(issuer, tmp_path, refresh, cause):
    async with Client(find_credentials(write(tmp_path, issuer, refresh), None)) as client:
        with pytest.raises(ApiError, match=cause) as raised:
            await client.get("/version")
    assert raised.value.transient
