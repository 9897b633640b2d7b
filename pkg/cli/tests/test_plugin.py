import asyncio
import sys

import pytest

from kubeletkit.cli._main import main
from kubeletkit.core import KubeletPaths
from kubeletkit.deviceplugin.kubelet import DeviceManager
from kubeletkit.internal.cdi.files import resolve


def run(*argv):
    with pytest.raises(SystemExit) as stopped:
        main(["plugin", *argv])
    return stopped.value.code


def test_a_dry_run_shows_what_would_be_offered(tmp_path, capsys):
    (config := tmp_path / "c.yaml").write_text(
        "resources:\n"
        "- {name: a.com/null, paths: ['/dev/nul[l]'], count: 5}\n"
        "- {name: a.com/none, paths: [/dev/no-such-*]}\n"
    )
    assert run("--config", str(config), "--dry-run") == 0
    assert [line.split() for line in capsys.readouterr().out.splitlines()[1:]] == [
        ["a.com/null", "null", "5", "rw", "/dev/null"],
        ["a.com/none", "<none>", "1", "rw", "<none>"],
    ]
    assert run("--config", str(config), "--dry-run", "--dra") == 0
    null, none = (line.split() for line in capsys.readouterr().out.splitlines()[-2:])
    assert (null[0], "path=/dev/null" in null) == ("null.a.com", True)
    assert none == ["none.a.com", "<none>", "<none>"]


@pytest.mark.parametrize(
    ("argv", "text"),
    [
        ("--resource fuse --path /dev/fuse", "needs a domain"),
        ("--resource a.com/b", "at least one path"),
        ("--resource a.com/b --usb 12", "four hexadecimal digits"),
        ("--resource a.com/b --path /dev/null --count 0", "from 1 to"),
        ("--resource a.com/b --path /dev/null --count 1000000", "4 MiB"),
        ("--resource a.com/b --path /dev/null /dev/zero --count 100000 --dry-run", "4 MiB"),
        ("--config x.yaml --count 2", "--count goes with --resource"),
    ],
)
def test_a_wrong_call_exits_2_with_the_cause(argv, text, capsys):
    assert run(*argv.split()) == 2
    assert text in capsys.readouterr().err


async def test_it_serves_until_it_is_told_to_stop(short_tmp):
    listed = asyncio.Event()
    async with DeviceManager(KubeletPaths(short_tmp), on_capacity=listed.set) as manager:
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", "from kubeletkit.cli._main import main; main()", "plugin"),
            *("--resource", "a.com/b", "--path", "/dev/null", "/dev/zero", "--count", "2"),
            *("--kubelet-root", short_tmp),
        )
        try:
            await asyncio.wait_for(listed.wait(), 60)
            assert manager.capacity() == {"a.com/b": (4, 4)}
        finally:
            child.terminate()
            assert await child.wait() == 0


async def test_with_cdi_it_hands_out_names_that_outlive_it(short_tmp, monkeypatch):
    monkeypatch.setenv("CDI_ROOT", str(short_tmp / "cdi"))
    container = {"name": "c", "resources": {"limits": {"3a.com/b": "1"}}}
    pod = {"metadata": {"uid": "p"}, "spec": {"containers": [container]}}
    listed = asyncio.Event()
    async with DeviceManager(KubeletPaths(short_tmp), on_capacity=listed.set) as manager:
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", "from kubeletkit.cli._main import main; main()", "plugin"),
            *("--resource", "3a.com/b", "--path", "/dev/null", "--permissions", "r", "--cdi"),
            *("--kubelet-root", short_tmp),
        )
        try:
            await asyncio.wait_for(listed.wait(), 60)
            options = await manager.run_options(pod, container)
        finally:
            child.terminate()
            assert await child.wait() == 0
    [node] = resolve(options.cdi_devices, [short_tmp / "cdi"]).device_nodes
    assert (node.path, node.permissions, options.devices) == ("/dev/null", "r", ())
    assert (short_tmp / "device-plugins/.kubeletkit/3a.com/b/allocations").is_file()
