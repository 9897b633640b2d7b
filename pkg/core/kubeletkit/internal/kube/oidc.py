"""The `oidc` auth-provider: an ID token in the kubeconfig, renewed with a refresh token.

An issuer may accept each refresh token only once. So, like kubectl, we write new tokens back to the
file, and we look there first, in case kubectl has renewed them.
"""

import asyncio
import base64
import json
import os
import ssl
import stat
import time
from typing import Any
from urllib.parse import quote_plus

import aiohttp
import yaml
from yarl import URL

from kubeletkit.internal.documents import Fields, load_documents
from kubeletkit.internal.kube.credentials import Headers, Identity, Tls, basic, bearer, read
from kubeletkit.internal.kube.kubeconfig import MAX_BYTES, Entry, load_kubeconfig
from kubeletkit.internal.kube.proxy import proxy_from_environment
from kubeletkit.internal.store import write_atomic

_EARLY_SECONDS = 10  # Clocks differ.


class Oidc:
    def __init__(self, user: Entry, name: str, tls: ssl.SSLContext, headers: Headers) -> None:
        config = _config(user)
        self._issuer, self._client = config.text("idp-issuer-url"), config.text("client-id")
        self._token = config.text("id-token", "")
        self._file, self._name = user.file.resolve(), name
        self._named = user.file.absolute()
        self._tls, self._headers = tls, headers
        self._lock = asyncio.Lock()

    async def identify(self, _rejected: Identity | None) -> Identity:
        async with self._lock:
            if not _is_valid(self._token):
                saved = await asyncio.to_thread(load_kubeconfig, self._file, {})
                config = _config(saved.entry("user", self._name))
                token = config.text("id-token", "")
                self._token = token if _is_valid(token) else await self._renew(config)
            return Identity(self._tls, bearer(self._token) + self._headers)

    async def _renew(self, config: Fields) -> str:
        if not (refresh := config.text("refresh-token", "")):
            raise ValueError("No valid id-token, and cannot refresh without refresh-token")
        if not os.access(self._file, os.W_OK) or not os.access(self._file.parent, os.W_OK):
            raise ValueError(f"the id-token has expired, and {self._file} cannot take a new one")
        tls = Tls(read(Entry(config, self._named).pem("idp-certificate-authority"))).presenting()
        secret = config.text("client-secret", "")
        form = {"grant_type": "refresh_token", "refresh_token": refresh}
        discovery = self._issuer.rstrip("/") + "/.well-known/openid-configuration"
        try:
            endpoint = (await _ask("GET", discovery, tls)).text("token_endpoint")
            try:
                login = basic(quote_plus(self._client), quote_plus(secret))
                answer = await _ask("POST", endpoint, tls, data=form, headers=login)
            except aiohttp.ClientResponseError:  # Some issuers want the client in the form.
                form |= {"client_id": self._client} | ({"client_secret": secret} if secret else {})
                answer = await _ask("POST", endpoint, tls, data=form)
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = getattr(error, "message", error)  # Its whole text may have a proxy's password.
            raise ValueError(f"failed to refresh token at {self._issuer}: {cause}") from error
        token = answer.text("id_token")
        self._save(
            {"id-token": token, "refresh-token": answer.text("refresh_token", "") or refresh}
        )
        return token

    def _save(self, tokens: dict[str, str]) -> None:
        # Through JSON, so that users who share a YAML anchor do not share the new tokens.
        documents = json.loads(json.dumps(load_documents(self._file, max_bytes=MAX_BYTES)))
        for item in Fields(documents[0], str(self._file)).sections("users"):
            if item.text("name", "") == self._name:
                item.raw["user"]["auth-provider"]["config"].update(tokens)
        text = yaml.safe_dump_all(documents, sort_keys=False)
        write_atomic(self._file, text, mode=stat.S_IMODE(self._file.stat().st_mode))


def _config(user: Entry) -> Fields:
    return user.fields.section("auth-provider").section("config")


def _is_valid(token: str) -> bool:
    if not token:
        return False
    try:
        _, claims, _ = token.split(".")
        expiry = float(json.loads(base64.urlsafe_b64decode(claims + "==")).get("exp", 0))
    except (ValueError, TypeError, AttributeError):
        raise ValueError("ID Token is not a valid JWT") from None
    return time.time() + _EARLY_SECONDS < expiry


async def _ask(method: str, address: str, tls: ssl.SSLContext, **options: Any) -> Fields:
    proxy = proxy_from_environment(URL(address), os.environ)
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(30), raise_for_status=True) as session,
        session.request(method, address, ssl=tls, proxy=proxy, **options) as response,
    ):
        return Fields(json.loads(await response.read()), f"the reply from {address}")
