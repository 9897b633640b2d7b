"""Which credentials go with an image, by the kubelet's rules. No I/O, and no error quotes one."""

import base64
import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import astuple, dataclass, field
from fnmatch import fnmatchcase

from kubeletkit.core import KubeletKitError
from kubeletkit.images.reference import DOCKER_HUB, Reference
from kubeletkit.internal.model import Json

_SECRET_KEYS = {
    "kubernetes.io/dockerconfigjson": ".dockerconfigjson",
    "kubernetes.io/dockercfg": ".dockercfg",
}
_LOCATION = re.compile(r"(?:https?://)?([^/]*?)(:\d+)?(?:/v[12](?=/))?(/.*)?", re.DOTALL)
MALFORMED = (ValueError, TypeError, AttributeError, RecursionError)
"""What reading a Docker configuration of the wrong shape raises."""


@dataclass(frozen=True, slots=True)
class Credential:
    username: str = ""
    password: str = field(default="", repr=False)
    identity_token: str = field(default="", repr=False)

    @property
    def basic(self) -> str:
        """As a Docker configuration and an Authorization header hold it."""
        return base64.b64encode(f"{self.username}:{self.password}".encode()).decode()

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(astuple(self)).encode()).hexdigest()


ANONYMOUS = Credential()

Entry = tuple[str, Credential]
"""A place, such as `*.example.com/team`, and the credential for it."""


def from_secrets(secrets: Iterable[Json], image: Reference) -> list[Credential]:
    """What a pod's pull secrets hold for an image. Secrets of other types are passed over."""
    entries: list[Entry] = []
    for secret in secrets:
        key = _SECRET_KEYS.get(secret.get("type", ""))
        if data := secret.get("data", {}).get(key):
            try:
                config = json.loads(base64.b64decode(data))
                entries += read_auths(config if key == ".dockercfg" else config.get("auths"))
            except MALFORMED:
                name = secret["metadata"]["name"]
                raise KubeletKitError(f'secret "{name}" holds no valid {key}') from None
    return look_up(entries, image)


def read_auths(auths: Json | None) -> list[Entry]:
    """Reads the `auths` of a Docker configuration. Raises one of `MALFORMED`."""
    entries = []
    for place, given in (auths or {}).items():
        entry = {key.lower(): value for key, value in (given or {}).items()}  # As Go reads JSON.
        username, password, token, auth = (
            "".join([entry.get(key) or ""])  # Joining refuses all but text.
            for key in ("username", "password", "identitytoken", "auth")
        )
        if auth:
            username, password = base64.b64decode(auth + "==").decode().split(":", 1)
        entries.append((place, Credential(username, password, token)))
    return entries


def look_up(entries: Iterable[Entry], image: Reference) -> list[Credential]:
    """Those whose place matches, the most specific first.

    A `*` stands for one part of a host's name, ports must be equal, and a path is a prefix.
    """
    host, port, _ = _split(image.registry)
    places = [(_split(place), credential) for place, credential in entries]
    places.sort(key=lambda each: "".join(each[0]), reverse=True)
    found = [
        credential
        for (glob, its_port, prefix), credential in places
        if its_port == port
        and f"/{image.path}".startswith(prefix)
        and glob.count(".") == host.count(".")
        and fnmatchcase(host, glob)
    ]
    if not found and image.registry == DOCKER_HUB:
        found = [credential for place, credential in places if place == ("index.docker.io", "", "")]
    return [credential for credential in dict.fromkeys(found) if credential != ANONYMOUS]


def _split(place: str) -> tuple[str, str, str]:
    match = _LOCATION.fullmatch(place)
    assert match is not None
    host, port, path = match.groups("")
    return host, port, "" if path == "/" else path
