import pytest

from kubeletkit.core import Rejection, UsageError
from kubeletkit.node._sysctls import admit_sysctls
from kubeletkit.node.config import parse_config

UNSAFE = parse_config({"allowedUnsafeSysctls": ["kernel/msg*", "net.core.somaxconn"]})


def admit(name, **spec):
    pod = {"spec": {"securityContext": {"sysctls": [{"name": name, "value": "1"}]}, **spec}}
    try:
        return admit_sysctls(pod, UNSAFE.allowed_unsafe_sysctls)
    except Rejection as rejection:
        return f"{rejection.reason}: {rejection.message}"


@pytest.mark.parametrize(
    "name",
    ["kernel/shm_rmid_forced", "net.ipv4.tcp_syncookies", "kernel.msgmax", "net/core/somaxconn"],
)
def test_a_safe_or_allowed_sysctl_is_admitted_in_either_spelling(name):
    assert admit(name) is None


@pytest.mark.parametrize(
    ("name", "spec", "why"),
    [
        ("kernel.shmmax", {}, "not allowlisted"),
        ("vm.swappiness", {}, "not allowlisted"),
        ("kernel.msgmax", {"hostIPC": True}, "not allowed with host IPC enabled"),
        ("net.ipv4.tcp_rmem", {"hostNetwork": True}, "not allowed with host Net enabled"),
    ],
)
def test_any_other_is_forbidden(name, spec, why):
    assert admit(name, **spec) == f'SysctlForbidden: forbidden sysctl: "{name}" {why}'


@pytest.mark.parametrize("pattern", ["*", "kernel.*", "vm.swappiness"])
def test_the_configuration_cannot_allow_a_sysctl_of_the_whole_machine(pattern):
    with pytest.raises(UsageError, match="not known to be namespaced"):
        parse_config({"allowedUnsafeSysctls": [pattern]})
