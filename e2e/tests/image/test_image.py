"""Builds deploy/Containerfile with buildah, and runs the chart from it. It downloads nothing.

It needs root, `buildah` and `helm` on PATH, and a folder of wheels in $KUBELETKIT_E2E_WHEELS: see
docs/deploy.md. The base image is made of this machine's Python.
"""

import ensurepip
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from kubeletkit.cluster import local_cluster

from ..clusters import command
from ..deployments import OPTIONS, ROOT, serve_every_mode
from ..images import interpreter_files, layer, with_libraries

PRODUCTION, FULL = "localhost/kubeletkit:0.1.0", "localhost/kubeletkit:0.1.0-full"


class Buildah:
    """Keeps its images in a folder of the test's, and needs no container runtime."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
        (folder / "pip.conf").write_text("[global]\nno-index = true\nfind-links = /wheels\n")
        (folder / "registries.conf").touch()
        self.policy = f"--signature-policy={folder}/policy.json"
        wheels = Path(os.environ["KUBELETKIT_E2E_WHEELS"]).resolve()
        self.sealed = ["--isolation=chroot", f"--volume={wheels}:/wheels:ro"]
        self.sealed += [f"--volume={folder}/pip.conf:/etc/pip.conf:ro"]

    def __call__(self, *words, status=0):
        storage = [f"--root={self.folder}/images", f"--runroot={self.folder}/run"]
        storage += ["--storage-driver=vfs", f"--registries-conf={self.folder}/registries.conf"]
        done = subprocess.run(["buildah", *storage, *words], capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return (done.stderr if status else done.stdout).strip()

    def build(self, tag, context, *flags):
        self("build", self.policy, *self.sealed, "--pull-never", f"--tag={tag}", *flags, context)

    def shell(self, image):
        container = self("from", self.policy, "--pull-never", image)
        return lambda line, **how: self("run", *self.sealed, container, "sh", "-ec", line, **how)

    def load(self, image, cluster):
        archive = self.folder / "image.tar"
        self("push", self.policy, image, f"oci-archive:{archive}:{image}")
        subprocess.run(command("load", f"--dir={cluster.directory}", archive), check=True)
        archive.unlink()


def write_base(folder):
    """What the Containerfile asks of its base: python3 with pip, sh and grep."""
    folder.mkdir()
    programs = {f"/bin/{name}": shutil.which(name) for name in ("sh", "grep", "du")}
    # grpcio's wheel counts on the system for the C++ library.
    known = subprocess.check_output(["/sbin/ldconfig", "-p"], text=True)
    needed = re.findall(r"=> (\S+/lib(?:stdc\+\+|pthread|dl|rt|util)\.so\.\d+)\n", known)
    files = with_libraries(interpreter_files() | programs | {path: path for path in needed})
    (folder / "files.tar").write_bytes(layer(files))
    (pip,) = Path(ensurepip.__file__).parent.glob("_bundled/pip-*.whl")
    zipfile.ZipFile(pip).extractall(folder / "pip")
    (folder / "Containerfile").write_text(
        "FROM scratch\nADD files.tar /\nWORKDIR /tmp\nWORKDIR /\n"
        f"COPY pip {Path(os.__file__).parent}/site-packages\nENV PATH={sys.base_prefix}/bin:/bin\n"
    )


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    buildah = Buildah(folder := tmp_path_factory.mktemp("buildah"))
    try:
        write_base(folder / "base")
        buildah.build("localhost/base", folder / "base")
        flags = (f"--file={ROOT}/deploy/Containerfile", "--build-arg=BASE=localhost/base")
        buildah.build(PRODUCTION, ROOT, *flags, "--target=production")
        buildah.build(FULL, ROOT, *flags)
        yield buildah
    finally:
        shutil.rmtree(folder)


def megabytes(shell):
    return int(shell("du -sb /opt/kubeletkit").split()[0]) / 1e6


def test_the_production_image_has_at_most_80_mb_of_packages(buildah):
    size = megabytes(buildah.shell(PRODUCTION))
    print(f"production: {size:.1f} MB")
    assert 0 < size <= 80


def test_it_says_what_it_lacks_and_takes_more_packages(buildah):
    shell = buildah.shell(PRODUCTION)
    for line in ("cluster up", "e2e pod_resize", "check dra-driver -- true"):
        said = shell(f"kubeletkit {line}", status=1)
        assert said.startswith("kubeletkit: this command needs the Python module"), said
    assert "null" in shell("kubeletkit plugin --resource example.com/a --path /dev/null --dry-run")
    assert shell("python3 -m pip install -q absl-py; python3 -c 'import absl; print(1)'") == "1"


def test_the_default_image_has_every_dependency(buildah):
    shell = buildah.shell(FULL)
    print(f"full: {megabytes(shell):.1f} MB")
    assert shell("python3 -m pip check") == "No broken requirements found."
    assert shell("kubeletkit e2e --help").startswith("usage: kubeletkit e2e")


async def test_every_mode_of_the_chart_runs_from_it_or_from_an_example_built_on_it(buildah):
    images = {"ours": PRODUCTION, "plugin": "localhost/plugin:1", "driver": "localhost/driver:1"}
    buildah.build(images["plugin"], ROOT / "examples/device-plugin")
    buildah.build(images["driver"], ROOT / "examples/dra-driver")
    async with local_cluster(OPTIONS) as cluster:
        for image in images.values():
            buildah.load(image, cluster)
        await serve_every_mode(
            cluster, **{role: {"image": image} for role, image in images.items()}
        )
