"""Downloads programs from Kubernetes' release site, or from a mirror of it."""

import hashlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import aiohttp
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from kubeletkit.cluster._errors import ClusterError
from kubeletkit.core import UsageError
from kubeletkit.internal.linux.trees import remove_tree
from kubeletkit.internal.releases import VERSIONS, unknown_version

MIRROR = "KUBELETKIT_KUBERNETES_MIRROR"

_SITE = "https://dl.k8s.io/release"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}  # The others have one name.
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=60)


async def download(version: str, names: Sequence[str], folder: Path) -> None:
    """Adds all of these programs to a folder, or none. The caller holds the folder's lock."""
    site, shown = _site()
    machine = os.uname().machine
    path = f"v{version}/bin/linux/{_ARCHITECTURES.get(machine, machine)}"
    print(f"Downloading {', '.join(names)} {version} from {shown}, once", file=sys.stderr)
    staging = folder.with_name(f"{folder.name}.partial")
    remove_tree(staging)  # A process that was killed leaves it.
    staging.mkdir()
    try:
        async with aiohttp.ClientSession(
            timeout=_TIMEOUT, trust_env=True, raise_for_status=True
        ) as session:
            with _progress() as progress:
                for name in names:
                    try:
                        await _fetch(session, f"{site}/{path}/{name}", staging / name, progress)
                    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                        raise _explained(error, version, f"{shown}/{path}/{name}") from None
        folder.mkdir(exist_ok=True)
        for name in names:
            (staging / name).replace(folder / name)
    finally:
        remove_tree(staging)


def _site() -> tuple[str, str]:
    """The site's address, and the same without any password, for messages."""
    site = (os.environ.get(MIRROR) or _SITE).rstrip("/")
    if not re.match(r"https?://[^/]", site):
        raise UsageError(f"{MIRROR} must be an http or https address, such as {_SITE}")
    return site, re.sub(r"//.*@", "//", site)


def _progress() -> Progress:
    return Progress(
        *Progress.get_default_columns(),
        DownloadColumn(),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
    )


async def _fetch(session: aiohttp.ClientSession, url: str, path: Path, progress: Progress) -> None:
    async with session.get(f"{url}.sha256") as response:
        published = re.match(rb"[0-9a-f]{64}\b", (await response.read()).lower())
    if not published:
        raise ValueError("its .sha256 file holds no checksum")
    digest = hashlib.sha256()
    async with session.get(url) as response:
        bar = progress.add_task(path.name, total=response.content_length)
        with path.open("wb") as file:
            async for chunk in response.content.iter_any():
                file.write(chunk)
                digest.update(chunk)
                progress.advance(bar, len(chunk))
            file.flush()
            os.fsync(file.fileno())  # A program that exists counts as whole from then on.
            os.fchmod(file.fileno(), 0o755)
    if digest.hexdigest() != (wanted := published[0].decode()):
        raise ValueError(f"its checksum is {digest.hexdigest()}, and the published one {wanted}")


def _explained(error: Exception, version: str, url: str) -> Exception:
    if isinstance(error, aiohttp.ClientResponseError):
        if error.status == 404 and version not in VERSIONS:
            return unknown_version(version, f"{url} was not found")
        cause = f"the answer was {error.status} {error.message}"
    elif isinstance(error, aiohttp.ClientPayloadError):
        cause = "the download was interrupted"
    elif isinstance(error, aiohttp.InvalidURL):
        cause = "that is not a valid address"
    else:
        cause = str(error) or "it timed out"
    return ClusterError(
        f"cannot download {url}: {cause}. Nothing was installed; try again, set {MIRROR} to a "
        "mirror, or use --kubernetes-bin"
    )
