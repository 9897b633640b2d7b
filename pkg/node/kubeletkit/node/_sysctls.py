"""Which kernel parameters a pod may set. No I/O."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from kubeletkit.core import Rejection
from kubeletkit.internal.model import Json
from kubeletkit.runtime import sysctls

_SAFE = """
    kernel.shm_rmid_forced net.ipv4.ip_local_port_range net.ipv4.ip_local_reserved_ports
    net.ipv4.ip_unprivileged_port_start net.ipv4.ping_group_range net.ipv4.tcp_fin_timeout
    net.ipv4.tcp_keepalive_intvl net.ipv4.tcp_keepalive_probes net.ipv4.tcp_keepalive_time
    net.ipv4.tcp_rmem net.ipv4.tcp_syncookies net.ipv4.tcp_wmem
"""


def admit_sysctls(pod: Json, allowed_unsafe: Sequence[str]) -> None:
    """Raises `Rejection`. An entry of `allowed_unsafe` may end in `*`."""
    patterns = [*_SAFE.split(), *allowed_unsafe]
    for name in sysctls.of_pod(pod):
        allowed = any(fnmatchcase(name, pattern) for pattern in patterns)
        if why := sysctls.objection(pod, name) if allowed else f'"{name}" not allowlisted':
            raise Rejection("SysctlForbidden", f"forbidden sysctl: {why}")
