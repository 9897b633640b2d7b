"""A kernel and an initramfs, made from Debian packages that are unpacked and never installed."""

import lzma
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kubeletkit.core import KubeletKitError

SHARE = "host"
"""The 9p tag of the host's root folder."""
READY = "the guest is ready"
SCRATCH = "/guest"
"""A folder in the guest's memory. /tmp stays the host's, since a checkout may be there."""

_VERSION = 1
_MODULES = ("virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay", "veth", "bridge")

# The root is the host's under an overlay in memory, so the guest can write anywhere and change
# nothing. Process 1 ends as a shell on the virtio port. If it exits, the panic ends qemu.
_INIT = f"""#!/busybox sh
set -e
/busybox mkdir -p /bin /host /memory /new
/busybox --install -s /bin
for module in /modules/*; do insmod $module; done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose {SHARE} /host
mount -t tmpfs -o mode=755 tmpfs /memory
mkdir /memory/upper /memory/work
mount -t overlay -o lowerdir=/host,upperdir=/memory/upper,workdir=/memory/work overlay /new
cd /new
mkdir -p .{SCRATCH}
mount -t tmpfs tmpfs .{SCRATCH}
mount -t tmpfs -o mode=755 tmpfs run
mount -t proc proc proc
mount -t sysfs sysfs sys
mount -t cgroup2 -o nsdelegate,memory_recursiveprot cgroup2 sys/fs/cgroup
mount -t devtmpfs devtmpfs dev
mkdir dev/pts dev/shm
mount -t devpts -o ptmxmode=666 devpts dev/pts
mount -t tmpfs tmpfs dev/shm
ln -s /proc/self/fd dev/fd
hostname guest
ip link set lo up
until port=$(ls dev/vport*); do sleep 0.1; done
exec switch_root /new /bin/sh -c "exec <>/$port >&0 2>&0; echo {READY}; exec /bin/sh"
"""


@dataclass(frozen=True)
class Image:
    kernel: Path
    initramfs: Path

    @classmethod
    def build(cls, parts: Path, folder: Path) -> Self:
        """Packs what `fetch_parts` returned into `folder`."""
        tree = folder / "initramfs"
        shutil.copytree(parts, tree, ignore=shutil.ignore_patterns("kernel"))
        (tree / "init").write_text(_INIT)
        (tree / "init").chmod(0o755)
        names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
        archive = folder / "initramfs.cpio"
        archive.write_bytes(_run(parts / "busybox", "cpio", "-oH", "newc", cwd=tree, text=names))
        return cls(parts / "kernel", archive)


def fetch_parts(cache: Path) -> Path:
    """The folder below `cache` with the kernel, its modules and busybox, filled on first use."""
    parts = cache / f"guest-{_VERSION}"
    if parts.exists():
        return parts
    if not all(map(shutil.which, ("apt-cache", "apt-get", "dpkg-deb"))):
        raise KubeletKitError("the guest's kernel comes from apt, so run this on Debian")
    packages = _kernel_package(), "busybox-static"
    print(f"Unpacking {' and '.join(packages)}, once, into {parts}", file=sys.stderr)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as name:
            work = Path(name)
            _run("apt-get", "download", *packages, cwd=work, remedy="run `apt-get update`")
            for package in work.glob("*.deb"):
                _run("dpkg-deb", "--extract", package, "unpacked", cwd=work)
            _select(work / "unpacked", work / "parts")
            (work / "parts").rename(parts)
    except OSError as error:
        if not parts.exists():  # Otherwise another run was quicker.
            raise KubeletKitError(
                f"cannot unpack into {parts}: {error.strerror}; set KUBELETKIT_CACHE to a folder "
                "that you can write to"
            ) from None
    return parts


def load_order(wanted: Iterable[str], files: Mapping[str, Path]) -> dict[str, bytes]:
    """The code of each module, after those that it needs. One without a file is built in."""
    ordered: dict[str, bytes] = {}

    def visit(name: str) -> None:
        if name in files and name not in ordered:
            code = files[name].read_bytes()
            code = lzma.decompress(code) if files[name].suffix == ".xz" else code
            needs = re.search(rb"\0depends=([^\0]*)", code)
            for need in needs[1].decode().split(",") if needs else ():
                visit(need)
            ordered[name] = code

    for name in wanted:
        visit(name)
    return ordered


def _kernel_package() -> str:
    remedy = "run `apt-get update`, on Debian for amd64"
    listing = _run("apt-cache", "depends", "linux-image-amd64", remedy=remedy).decode()
    if found := re.search(r"Depends: (linux-image-\S+)", listing):
        return found[1]
    raise KubeletKitError(f"apt knows no kernel behind linux-image-amd64; {remedy}")


def _select(unpacked: Path, parts: Path) -> None:
    (parts / "modules").mkdir(parents=True)
    for name, pattern in {"kernel": "boot/vmlinuz-*", "busybox": "bin/busybox"}.items():
        if (found := next(unpacked.rglob(pattern), None)) is None:
            raise KubeletKitError(f"the packages from apt hold no {pattern}")
        shutil.copy(found, parts / name)
    files = {path.name.partition(".")[0]: path for path in unpacked.rglob("*.ko*")}
    for index, (name, code) in enumerate(load_order(_MODULES, files).items()):
        (parts / f"modules/{index:02}-{name}.ko").write_bytes(code)


def _run(*command: str | Path, cwd: Path | None = None, text: str = "", remedy: str = "") -> bytes:
    untranslated = {**os.environ, "LC_ALL": "C"}
    done = subprocess.run(
        command, cwd=cwd, env=untranslated, input=text.encode(), capture_output=True, check=False
    )
    if done.returncode:
        complaint = done.stderr.decode(errors="replace").strip()
        failure = f"`{' '.join(map(str, command))}` failed: {complaint}"
        raise KubeletKitError(f"{failure}; {remedy}" if remedy else failure)
    return done.stdout
