"""A cluster's copies of its machine files."""

import pytest

from kubeletkit.cluster import ClusterOptions, _cgroups, _machines
from kubeletkit.cluster.folder import Folder
from kubeletkit.core import UsageError
from kubeletkit.machine import file


def kept(folder, **options):
    folder.create()
    options, copies = _machines.read(ClusterOptions(**options), folder)
    _machines.write(copies)
    return options


def test_a_cluster_keeps_its_machine_when_the_file_changes_or_goes(tmp_path):
    folder, mine = Folder(tmp_path / "c"), tmp_path / "mine.yaml"
    mine.write_text("{version: 1, coresPerSocket: 3}")
    first = kept(folder, machine=mine).machine
    mine.write_text("{version: 1, coresPerSocket: 5}")
    second = kept(folder, machine=mine).machine
    mine.unlink()
    assert [len(file.load(copy).cpus) for copy in (first, second)] == [3, 5]
    assert kept(folder, machine=first).machine == first


def test_each_node_has_its_own_and_a_shape_needs_no_copy(tmp_path):
    machines = {"kubeletkit-2": "telco", "kubeletkit-3": None}
    options = kept(Folder(tmp_path), nodes=3, machine="2x4x2", machines=machines)
    (copy,) = tmp_path.glob("config/*")
    assert (options.machine, options.machines) == ("2x4x2", machines | {"kubeletkit-2": str(copy)})
    assert file.load(str(copy)) == file.load("telco")


def test_an_error_names_the_users_file(tmp_path):
    (mine := tmp_path / "mine.yaml").write_text("version: 1")
    with pytest.raises(UsageError, match="mine.yaml: coresPerSocket: is required"):
        kept(Folder(tmp_path), machine=mine)


def test_the_real_kubelet_gets_no_page_size_that_it_could_not_limit(tmp_path, monkeypatch):
    odd = tmp_path / "odd.yaml"
    odd.write_text("{version: 1, coresPerSocket: 1, hugepages: {128Ki: 1}}")
    monkeypatch.setattr(_cgroups, "choose", lambda: {"memory": "/memory/new"})
    assert kept(Folder(tmp_path), node="kubelet", machine=odd).machine
    monkeypatch.setattr(_cgroups, "choose", lambda: {"hugetlb": "/hugetlb/new"})
    assert kept(Folder(tmp_path), node="builtin", machine=odd).machine
    with pytest.raises(UsageError, match="hugepages.128Ki: this host's kernel knows no such pages"):
        kept(Folder(tmp_path), node="kubelet", machine=odd)
