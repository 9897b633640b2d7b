import pytest

from kubeletkit.runtime import sysctls


@pytest.mark.parametrize(
    ("name", "spec", "why"),
    [
        ("vm.no_such_parameter", {}, "not known to be namespaced"),
        ("net.//.no_such_parameter", {}, "not known to be namespaced"),
        ("net.no_such_parameter", {"hostNetwork": True}, "host Net"),
        ("fs.mqueue.no_such_parameter", {"hostIPC": True}, "host IPC"),
    ],
)
def test_nothing_beyond_the_pod_is_set_whatever_was_admitted(tmp_path, name, spec, why):
    pod = {"spec": {"securityContext": {"sysctls": [{"name": name, "value": "1"}]}, **spec}}
    with pytest.raises(OSError, match=f"forbidden sysctl: .*{why}"):
        sysctls.apply(pod, dict.fromkeys(("network", "ipc"), str(tmp_path / "absent")))
