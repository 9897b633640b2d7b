"""Pulled images, kept for all of a user's clusters.

An archive is named for its repository and digest, and never changes. Whoever holds its lock writes
it beside its place and then renames it, so a kill leaves only a draft, which the next pull
replaces. Readers take no lock: they hold the file open.
"""

import asyncio
import fcntl
import hashlib
import os
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from kubeletkit.images.keyring import ANONYMOUS, Credential
from kubeletkit.images.pull_socket import PullError
from kubeletkit.images.reference import Reference
from kubeletkit.images.store import MAX_BYTES
from kubeletkit.internal.linux import ARCHITECTURE
from kubeletkit.internal.store import Checkpoint, CorruptCheckpoint
from kubeletkit.internal.tasks import Tasks

_KEPT_PROOFS = 16


@dataclass(frozen=True)
class _Answer:
    """What a registry last said that a name stands for, and to whom."""

    digest: str
    proofs: tuple[str, ...]


class ImageCache:
    def __init__(self, directory: Path) -> None:
        self._directory = directory / f"v1-{ARCHITECTURE}"

    def archive(self, image: Reference) -> Path:
        return self._path(image, ".tar")

    async def fill(
        self, image: Reference, download: Callable[[Path], Awaitable[None]], patience: float
    ) -> None:
        """Has `download` write the archive of a digest, unless another process does so first.

        Raises `TimeoutError` once it has not grown for `patience` seconds, whoever writes it.
        """
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        draft = self._path(image, ".partial")
        with self._path(image, ".lock").open("w") as lock:
            try:
                async with asyncio.timeout(patience) as deadline, Tasks() as tasks:
                    tasks.spawn(_extend_while_growing(deadline, draft, patience))
                    while not _try_lock(lock.fileno()):  # noqa: ASYNC110
                        await asyncio.sleep(0.05)  # A thread in flock could not be cancelled.
                    if self.archive(image).exists():
                        return
                    draft.unlink(missing_ok=True)
                    await download(draft)
                with draft.open("rb") as file:
                    await asyncio.to_thread(os.fdatasync, file.fileno())
                draft.rename(self.archive(image))
            finally:
                if _try_lock(lock.fileno()):
                    draft.unlink(missing_ok=True)

    def remember(self, name: Reference, digest: str, credential: Credential) -> None:
        """Notes a registry's answer. Of two notes at once one may be lost, which only denies."""
        before = self._answer(name)
        earlier = before.proofs if before and before.digest == digest else ()
        if (proof := _proof(name, credential)) not in earlier:
            answer = _Answer(digest, (proof, *earlier)[:_KEPT_PROOFS])
            self._record(name).save(asdict(answer))

    def recall(
        self, name: Reference, credentials: Iterable[Credential]
    ) -> tuple[str, Credential] | None:
        """The digest that a name last had, if it is here and one of these was given it."""
        if (answer := self._answer(name)) and self.archive(name.at(answer.digest)).exists():
            for credential in credentials:
                if _proof(name, credential) in answer.proofs:
                    return answer.digest, credential
        return None

    def _answer(self, name: Reference) -> _Answer | None:
        with suppress(CorruptCheckpoint):  # The next pull writes it again.
            return self._record(name).load_as(_Answer)
        return None

    def _record(self, name: Reference) -> Checkpoint:
        return Checkpoint(self._path(name, ".json"), kind="CachedName", version=1, sync=False)

    def _path(self, image: Reference, suffix: str) -> Path:
        return self._directory / (hashlib.sha256(str(image).encode()).hexdigest() + suffix)


def _proof(name: Reference, credential: Credential) -> str:
    """A slow hash, since a CI system may keep the cache where others can read it."""
    if credential == ANONYMOUS:
        return "anonymous"
    secret, salt = credential.fingerprint.encode(), str(name).encode()
    return hashlib.scrypt(secret, salt=salt, n=1 << 14, r=8, p=1).hex()


def _try_lock(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


async def _extend_while_growing(deadline: asyncio.Timeout, file: Path, patience: float) -> None:
    size = 0
    while not deadline.expired():
        with suppress(FileNotFoundError):
            before, size = size, file.stat().st_size
            if size > MAX_BYTES:
                raise PullError(f"the image is larger than {MAX_BYTES >> 30} GiB")
            if size > before:
                deadline.reschedule(asyncio.get_running_loop().time() + patience)
        await asyncio.sleep(min(patience / 4, 1))
