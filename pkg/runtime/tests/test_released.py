"""What release 68e12c3 stored still opens whole. Those files are never rewritten."""

from datetime import UTC, datetime

import pytest

from kubeletkit.runtime.bundles import Bundle, Process
from kubeletkit.runtime.logs import LogReader
from kubeletkit.runtime.namespaces import Namespaces
from kubeletkit.runtime.records import Files

POD = "0e425bd6-c48d-4c60-b07c-d329e8f4f343"


def test_a_running_containers_record(released):
    container = Files(released / "containers/main").load().container
    assert (container.pod_uid, container.name, container.attempt) == (POD, "main", 0)
    assert container.started_at == datetime(2026, 12, 25, 13, 17, 20, 26918, UTC)
    assert container.exit_code is None


def test_an_ended_containers_record_and_log(released):
    files = Files(released / "containers/setup")
    container = files.load().container
    assert (container.exit_code, container.reason, container.message) == (0, "Completed", "ready")
    with LogReader(files.log) as log:
        assert log.read() == b"set up\n"


@pytest.fixture
def sought(monkeypatch):
    """The processes that the node tries to adopt, each as its id and start time."""
    identities = []
    monkeypatch.setattr(Process, "find", lambda identity: identities.append(list(identity)))
    return identities


def test_a_containers_processes(released, sought):
    Bundle(released, programs=released).find()
    assert sought == [[22, 50243], [25, 50244]]


def test_a_pods_reaper(released, sought):
    Namespaces(released)._find_reaper()
    assert sought == [[14, 50235]]
