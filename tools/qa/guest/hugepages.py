"""Real huge pages, which the guest has set aside at boot. Only root is given their controller."""

from kubeletkit.e2e.harness import Case, container, pod, scenario, together

# Maps so many MiB of the volume's file, and touches each page.
_MAP = """
import mmap, os, sys, tempfile
size, file = int(sys.argv[1]) << 20, tempfile.TemporaryFile(dir="/huge")
os.truncate(file.fileno(), size)
mmap.mmap(file.fileno(), size)[:: 2 << 20] = bytes(size >> 21)
"""


@scenario("V2-2", "a container can map the huge pages that it asks for, and no more", parallel=True)
async def test_huge_pages(case: Case) -> None:
    mounts = [{"name": "huge", "mountPath": "/huge"}]
    members = (
        container(name, memory="100Mi", resources=resources, volumeMounts=mounts)
        for name, resources in (("some", {"hugepages-2Mi": "4Mi"}), ("none", {}))
    )
    volume = {"name": "huge", "emptyDir": {"medium": "HugePages"}}
    await case.start(pod("p", *members, volumes=[volume]))
    await case.exec("p", "python3", "-c", _MAP, "4")
    for result in await together(
        case.run("p", "python3", "-c", _MAP, "6"),
        case.run("p", "python3", "-c", _MAP, "2", container="none"),
    ):
        assert "Cannot allocate memory" in result.stderr, f"mapping too much gave {result}"
