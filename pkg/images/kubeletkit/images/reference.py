"""The names of images in a registry, by the grammar that the kubelet checks."""

import re
from dataclasses import dataclass, replace
from typing import Self

from kubeletkit.core import UsageError
from kubeletkit.images.store import canonical_name

_LABEL = r"[a-zA-Z0-9](?:[a-zA-Z0-9-]*[a-zA-Z0-9])?"
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
REGISTRY = rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[a-fA-F0-9:]+\])(?::[0-9]+)?"
PATH = rf"{_PART}(?:/{_PART})*"
_DIGEST = r"sha256:[0-9a-f]{64}|sha384:[0-9a-f]{96}|sha512:[0-9a-f]{128}"
_NAME = re.compile(rf"(?:{REGISTRY}/)?{PATH}(?::\w[\w.-]{{0,127}})?(?:@(?:{_DIGEST}))?", re.ASCII)
_MAX_PATH = 255

DOCKER_HUB = "docker.io"


class InvalidName(UsageError):
    """Text that names no image."""


@dataclass(frozen=True, slots=True)
class Reference:
    registry: str
    path: str
    version: str
    """`:TAG` or `@DIGEST`. Of a name that has both, the digest."""

    @classmethod
    def parse(cls, name: str) -> Self:
        if len(name) > 1024 or not _NAME.fullmatch(name):
            shouts = len(name) <= 1024 and _NAME.fullmatch(name.lower())
            detail = ": repository name must be lowercase" if shouts else ""
            raise InvalidName(f"invalid reference format{detail}")
        full = canonical_name(re.sub(r"^index\.(?=docker\.io/)", "", name))
        registry, _, rest = full.partition("/")
        path = re.split("[:@]", rest)[0]
        if path != path.lower():  # Its first part looked like a host, but is none.
            raise InvalidName("invalid reference format: repository name must be lowercase")
        if len(path) > _MAX_PATH:
            raise InvalidName(f"repository name must not be more than {_MAX_PATH} characters")
        return cls(registry, path, rest.removeprefix(path))

    @property
    def repository(self) -> str:
        return f"{self.registry}/{self.path}"

    def at(self, digest: str) -> Self:
        return replace(self, version=f"@{digest}")

    def __str__(self) -> str:
        return self.repository + self.version
