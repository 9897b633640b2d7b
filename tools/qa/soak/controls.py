"""How the soak steers its plugin and driver, and hears what their hooks saw.

It is all files in one folder, so that orders and records outlive a program that is killed.
"""

import contextlib
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Controls:
    """One program's flags, such as `hang.prepare`, `unhealthy.w0` or `missing.card-7`."""

    folder: Path

    def flip(self, flag: str) -> None:
        file = self.folder / flag
        file.unlink() if file.exists() else file.touch()

    @contextlib.contextmanager
    def raised(self, flag: str) -> Iterator[None]:
        (self.folder / flag).touch()
        try:
            yield
        finally:
            (self.folder / flag).unlink()

    def is_hanging(self, hook: str) -> bool:
        return bool((self.folder / f"hang.{hook}").stat().st_size)

    def hang_if_told(self, hook: str) -> None:
        """For a hook: block its thread, as a vendor's library would, while its flag is raised."""
        flag = self.folder / f"hang.{hook}"
        with contextlib.suppress(FileNotFoundError), flag.open("r+") as file:
            print("hanging", file=file, flush=True)
            while flag.exists():
                time.sleep(_POLL_SECONDS)

    def device_flags(self) -> Iterator[set[str]]:
        """For `devices`: the flags now, and again at each change."""
        before = None
        while True:
            if (flags := {file.name for file in self.folder.glob("*.*")}) != before:
                yield (before := flags)
            time.sleep(_POLL_SECONDS)
            # Not before the first list, without which no other hook would be called.
            self.hang_if_told("devices")

    @property
    def records(self) -> Path:
        """A line of JSON for each `record`, in the order in which they were made."""
        return self.folder / "records"

    def record(self, **facts: object) -> None:
        with self.records.open("ab", buffering=0) as file:
            file.write(json.dumps(facts).encode() + b"\n")
