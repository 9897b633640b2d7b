"""The programs that a cluster runs: in a cache of the user's.

They are pinned conda-forge builds, but for the versions of Kubernetes that conda-forge lacks.
"""

import asyncio
import contextlib
import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from kubeletkit.cluster._components.nodes import back_ends
from kubeletkit.cluster._errors import ClusterError
from kubeletkit.cluster._options import ClusterOptions
from kubeletkit.cluster._process import run
from kubeletkit.cluster.folder import try_flock
from kubeletkit.core import UsageError
from kubeletkit.internal.linux.trees import remove_tree

KUBERNETES = "1.34.3"

_IN_CONDA_FORGE = ("1.30.3", "1.31.4", "1.32.2", "1.32.3", "1.33.2", "1.33.4", "1.34.0", "1.34.3")

# One prefix a group, so that nobody downloads what their cluster does not run.
_GROUPS = {
    "etcd": ("etcd==3.4.16",),
    "crane": ("crane==0.21.6",),
    "builtin": ("crun==1.27", "conmon==2.2.1"),
    "kubelet": ("runc==1.4.1",),
    "cni": ("cni-plugins==1.3.0",),
    "coredns": ("coredns==1.8.4",),
}
_CONTROL_PLANE = ("kube-apiserver", "kube-scheduler", "kube-controller-manager")
_COMPLETE = ".complete"


def cache_directory() -> Path:
    if chosen := os.environ.get("KUBELETKIT_CACHE"):
        return Path(chosen).resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "kubeletkit"


async def find_programs(options: ClusterOptions) -> dict[str, str]:
    """Returns the path of each program by name, and installs those that are missing."""
    found: dict[str, Path] = {}
    kubernetes, pinned = [*_CONTROL_PLANE], {"etcd": ("etcd", "bin/etcd")}
    optional = ["kubectl"]  # `kubernetes_bin` may lack these.
    for back_end in back_ends(options):
        found |= {name: _from_system(name) for name in back_end.system_programs}
        kubernetes += back_end.kubernetes_programs
        optional += ["kube-proxy"]
        pinned |= {**back_end.pinned_programs, "cni": ("cni", "lib/cni")}
        if os.uname().machine == "x86_64":  # conda-forge builds it for no other.
            pinned["coredns"] = ("coredns", "bin/coredns")
        elif coredns := shutil.which("coredns"):
            found["coredns"] = Path(coredns).absolute()
    if folder := options.kubernetes_bin:
        if missing := [name for name in kubernetes if not os.access(folder / name, os.X_OK)]:
            raise UsageError(f"{folder} has no executable {', '.join(missing)}")
    else:
        folder = await _kubernetes(options.kubernetes or KUBERNETES, [*kubernetes, *optional])
    found |= {name: folder / name for name in kubernetes}
    found |= {name: folder / name for name in optional if (folder / name).exists()}
    prefixes = {group: await _prefix(group, _GROUPS[group]) for group in dict(pinned.values())}
    found |= {name: prefixes[group] / path for name, (group, path) in pinned.items()}
    return {name: str(path) for name, path in found.items()}


async def find_program(name: str) -> Path:
    """Returns a program that only some clusters come to need, and installs it if it is missing."""
    return await _prefix(name, _GROUPS[name]) / "bin" / name


async def kubernetes_version(program: str, flags: Sequence[str] = ()) -> str:
    """Asks a program for its version. It checks `flags` first, which makes this a cheap probe."""
    try:
        _, output = await asyncio.wait_for(run(program, *flags, "--version"), 60)
    except TimeoutError:
        raise UsageError(f"{program} --version did not answer") from None
    except OSError as error:
        raise UsageError(f"cannot run {program}: {error.strerror}") from None
    if match := re.search(r"^Kubernetes v(\d+\.\d+\.\d+)", output, re.MULTILINE):
        return match[1]
    complaint = re.search(r'(?:err="|Error: )(.*?)"?$', output, re.MULTILINE)
    cause = complaint[1] if complaint else "it does not report a Kubernetes version"
    raise UsageError(f"{Path(program).name}: {cause}")


def _from_system(name: str) -> Path:
    if path := shutil.which(name):
        return Path(path).absolute()
    raise ClusterError(
        f"the real kubelet needs {name}, which is not on PATH; install the containerd package "
        "(on Debian and Ubuntu: apt-get install containerd)"
    )


async def _kubernetes(version: str, names: Sequence[str]) -> Path:
    """Returns a folder that has these programs of a version, and maybe others."""
    if version in _IN_CONDA_FORGE:
        specs = f"kubernetes-server=={version}", f"kubernetes-client=={version}"
        return await _prefix("kubernetes", specs) / "bin"
    folder = cache_directory() / "programs" / f"kubernetes-v{version}-{os.uname().machine}"

    def missing() -> list[str]:
        return [name for name in names if not os.access(folder / name, os.X_OK)]

    if missing():
        from kubeletkit.cluster._release_site import download

        async with _installing(folder):
            if missing():
                await download(version, missing(), folder)
    return folder


async def _prefix(group: str, specs: Sequence[str]) -> Path:
    digest = hashlib.sha256(" ".join((*specs, os.uname().machine)).encode()).hexdigest()[:8]
    prefix = cache_directory() / "programs" / f"{group}-{digest}"
    if not _is_usable(prefix):
        async with _installing(prefix):
            if not _is_usable(prefix):
                (prefix / _COMPLETE).unlink(missing_ok=True)
                remove_tree(prefix)
                await _install(specs, prefix)
                (prefix / _COMPLETE).touch()
    return prefix


@contextlib.asynccontextmanager
async def _installing(folder: Path) -> AsyncIterator[None]:
    """Holds a folder's lock. Whoever held it before may have installed what is wanted."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_name(f"{folder.name}.lock").open("w") as lock:
            # A thread that is blocked in flock could not be cancelled.
            while not try_flock(lock.fileno()):  # noqa: ASYNC110
                await asyncio.sleep(0.2)
            yield
    except OSError as error:
        raise ClusterError(
            f"cannot install into {folder}: {error.strerror}; set KUBELETKIT_CACHE to a folder "
            "that you can write to"
        ) from None


def _is_usable(prefix: Path) -> bool:
    """Whether a prefix is complete, and does not depend on a place that it was copied from.

    Installing writes the prefix's path into some files, such as the place of crun's libraries.
    Each package's record says whether it has such files, and through which cache it came.
    """
    try:
        records = (json.loads(file.read_bytes()) for file in prefix.glob("conda-meta/*.json"))
        return (prefix / _COMPLETE).exists() and all(
            Path(record["extracted_package_dir"]).parent == _packages()
            for record in records
            if any(file.get("prefix_placeholder") for file in record["paths_data"]["paths"])
        )
    except (OSError, ValueError, KeyError):
        return False


def _packages() -> Path:
    return (cache_directory() / "conda/packages").resolve()


async def _install(specs: Sequence[str], prefix: Path) -> None:
    import rattler

    wanted = ", ".join(spec.replace("==", " ") for spec in specs)
    print(f"Installing {wanted} from conda-forge, once, into {prefix}", file=sys.stderr)
    try:
        records = await rattler.solve(
            ["conda-forge"],
            specs,
            gateway=rattler.Gateway(cache_dir=cache_directory() / "conda/repodata"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records,
            prefix,
            cache_dir=_packages(),
            execute_link_scripts=False,
            show_progress=sys.stderr.isatty(),
        )
    except Exception as error:  # Rattler's errors have no common base.
        raise ClusterError(f"cannot install {wanted} from conda-forge: {error}") from error
