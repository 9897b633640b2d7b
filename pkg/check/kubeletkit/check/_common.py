"""What the checks of device plugins and of DRA drivers both do."""

import stat
from collections.abc import Iterable

from kubeletkit.check.host import Host
from kubeletkit.check.runner import Failure
from kubeletkit.internal.cdi import CdiError, ContainerEdits
from kubeletkit.internal.cdi.files import resolve


def quote_some(names: Iterable[str]) -> str:
    """The first few names in sorted order, for a message."""
    listed = sorted(names)
    more = f" and {len(listed) - 3} more" if len(listed) > 3 else ""
    return ", ".join(repr(name[:120]) for name in listed[:3]) + more


def resolve_cdi(host: Host, names: list[str], context: str = "") -> ContainerEdits:
    """What a container with these CDI devices would get. `context` begins the Failure's text."""
    try:
        return resolve(names, host.cdi_directories)
    except CdiError as error:
        raise Failure(f"{context}: {error}" if context else str(error)) from None


async def check_path(host: Host, path: str, context: str = "", *, device: bool = False) -> None:
    """Fail unless the runtime could mount `path`, or with `device`, give it as a device."""
    subject = f"{context}: {path}" if context else path
    if (mode := await host.file_mode(path)) is None:
        raise Failure(f"{subject} does not exist")
    if device and not (stat.S_ISCHR(mode) or stat.S_ISBLK(mode) or stat.S_ISFIFO(mode)):
        raise Failure(f"{subject} is not a device file")
