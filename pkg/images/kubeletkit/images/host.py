"""The host image: the machine's programs and one Python environment, read-only.

Everything keeps its path, since venvs, shebangs and symlink farms hold absolute ones. The
directories above a bind are the image's own, so a private home directory neither shows its other
files nor shuts out a container's user.
"""

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

HOST_IMAGE = "kubeletkit.invalid/host"
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store", "/etc/alternatives")
# Installing a package replaces this file, and a bind mount does not survive that.
_COPIED = ("/etc/ld.so.cache",)
_TOO_WIDE = ("/", "/dev", "/etc", "/home", "/proc", "/run", "/sys", "/tmp", "/var", "/var/tmp")
_LAUNCHERS = "/.kubeletkit/bin"
_MAX_LINK_HOPS = 40
_ETC = {
    "/etc/passwd": "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n",
    "/etc/group": "root:x:0:\nnogroup:x:65534:\n",
    "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    "/etc/os-release": 'ID=kubeletkit\nNAME="kubeletkit host image"\n',
}


@dataclass(frozen=True, slots=True)
class HostImage:
    """A nearly empty root, and what to mount on it. All paths are absolute."""

    binds: tuple[str, ...]
    """Directories and files to bind read-only at their own paths, parents first.

    One lies within another only if it is a mount, which would stay writable in its parent's bind.
    """
    links: Mapping[str, str]
    files: Mapping[str, str]
    """Generated text files. Those that start with `#!` are programs."""
    env: Mapping[str, str]

    def write_root(self, root: Path) -> None:
        """Fill an empty directory with the links, the files and a mount point for each bind."""

        def place(path: str) -> Path:
            target = root / path.lstrip("/")
            target.parent.mkdir(parents=True, exist_ok=True)
            return target

        for path in ("/root", "/tmp", "/var/tmp", "/run"):
            place(path).mkdir(exist_ok=True)
        for path in self.binds:
            if os.path.isdir(path):
                place(path).mkdir(exist_ok=True)
            else:
                place(path).touch()
        for path, text in self.files.items():
            place(path).write_text(text)
            place(path).chmod(0o755 if text.startswith("#!") else 0o644)
        for path in filter(os.path.isfile, _COPIED):
            shutil.copy(path, place(path))
        for directory, _, _ in os.walk(root):
            os.chmod(directory, 0o755)
        for path, target in ({"/var/run": "../run"} | dict(self.links)).items():
            for parent in place(path).relative_to(root).parents:
                (root / parent).chmod(0o755)
            if not os.path.lexists(place(path)):
                place(path).symlink_to(target)
        for path in ("/tmp", "/var/tmp"):
            place(path).chmod(0o1777)


def host_image(
    executable: str | None = None,
    prefixes: Sequence[str] | None = None,
    search_path: Sequence[str] | None = None,
    mount_table: Path = Path("/proc/self/mounts"),
) -> HostImage:
    """Describe the image for a Python environment, by default the running one.

    `prefixes` are the base installation and then the venv, and `search_path` is its `sys.path`.
    """
    executable = os.path.abspath(executable or sys.executable)
    prefixes = prefixes or (sys.base_prefix, sys.prefix)
    entries = [
        entry
        for entry in dict.fromkeys(map(os.path.abspath, search_path or _search_path()))
        if os.path.exists(entry) and not _too_wide(entry)
    ]
    view = _View()
    # In Bazel's runfiles the base installation is a farm of links to the one that holds the files.
    installation = os.path.realpath(f"{prefixes[0]}/bin/python3").rpartition("/bin/")[0]
    for path in (*_SYSTEM, *prefixes, installation, *entries, executable):
        view.expose(path)
    for entry in entries:
        if not _within(entry, (prefixes[0], "/usr")):
            view.follow_links(entry)
        for project in _editable_projects(entry):
            view.expose(project)

    programs = os.path.dirname(executable)
    launchers = {}
    for name in ("python", "python3"):
        if os.path.realpath(f"{programs}/{name}") == os.path.realpath(executable):
            view.expose(f"{programs}/{name}")
        else:
            launchers[f"{_LAUNCHERS}/{name}"] = f'#!/bin/sh\nexec {shlex.quote(executable)} "$@"\n'
    env = {
        "PATH": ":".join([_LAUNCHERS] * bool(launchers) + [programs, DEFAULT_PATH]),
        "LANG": "C.UTF-8",
        "PYTHONUNBUFFERED": "1",
    }
    if extra := [entry for entry in entries if not _within(entry, prefixes)]:
        env["PYTHONPATH"] = ":".join(extra)
    outermost = {b for b in view.binds if not _within(os.path.dirname(b), view.binds)}
    mounts = (path for path in _mount_points(mount_table) if _within(path, outermost))
    binds = tuple(sorted({*outermost, *filter(os.path.exists, mounts)}))
    links = {path: target for path, target in view.links.items() if not _within(path, binds)}
    return HostImage(binds, links, _ETC | launchers, env)


