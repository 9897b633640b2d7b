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
    what("--usb-files", metavar="KINDS", help="also bring their tty, event, hidraw or video files")
    what("--count", metavar="N", type=int, help="how many pods may share a device (default: 1)")
    what("--permissions", metavar="RWM", help="what containers may do with it (default: rw)")
    what("--together", action="store_true", default=None, help="offer all the files as one device")

    how = parser.add_argument_group("serving").add_argument
    how("--cdi", action="store_true", help="follow a replug, by CDI in $CDI_ROOT or /var/run/cdi")
    how("--dra", action="store_true", help="serve each resource as a DRA driver, not as a plugin")
    how("--kubelet-root", metavar="DIR", help="default: $KUBELET_ROOT or /var/lib/kubelet")
    how("--status-address", metavar="[HOST:]PORT", help="serve /healthz and /metrics there")
    how("--dry-run", action="store_true", help="print what would be offered, and exit")

    plugin = parser.add_argument_group("without --dra").add_argument
    plugin("--device-plugins-dir", metavar="DIR", help="default: device-plugins in the root")
    plugin(
        "--registration", choices=("direct", "watcher"), default="direct", help="default: direct"
    )
    plugin("--no-heal", action="store_true", help="register again only when the kubelet restarts")

    driver = parser.add_argument_group("with --dra").add_argument
    driver("--node-name", metavar="NAME", help="default: $NODE_NAME")
    driver("--kubeconfig", metavar="FILE", help="default: kubectl's, or the pod's service account")


def run(args: argparse.Namespace) -> int:
    from kubeletkit import deviceplugin
    from kubeletkit.deviceplugin.host import host_plugin

    resources = _resources(args)
    if args.dra:
        _run_drivers(args, resources)
    elif args.node_name or args.kubeconfig:
        raise UsageError("--node-name and --kubeconfig go with --dra")
    elif args.dry_run:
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


def _run_drivers(args: argparse.Namespace, resources: "list[HostResource]") -> None:
    from kubeletkit import dra
    from kubeletkit.hostdriver import host_drivers

    if args.device_plugins_dir or args.registration != "direct" or args.no_heal:
        raise UsageError("--device-plugins-dir, --registration and --no-heal do not go with --dra")
    paths = KubeletPaths(args.kubelet_root)
    drivers = host_drivers(resources, paths.cdi)
    if args.dry_run:
        rows = []
        for driver in drivers:
            found = [
                (device.name, " ".join(f"{k}={v}" for k, v in device.attributes.items()))
                for device in driver.scan()
            ]
            rows += [(driver.name, *each) for each in found or [("<none>", "<none>")]]
        table(("driver", "device", "attributes"), rows)
    else:
        dra.run(
            *drivers,
            paths=paths,
            node_name=args.node_name,
            kubeconfig=args.kubeconfig,
            status_address=args.status_address,
        )


def _resources(args: argparse.Namespace) -> "list[HostResource]":
    from kubeletkit.deviceplugin.host import HostResource, UsbMatch, load_config

    if args.config:
        for flag in ("path", "usb", "usb-files", "count", "permissions", "together"):
            if getattr(args, flag.replace("-", "_")) is not None:
                raise UsageError(
                    f"--{flag} goes with --resource; with --config, put it in the file"
                )
        return load_config(args.config)
    files = () if args.usb_files is None else tuple(map(str.strip, args.usb_files.split(",")))
    if files and not args.usb:
        raise UsageError("--usb-files goes with --usb")
    resource = HostResource(
        args.resource,
        paths=tuple(args.path or ()),
        usb=tuple(UsbMatch.parse(text, files) for text in args.usb or ()),
        count=1 if args.count is None else args.count,
        permissions="rw" if args.permissions is None else args.permissions,
        together=bool(args.together),
    )
    return [resource]


def _show(resources: "list[HostResource]") -> None:
    from kubeletkit.deviceplugin.host import preview

    rows: list[tuple[object, ...]] = []
    for resource in resources:
        found = [
            (u.name, ",".join(":".join(dict.fromkeys(p)) for f in u.files for p in f.places))
            for u in preview(resource)
        ]
        rows += [
            (resource.name, name, resource.count, resource.permissions, files)
            for name, files in found or [("<none>", "<none>")]
        ]
    table(("resource", "device", "count", "permissions", "files"), rows)
