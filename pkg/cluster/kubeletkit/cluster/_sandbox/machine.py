"""Shows a node's processes the hardware that it simulates."""

import hashlib
import shutil
from pathlib import Path

# A tree is never deleted, since containers from before a change of machine still have it mounted.
_TREES = Path("/run/kubeletkit/machines")


class Hardware:
    def __init__(self) -> None:
        self._shown: str | None = None

    def show(self, spec: str | None) -> None:
        """Makes /sys and /proc describe this machine, or with None the real one."""
        if spec == self._shown:
            return
        from kubeletkit.machine import file, sysfs  # Late, so that a plain start is quick.
        from kubeletkit.machine.sysfs import tree

        sysfs.show(None)
        self._shown = None
        if spec is not None:
            folder = _TREES / hashlib.sha256(spec.encode()).hexdigest()
            if not folder.exists():
                shutil.rmtree(draft := _TREES / "draft", ignore_errors=True)
                tree.write(file.load(spec), draft)
                draft.rename(folder)
            sysfs.show(folder)
        self._shown = spec
