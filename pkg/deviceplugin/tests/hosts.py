"""A made-up machine for `kubeletkit plugin`, and what its containers would get."""

import shutil
from pathlib import Path

import pytest

# Device files that any machine has, to which a made-up sysfs gives other meanings.
NUMBERS = {"/dev/null": "1:3", "/dev/zero": "1:5", "/dev/full": "1:7"}
BOTH_WAYS = pytest.mark.parametrize("cdi", [False, True], ids=["paths", "cdi"])


def write(folder, **facts):
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in facts.items():
        (folder / name).write_text(f"{value}\n")


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(target)


class Machine:
    """A made-up /sys and /dev. A stick's file holds its label, so a test can see which it got."""

    def __init__(self, root):
        self.root = root

    def plug(self, label, port, address, vendor="1a6e", serial=None):
        facts = {"idVendor": vendor, "idProduct": "089a", "busnum": 1, "devnum": address}
        serial = label if serial is None else serial
        write(self.root / "sys/bus/usb/devices" / port, serial=serial, **facts)
        write(self.root / "dev/bus/usb/001", **{f"{address:03}": label})

    def unplug(self, port):
        folder = self.root / "sys/bus/usb/devices" / port
        address = int((folder / "devnum").read_text())
        shutil.rmtree(folder)
        (self.root / f"dev/bus/usb/001/{address:03}").unlink()

    def attach(self, name, node, entry, facts):
        """Makes dev/NAME the device file `node`, which sysfs describes at `entry`."""
        devices = self.root / "sys/devices"
        write(devices / entry)
        for path, value in facts.items():
            write((devices / path).parent, **{Path(path).name: value})
        link(devices / entry / "device", "../..")
        link(self.root / "sys/dev/char" / NUMBERS[node], devices / entry)
        link(self.root / "dev" / name, node)

    def adapter(self, serial, port, name, node):
        facts = {"idVendor": "0403", "idProduct": "6001", "serial": serial}
        entry = f"usb1/{port}/{port}:1.0/{name}/tty/{name}"
        self.attach(name, node, entry, {f"usb1/{port}/{k}": v for k, v in facts.items()})


def labels(files):
    return {path: Path(host).read_text().strip() for path, host in files.items()}


def ids(manager):
    return sorted(device.id for device in manager.allocatable())
