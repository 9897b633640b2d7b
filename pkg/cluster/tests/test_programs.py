import json
import shutil
from pathlib import Path

import pytest

from kubeletkit.cluster import ClusterOptions, programs


@pytest.fixture
def find(monkeypatch):
    """Finds the programs in a cache. Returns crun's path, and the groups that were installed."""
    installed = []

    async def install(specs, prefix):
        installed.append(group := prefix.name.partition("-")[0])
        file = {"_path": "bin/program"}
        for folder in ("bin", "conda-meta"):
            (prefix / folder).mkdir(parents=True)
        if group == "builtin":
            file["prefix_placeholder"] = "/build/placeholder"
            (prefix / "bin/crun").write_text(str(prefix / "lib"))
        record = {
            "extracted_package_dir": str(prefix.parents[1] / "conda/packages/p-1-0"),
            "paths_data": {"paths": [file]},
        }
        (prefix / "conda-meta/p-1-0.json").write_text(json.dumps(record))

    async def find(cache):
        installed.clear()
        monkeypatch.setenv("KUBELETKIT_CACHE", str(cache))
        return Path((await programs.find_programs(ClusterOptions()))["crun"]), sorted(installed)

    monkeypatch.setattr(programs, "_install", install)
    return find


async def test_programs_are_installed_once_by_whatever_link_the_cache_is_reached(find, tmp_path):
    crun, installed = await find(tmp_path / "cache")
    assert installed == ["builtin", "cni", "coredns", "etcd", "kubernetes"]
    (tmp_path / "link").symlink_to("cache")
    assert await find(tmp_path / "link") == (crun, [])


@pytest.mark.parametrize("transfer", [shutil.copytree, shutil.move])
async def test_a_cache_elsewhere_reinstalls_just_what_holds_its_old_path(find, tmp_path, transfer):
    await find(tmp_path / "old")
    transfer(tmp_path / "old", tmp_path / "new")
    crun, installed = await find(tmp_path / "new")
    assert (crun.read_text(), installed) == (str(crun.parents[1] / "lib"), ["builtin"])
    assert await find(tmp_path / "new") == (crun, [])


@pytest.mark.parametrize("damage", [".complete", "conda-meta/p-1-0.json"])
async def test_a_copy_that_was_cut_short_is_reinstalled(find, tmp_path, damage):
    crun, _ = await find(tmp_path)
    file = crun.parents[1] / damage
    file.unlink() if damage == ".complete" else file.write_text("{")
    assert await find(tmp_path) == (crun, ["builtin"])
