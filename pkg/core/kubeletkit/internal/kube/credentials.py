"""Where the API server is, and how we prove who we are."""

import base64
import contextlib
import re
import ssl
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

Headers = tuple[tuple[str, str], ...]
Pem = Path | bytes
"""A file, or its content."""


@dataclass(frozen=True)
class Identity:
    """What one request presents: headers, and in `tls` any client certificate."""

    tls: ssl.SSLContext
    headers: Headers = field(repr=False)

    def __post_init__(self) -> None:
        for name, value in self.headers:
            if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", value):
                raise ValueError(f"the value for the {name} header has a control character")


Identify = Callable[[Identity | None], Awaitable[Identity]]


@dataclass(frozen=True)
class Credentials:
    server: str
    tls: ssl.SSLContext
    """With the client certificate that was configured at the start, if any."""
    identify: Identify
    """Asked before each request, since tokens expire and certificates are rotated.

    It is given the identity that has just met a 401, if one has. It raises `OSError` or
    `ValueError` when there is none to be had.
    """
    namespace: str = "default"
    server_name: str | None = None
    proxy: str | None = field(default=None, repr=False)
    proxy_headers: Mapping[str, str] | None = field(default=None, repr=False)


class Tls:
    """Makes the TLS contexts for one server: a new one whenever the client certificate changes.

    Connections are pooled by context, so no request travels on one made with an old certificate.
    """

    def __init__(
        self, authority: bytes = b"", *, verify: bool = True, check_hostname: bool = True
    ) -> None:
        self._authority = authority.decode("ascii", "ignore")  # A bundle may have comments.
        self._verify = verify
        self._check_hostname = verify and check_hostname
        self._last: tuple[tuple[bytes, bytes], ssl.SSLContext] | None = None

    def presenting(self, certificate: Pem = b"", key: Pem = b"") -> ssl.SSLContext:
        pair = read(certificate), read(key)
        if self._last is None or self._last[0] != pair:
            self._last = pair, self._make(*pair)
        return self._last[1]

    def following(self, certificate: Pem, key: Pem) -> ssl.SSLContext:
        """Like `presenting`, but the last pair stands while its two files are being replaced."""
        if self._last is None:
            return self.presenting(certificate, key)
        with contextlib.suppress(OSError, ValueError):
            self.presenting(certificate, key)
        return self._last[1]

    def _make(self, certificate: bytes, key: bytes) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cadata=self._authority or None)
        except ssl.SSLError as error:
            raise ValueError("the certificate-authority is not a PEM certificate") from error
        # As in Go: any certificate may be the root of trust, and need not have every extension.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        context.check_hostname = self._check_hostname
        if not self._verify:
            context.verify_mode = ssl.CERT_NONE
        if certificate or key:
            # `ssl` reads a key only from a file, and without a password it would prompt for one.
            with tempfile.TemporaryDirectory() as private:
                chain = Path(private, "client.pem")
                chain.write_bytes(certificate + b"\n" + key)
                try:
                    context.load_cert_chain(chain, password="")
                except ssl.SSLError as error:
                    raise ValueError(
                        "the client-certificate and client-key are not a matching, unencrypted "
                        "pair in PEM"
                    ) from error
        return context


def read(pem: Pem) -> bytes:
    return pem.read_bytes() if isinstance(pem, Path) else pem


def read_token(path: Path) -> str:
    if not (token := path.read_text().strip()):
        raise ValueError(f"the token file {path} is empty")
    return token


def bearer(token: str) -> Headers:
    return (("Authorization", f"Bearer {token}"),) if token else ()


def basic(username: str, password: str) -> Headers:
    encoded = base64.b64encode(f"{username}:{password}".encode()).decode()
    return (("Authorization", f"Basic {encoded}"),)
