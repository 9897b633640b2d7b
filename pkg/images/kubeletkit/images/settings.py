"""How a machine pulls. Like its logins and proxies, this comes from the environment."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from kubeletkit.core import UsageError
from kubeletkit.images.reference import PATH, REGISTRY, Reference
from kubeletkit.internal.text import parse_duration

_SCOPES = ("all", "loopback", "none")
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?")
_HOST = rf"(?=localhost\b|[^/=]*[.:]){REGISTRY}"  # Any other word would be a Docker Hub account.


@dataclass(frozen=True, kw_only=True)
class PullSettings:
    scope: str = "all"
    mirrors: Mapping[str, str] = field(default_factory=dict)
    insecure: tuple[str, ...] = ()
    patience: float = 60.0
    """Seconds that a registry or a credential helper may stay silent."""

    @classmethod
    def read(cls, environment: Mapping[str, str]) -> Self:
        """Raises `UsageError`."""

        def entries(variable: str, pattern: str, example: str) -> list[str]:
            found = environment.get(variable, "").replace(",", " ").split()
            if not all(re.fullmatch(pattern, entry) for entry in found):
                raise UsageError(f"{variable} must be a list of entries such as {example}")
            return found

        if (scope := environment.get("KUBELETKIT_PULL") or cls.scope) not in _SCOPES:
            raise UsageError(f"KUBELETKIT_PULL must be all, loopback or none, not {scope!r}")
        mirrors = entries(
            "KUBELETKIT_REGISTRY_MIRRORS",
            f"{_HOST}={_HOST}(/{PATH})?",
            "docker.io=mirror.example.com/hub",
        )
        insecure = entries("KUBELETKIT_INSECURE_REGISTRIES", _HOST, "registry.example.com:5000")
        timeout = environment.get("KUBELETKIT_PULL_TIMEOUT")
        try:
            patience = parse_duration(timeout) if timeout else cls.patience
        except ValueError:
            patience = 0
        if not patience > 0:
            raise UsageError(f"KUBELETKIT_PULL_TIMEOUT must be a time such as 90s, not {timeout!r}")
        pairs = dict(entry.split("=") for entry in mirrors)
        return cls(scope=scope, mirrors=pairs, insecure=tuple(insecure), patience=patience)

    def source(self, image: Reference) -> Reference:
        """Where to pull an image from. Raises `UsageError` if nowhere."""
        if mirror := self.mirrors.get(image.registry):
            image = Reference.parse(f"{mirror}/{image.path}{image.version}")
        if image.registry.partition(":")[0].endswith(".invalid"):
            cause = "no registry has a name that ends in .invalid"
        elif self.scope == "all" or (
            self.scope == "loopback" and _LOOPBACK.fullmatch(image.registry)
        ):
            return image
        else:
            cause = f"KUBELETKIT_PULL={self.scope} allows no pull from {image.registry}"
        raise UsageError(f"{cause}: add the image with `kubeletkit cluster load`")
