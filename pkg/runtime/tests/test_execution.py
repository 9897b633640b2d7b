"""The streams of an exec, with a shell script in crun's place."""

import json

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
