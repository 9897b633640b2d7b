"""Letting a created container run."""

import json
import os

import pytest

from kubeletkit.runtime.bundles import Bundle, RuntimeRefusal


def created(tmp_path, **hooks):
    """A bundle as `crun create` leaves it, with a crun that notes its arguments."""
    fifo = tmp_path / "id/crun/id/exec.fifo"
    fifo.parent.mkdir(parents=True)
    os.mkfifo(fifo)
    (tmp_path / "id/config.json").write_text(json.dumps({"hooks": hooks}))
    (tmp_path / "crun").write_text('#!/bin/sh\necho "$@" >"$0.called"\n')
    (tmp_path / "crun").chmod(0o755)
    return Bundle(tmp_path / "id", tmp_path), fifo


def test_the_waiting_process_is_released_once(tmp_path):
    bundle, fifo = created(tmp_path)
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as waiting:
        bundle.start()
        bundle.start()
        assert waiting.read() == b"\0"
    assert not (tmp_path / "crun.called").exists()


def test_a_process_that_has_ended_is_not_waited_for(tmp_path):
    bundle, _ = created(tmp_path)
    with pytest.raises(RuntimeRefusal, match="has ended"):
        bundle.start()


def test_hooks_that_follow_the_start_are_left_to_crun(tmp_path):
    bundle, _ = created(tmp_path, poststart=[{"path": "/bin/true"}])
    bundle.start()
    assert (tmp_path / "crun.called").read_text().split()[-2:] == ["start", "id"]
