"""The streams of an exec, with a shell script in crun's place."""

import asyncio
import json

from kubeletkit.internal.linux.processes import Process
from kubeletkit.runtime.bundles import Bundle
from kubeletkit.runtime.execution import STDERR, STDOUT, execute


def executing(tmp_path, script):
    bundle = Bundle(tmp_path / "containers/id", tmp_path)
    bundle.directory.mkdir(parents=True)
    (bundle.directory / "config.json").write_text(json.dumps({"process": {"env": []}}))
    (tmp_path / "crun").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "crun").chmod(0o755)
    return execute(bundle, None, ["unused"], stdin=True, tty=False)


async def test_input_output_and_the_exit_code_are_carried(tmp_path):
    async with executing(tmp_path, 'read word; echo "$word"; echo bad >&2; exit 3') as execution:
        await execution.write(b"hello\n")
        assert await execution.read(STDOUT) == b"hello\n"
        assert await execution.read(STDERR) == b"bad\n"
        assert await execution.read(STDOUT) == b""
        assert await execution.wait() == 3


async def test_output_ends_with_the_process_though_its_child_holds_the_stream(tmp_path):
    # The child lasts until its input closes, which is when the block ends.
    async with executing(tmp_path, "exec 3<&0; read _ <&3 &") as execution:
        assert await execution.read(STDOUT) == b""
        assert await execution.wait() == 0


async def test_only_the_start_of_a_flood_is_kept(tmp_path):
    async with executing(tmp_path, "head -c 300000 /dev/zero >&2; exit 4") as execution:
        assert await execution.output() == bytes(10 << 10)
        assert await execution.wait() == 4


async def test_leaving_kills_children_orphans_and_other_sessions(tmp_path):
    script = "sleep 999 & echo $!; (sleep 999 & echo $!); setsid sleep 999 & echo $!; wait"
    async with executing(tmp_path, script) as execution:
        said = b""
        while said.count(b"\n") < 3:
            said += await execution.read(STDOUT)
        processes = [Process(int(pid)) for pid in said.split()]
    async with asyncio.timeout(60):
        for process in processes:
            await process.wait()
            process.close()
