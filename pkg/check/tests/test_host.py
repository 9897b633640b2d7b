import asyncio
import os
import sys
from pathlib import Path

import pytest

from kubeletkit.check.host import Host, Settings
from kubeletkit.core import KubeletKitError, UsageError


async def start(host):
    try:
        return await host.start()
    except KubeletKitError as error:
        if "--no-namespaces" in str(error):
            pytest.skip(str(error))
        raise


async def printed(program, count):
    async with asyncio.timeout(60):
        while len(lines := program.last_lines()) < count:
            await asyncio.sleep(0.01)
    return lines


def alive(marker):
    def arguments(process):
        try:
            return (process / "cmdline").read_bytes()
        except OSError:
            return b""

    return [p for p in Path("/proc").glob("[0-9]*") if marker.encode() in arguments(p)]


@pytest.mark.parametrize("isolate", [True, False])
async def test_every_descendant_is_stopped_even_one_that_left_its_session(isolate):
    marker = os.urandom(8).hex()
    code = "import os, time\nif not os.fork(): os.setsid(); print('up')\ntime.sleep(600)"
    async with Host(Settings([sys.executable, "-c", code, marker], isolate=isolate)) as host:
        await printed(await start(host), 1)
        assert len(alive(marker)) == 2
    assert alive(marker) == []
    assert not host.paths.root.parent.exists()


async def test_a_signal_gets_past_a_wrapper_that_does_not_forward_it():
    inner = "trap 'echo bye; exit' TERM; echo up; while :; do sleep 0.05; done"
    async with Host(Settings(["sh", "-c", 'sh -c "$0"; true', inner], isolate=False)) as host:
        await printed(program := await host.start(), 1)
        await asyncio.wait_for(program.stop(), 60)
        assert program.last_lines() == ["up", "bye"]


async def test_each_instance_has_its_own_uid_and_not_the_users_cluster(monkeypatch):
    monkeypatch.setenv("KUBECONFIG", "/home/me/config")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "cluster.invalid")
    script = 'echo "$POD_UID $KUBELET_ROOT $NODE_NAME $KUBECONFIG" $KUBERNETES_SERVICE_HOST'
    async with Host(Settings(["sh", "-c", script], isolate=False)) as host:
        one, two = [(await printed(await host.start(), 1))[0].split() for _ in range(2)]
        assert one[0] != two[0]
        assert one[1:3] == [str(host.paths.root), "kubeletkit"]
        assert [Path(rest).read_text() for rest in one[3:]] == [""]


async def test_standard_paths_work_ports_are_private_and_a_named_one_leads_out():
    def greet(reader, writer):
        writer.write(b"hello")
        writer.close()

    code = """
import os, socket, sys, time
held = socket.create_server(("", 8080))
for folder in ("/var/lib/kubelet/device-plugins", "/var/run/cdi", "/etc/cdi"):
    open(folder + "/mine", "w")
print(socket.create_connection(("127.0.0.1", int(sys.argv[1]))).recv(5).decode())
time.sleep(600)
"""
    async with await asyncio.start_server(greet, "127.0.0.1") as server:
        port = server.sockets[0].getsockname()[1]
        async with Host(Settings([sys.executable, "-c", code, str(port)]), ports=[port]) as host:
            for _ in range(2):
                assert await printed(program := await start(host), 1) == ["hello"]
            for folder in (host.paths.device_plugins, *host.cdi_directories):
                assert (folder / "mine").exists()
            assert await program.file_mode("/etc/cdi/mine")
            assert await program.file_mode("/etc/cdi/other") is None
            assert host.outside("/var/lib/kubelet/plugins/x") == host.paths.plugins / "x"


async def test_a_program_that_cannot_be_run_is_a_sentence(tmp_path):
    with pytest.raises(UsageError, match="no such executable"):
        Settings([str(tmp_path / "missing")])
    (garbage := tmp_path / "garbage").write_bytes(b"\0\0\0\0")
    garbage.chmod(0o755)
    async with Host(Settings([str(garbage)], isolate=False)) as host:
        with pytest.raises(KubeletKitError, match="cannot run .*: Exec format error"):
            await host.start()
