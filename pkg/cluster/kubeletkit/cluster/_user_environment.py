"""Carries the user's whole environment to the puller, and to no other process or any file.

Proxies and credential helpers may need any variable, and some are secret. The supervisor gets
them under a prefix, and takes them out before it starts anything.
"""

import os

_PREFIX = "KUBELETKIT_USER_"
_SETTINGS = ("KUBELETKIT_PULL", "KUBELETKIT_REGISTRY", "KUBELETKIT_INSECURE")
# The cluster's processes do not run in the user's working directory.
_PATHS = (
    *("DOCKER_CONFIG", "KUBELETKIT_CACHE", "KUBELETKIT_IMAGE_CACHE", "REGISTRY_AUTH_FILE"),
    *("SSL_CERT_FILE", "XDG_CACHE_HOME"),
)


def check() -> None:
    """Refuses bad settings now. The puller starts later, when nobody would see its complaint."""
    if any(name.startswith(_SETTINGS) for name in os.environ):
        from kubeletkit.images.settings import PullSettings  # A plain start is spared the import.

        PullSettings.read(os.environ)


def pack() -> dict[str, str]:
    return {
        _PREFIX + name: os.path.abspath(text) if text and name in _PATHS else text
        for name, text in os.environ.items()
    }


def take() -> dict[str, str]:
    packed = [name for name in os.environ if name.startswith(_PREFIX)]
    return {name.removeprefix(_PREFIX): os.environ.pop(name) for name in packed}
