import os
import random

from kubeletkit.node._volumes import usage

from .harness import container

DATA = random.Random(0).randbytes(1 << 20)


def test_a_file_counts_once_and_holes_and_links_not_at_all(tmp_path):
    (inner := tmp_path / "volume/inner").mkdir(parents=True)
    for path in (tmp_path / "outside", inner / "file"):
        path.write_bytes(DATA)
    (inner / "same").hardlink_to(inner / "file")
    (inner / "link").symlink_to(tmp_path)
    (inner / "hole").touch()
    os.truncate(inner / "hole", 1 << 30)
    assert usage.disk_usage(inner.parent) >> 20 == 1


async def test_a_pod_is_evicted_when_a_volume_outgrows_its_limit(node, monkeypatch):
    monkeypatch.setattr(usage, "PERIOD_SECONDS", 0.01)
    sizes = {"roomy": "2Mi", "unlimited": "0", "tight": "512Ki"}
    volumes = [{"name": name, "emptyDir": {"sizeLimit": size}} for name, size in sizes.items()]
    main = container() | {"volumeMounts": [{"name": n, "mountPath": f"/{n}"} for n in sizes]}
    await node.run("p", main, volumes=volumes)
    [config] = node.runtime.configs.values()
    for mount in config.mounts:
        with open(f"{mount.host_path}/file", "wb") as file:
            file.write(DATA)
    status = await node.phase("p", "Failed")
    message = 'Usage of EmptyDir volume "tight" exceeds the limit "512Ki". '
    assert (status["reason"], status["message"]) == ("Evicted", message)
    assert await node.event("p", "Evicted") == message
