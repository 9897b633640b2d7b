"""Where a kubelet keeps its sockets."""

import os
from dataclasses import dataclass
from pathlib import Path

StrPath = str | os.PathLike[str]


@dataclass(frozen=True, init=False)
class KubeletPaths:
    """The directories of one kubelet, as absolute paths.

    `root` defaults to `$KUBELET_ROOT` or `/var/lib/kubelet`, and `cdi` to `$CDI_ROOT` or
    `/var/run/cdi`. The others lie below `root` unless given. A real kubelet's `--root-dir` does
    not move `device-plugins`, so pass that one too when the root is elsewhere.
    """

    root: Path
    device_plugins: Path
    plugins_registry: Path
    plugins: Path
    pod_resources: Path
    cdi: Path

    def __init__(
        self,
        root: StrPath | None = None,
        *,
        device_plugins: StrPath | None = None,
        plugins_registry: StrPath | None = None,
        plugins: StrPath | None = None,
        pod_resources: StrPath | None = None,
        cdi: StrPath | None = None,
    ) -> None:
        base = Path(root or os.environ.get("KUBELET_ROOT") or "/var/lib/kubelet")
        for field, path in {
            "root": base,
            "device_plugins": device_plugins or base / "device-plugins",
            "plugins_registry": plugins_registry or base / "plugins_registry",
            "plugins": plugins or base / "plugins",
            "pod_resources": pod_resources or base / "pod-resources",
            "cdi": cdi or os.environ.get("CDI_ROOT") or "/var/run/cdi",
        }.items():
            object.__setattr__(self, field, Path(path).absolute())

    @property
    def kubelet_socket(self) -> Path:
        """Where device plugins call `Register`."""
        return self.device_plugins / "kubelet.sock"

    @property
    def pod_resources_socket(self) -> Path:
        """Where the pod resources API is served."""
        return self.pod_resources / "kubelet.sock"
