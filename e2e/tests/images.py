"""Stands in for a container builder: an example's Containerfile, on this Python environment."""

import hashlib
import io
import json
import os
import re
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

OCI = "application/vnd.oci.image"
SITE = "/opt/kubeletkit/lib"
UNUSED = {"test", "tests", "idlelib", "lib2to3", "ensurepip", "tkinter", "site-packages"}

# A fresh process tells which packages the examples need, so that the image stays small.
FIND_PACKAGES = """
import json, sys
import asyncinotify, prometheus_client, yaml
import kubeletkit.deviceplugin, kubeletkit.dra._instance, kubeletkit.internal.kube
print(json.dumps([
    path
    for name, module in sys.modules.items()
    if "." not in name and name not in sys.stdlib_module_names and not name.startswith("__")
    for path in getattr(module, "__path__", None) or [getattr(module, "__file__", None)]
    if path
]))
"""


def write_image(archive, name, example):
    """Writes an OCI archive, which has every file that it runs, from `example`'s Containerfile."""
    recipe = (example / "Containerfile").read_text()
    copied = {to: example / source for source, to in re.findall(r"(?m)^COPY (\S+) (\S+)", recipe)}
    config = {
        "Entrypoint": json.loads(re.search(r"(?m)^ENTRYPOINT (.*)", recipe)[1]),
        "Env": [f"PATH={sys.base_prefix}/bin", f"PYTHONPATH={SITE}", "PYTHONUNBUFFERED=1"],
    }
    with tarfile.open(archive, "w") as tar:

        def add(path, content):
            member = tarfile.TarInfo(path)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))

        def blob(kind, content):
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            digest = hashlib.sha256(data).hexdigest()
            add(f"blobs/sha256/{digest}", data)
            return {"mediaType": f"{OCI}.{kind}", "digest": f"sha256:{digest}", "size": len(data)}

        layers = [blob("layer.v1.tar", layer(files)) for files in (python_files(), copied)]
        image = {
            "os": "linux",
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine],
            "config": config,
            "rootfs": {"type": "layers", "diff_ids": [each["digest"] for each in layers]},
        }
        manifest = {"schemaVersion": 2, "config": blob("config.v1+json", image), "layers": layers}
        entry = blob("manifest.v1+json", manifest)
        entry["annotations"] = {"io.containerd.image.name": name}
        add("index.json", json.dumps({"schemaVersion": 2, "manifests": [entry]}).encode())
        add("oci-layout", b'{"imageLayoutVersion": "1.0.0"}')


def python_files():
    """The interpreter, its libraries and our packages: each file's source, by its new path."""
    files = interpreter_files()
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    for source in json.loads(
        subprocess.check_output([sys.executable, "-c", FIND_PACKAGES], env=env)
    ):
        target = f"{SITE}/{Path(source).name}"
        files |= {target + path.removeprefix(source): path for path in files_below(source)}
    return with_libraries(files)


def interpreter_files():
    stdlib = files_below(sysconfig.get_path("stdlib"))
    return {f"{sys.base_prefix}/bin/python3": sys.executable} | {path: path for path in stdlib}


def with_libraries(files):
    programs = [source for path, source in files.items() if re.search(r"/bin/|\.so(\.|$)", path)]
    linked = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    return files | {os.path.normpath(path): path for path in re.findall(r"(/\S+) \(0x", linked)}


def files_below(top):
    if os.path.isfile(top):
        yield top
    for folder, children, names in os.walk(top, followlinks=True):
        children[:] = [c for c in children if c not in UNUSED and not c.startswith("config-")]
        yield from (f"{folder}/{name}" for name in names if ".opt-" not in name)


def layer(files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for target, source in files.items():
            status, member = os.stat(source), tarfile.TarInfo(target.lstrip("/"))
            # Compiled files count only while their sources keep their times.
            member.size, member.mtime, member.mode = status.st_size, int(status.st_mtime), 0o755
            with open(source, "rb") as file:
                tar.addfile(member, file)
    return data.getvalue()