class _View:
    """Collects the binds and links that make chosen paths resolve as they do on the host."""

    def __init__(self) -> None:
        self.binds: set[str] = set()
        self.links: dict[str, str] = {}
        self._seen: set[str] = set()

    def expose(self, path: str) -> None:
        if path not in self._seen and os.path.exists(path):
            self._seen.add(path)
            real = self._resolve(path)
            if not _too_wide(real):
                self.binds.add(real)

    def follow_links(self, entry: str) -> None:
        """Expose what the symlinks below a `sys.path` entry lead to.

        A farm mirrors a few trees link by link, so each tree is bound once, not each file.
        """
        for link in _symlinks(entry):
            suffix = link.removeprefix(entry)
            for _ in range(_MAX_LINK_HOPS):
                target = os.path.join(os.path.dirname(link), os.readlink(link))
                tree = target.removesuffix(suffix)
                if tree and not _too_wide(os.path.realpath(tree)):
                    self.expose(tree)
                # The tree may be a farm too, with links at any depth.
                link = os.path.join(self._resolve(os.path.dirname(target)), Path(target).name)
                if not os.path.islink(link):
                    if not _within(link, self.binds):
                        tree = link.removesuffix(suffix)
                        self.expose(tree if tree and not _too_wide(tree) else link)
                    break
                self.links[link] = os.readlink(link)

    def _resolve(self, path: str) -> str:
        """The real path, noting each link on the way."""
        real, pending, hops = "/", path.split("/")[::-1], 0
        while pending and hops < _MAX_LINK_HOPS:
            step = os.path.normpath(os.path.join(real, pending.pop()))
            if os.path.islink(step):
                target = self.links[step] = os.readlink(step)
                pending += target.split("/")[::-1]
                real, hops = "/" if target.startswith("/") else real, hops + 1
            else:
                real = step
        return real


def _search_path() -> list[str]:
    """`sys.path`, less the working directory, which `python -m` adds whatever it holds."""
    asked = {os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(":") if p}
    first = [p for p in sys.path[:1] if p and (p != os.getcwd() or p in asked)]
    return first + [entry for entry in sys.path[1:] if entry]


def _mount_points(table: Path) -> Iterator[str]:
    for line in table.read_bytes().splitlines():
        escaped = line.split(b" ")[1]
        yield os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), escaped))


def _symlinks(directory: str) -> Iterator[str]:
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_symlink():
                # A workspace links to all of its build output, which nothing imports.
                if entry.is_file() or (entry.is_dir() and _may_hold_code(entry.name)):
                    yield entry.path
            elif entry.is_dir() and entry.name != "__pycache__" and _may_hold_code(entry.name):
                yield from _symlinks(entry.path)


def _may_hold_code(name: str) -> bool:
    return not name.startswith((".", "bazel-"))


def _editable_projects(entry: str) -> Iterator[str]:
    """Projects installed in place, which an import hook can serve with no `sys.path` entry."""
    for file in Path(entry).glob("*.dist-info/direct_url.json"):
        with suppress(OSError, ValueError, KeyError):
            origin = json.loads(file.read_text())
            if origin["dir_info"]["editable"]:
                yield unquote(urlsplit(origin["url"]).path)


def _too_wide(path: str) -> bool:
    return path in _TOO_WIDE or path == os.path.expanduser("~")


def _within(path: str, directories: Sequence[str] | set[str]) -> bool:
    while path not in directories:
        if path == (path := os.path.dirname(path)):
            return False
    return True
