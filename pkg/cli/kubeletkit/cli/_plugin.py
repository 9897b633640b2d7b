"""`kubeletkit plugin`: offer host device files to pods, with no code."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from kubeletkit.cli._output import table
from kubeletkit.core import KubeletPaths, UsageError

if TYPE_CHECKING:
    from kubeletkit.deviceplugin.host import HostResource


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--resource", metavar="NAME", help="such as example.com/fuse")
    source.add_argument("--config", metavar="FILE", type=Path, help="a YAML file of resources")

    what = parser.add_argument_group("with --resource").add_argument
    what("--path", metavar="GLOB", action="extend", nargs="+", help="files to offer, each a device")
    what("--usb", metavar="VENDOR[:PRODUCT[:SERIAL]]", action="append", help="USB devices to offer")
    what("--count", metavar="N", type=int, help="how many pods may share a device (default: 1)")
    what("--permissions", metavar="RWM", help="what containers may do with it (default: rw)")
    what("--together", action="store_true", default=None, help="offer all the files as one device")

    how = parser.add_argument_group("serving").add_argument
    how("--cdi", action="store_true", help="follow a replug, by CDI in $CDI_ROOT or /var/run/cdi")
    how("--kubelet-root", metavar="DIR", help="default: $KUBELET_ROOT or /var/lib/kubelet")
    how("--device-plugins-dir", metavar="DIR", help="default: device-plugins in the root")
    how("--registration", choices=("direct", "watcher"), default="direct", help="default: direct")
    how("--no-heal", action="store_true", help="register again only when the kubelet restarts")
    how("--status-address", metavar="[HOST:]PORT", help="serve /healthz and /metrics there")
    how("--dry-run", action="store_true", help="print what would be offered, and exit")


def run(args: argparse.Namespace) -> int:
    from kubeletkit import deviceplugin
    from kubeletkit.deviceplugin.host import host_plugin

    resources = _resources(args)
    if args.dry_run:
        _show(resources)
    else:
        paths = KubeletPaths(args.kubelet_root, device_plugins=args.device_plugins_dir)
        # The directory with the plugin's socket is the only one that its pod is sure to mount.
        state = paths.device_plugins if args.registration == "direct" else paths.plugins_registry
        cdi = paths.cdi if args.cdi else None
        deviceplugin.run(
            *(host_plugin(resource, state=state, cdi=cdi) for resource in resources),
            paths=paths,
            registration=args.registration,
            heal=not args.no_heal,
            status_address=args.status_address,
        )
    return 0


def _resources(args: argparse.Namespace) -> "list[HostResource]":
    from kubeletkit.deviceplugin.host import HostResource, UsbMatch, load_config

    if args.config:
        for flag in ("path", "usb", "count", "permissions", "together"):
            if getattr(args, flag) is not None:
                raise UsageError(
                    f"--{flag} goes with --resource; with --config, put it in the file"
                )
        return load_config(args.config)
    resource = HostResource(
        args.resource,
        paths=tuple(args.path or ()),
        usb=tuple(map(UsbMatch.parse, args.usb or ())),
        count=1 if args.count is None else args.count,
        permissions="rw" if args.permissions is None else args.permissions,
        together=bool(args.together),
    )
    return [resource]


def _show(resources: "list[HostResource]") -> None:
    from kubeletkit.deviceplugin.host import preview

    rows: list[tuple[object, ...]] = []
    for resource in resources:
        found = [(u.name, ",".join(u.device_files + u.other_files)) for u in preview(resource)]
        rows += [
            (resource.name, name, resource.count, resource.permissions, files)
            for name, files in found or [("<none>", "<none>")]
        ]
    table(("resource", "device", "count", "permissions", "files"), rows)
