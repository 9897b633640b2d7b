"""The kubelet's image manager: gives a container its image, as its pull policy says.

A loaded image always wins. Any other is pulled by the cluster's puller, in a task that belongs to
one container, so that its pod's worker stays free to resize or delete the pod. That task also
sits out the back-off after a failure, and wakes the worker whenever it has news.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from kubeletkit.core import KubeletKitError
from kubeletkit.images import keyring, pull_socket
from kubeletkit.images.host import HOST_IMAGE
from kubeletkit.images.keyring import Credential
from kubeletkit.images.pull_socket import Pulled, Request
from kubeletkit.images.pulled import PullRecords
from kubeletkit.images.reference import InvalidName, Reference
from kubeletkit.images.store import Image, ImageStore, canonical_name
from kubeletkit.internal.kube import ApiError, Client, url
from kubeletkit.internal.model import Json, namespace
from kubeletkit.internal.tasks import Tasks
from kubeletkit.runtime import StartFailure

FIRST_BACK_OFF = 10.0
_LONGEST_BACK_OFF = 300.0
# A kubelet shows ErrImagePull until its next look at the pod, and ImagePullBackOff from then on.
_SHARE_AS_ERROR = 0.2
_LONGEST_AS_ERROR = 10.0

Emit = Callable[[str, str, str], None]
"""Sends an event about a container: its type, reason and message."""


class NodeImages:
    """The images on the node. Without the puller's `socket`, it has only those that are loaded."""

    def __init__(self, directory: Path, socket: Path | None) -> None:
        self.loaded = ImageStore(directory)
        self.socket = socket
        self._pulled = ImageStore(directory / "pulled")
        self._records = PullRecords(directory)
        self._unpacking: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def pulled_before(self, name: str, credentials: list[Credential]) -> Image | None:
        """An image that is on the node, unless it is private and these did not get it there."""
        record = self._records.get(name)
        return self._unpacked(record.reference) if record and record.admits(credentials) else None

    async def pull(self, request: Request) -> tuple[Image, Pulled]:
        async def keep(pulled: Pulled) -> tuple[Image, Pulled]:
            async with self._unpacking[pulled.reference]:
                while not (image := self._unpacked(pulled.reference)):
                    archive = Path(pulled.archive)
                    await asyncio.to_thread(self._pulled.load, archive, pulled.reference)
            self._records.add(request.image, pulled)
            return image, pulled

        assert self.socket is not None
        return await pull_socket.pull(self.socket, request, keep)

    def _unpacked(self, reference: str) -> Image | None:
        image = self._pulled.get(reference)
        return image and replace(image, id=reference)  # As containerd reports a pulled image.


@dataclass
class _Pull:
    name: str
    task: asyncio.Task[None] | None = None
    outcome: Image | StartFailure | None = None
    back_off: float = 0


class PodImages:
    """Finds the images of one pod's containers. `close` ends its pulls."""

    def __init__(
        self, images: NodeImages, client: Client, tasks: Tasks, wake: Callable[[], None]
    ) -> None:
        self._images = images
        self._client = client
        self._tasks = tasks
        self._wake = wake
        self._pulls: dict[str, _Pull] = {}

    async def ensure(self, pod: Json, container: Json, emit: Emit) -> Image | None:
        """The image, or None while it is pulled. Raises `StartFailure`, having sent its events."""
        key, name = container["name"], container["image"]
        policy = container.get("imagePullPolicy") if self._images.socket else "Never"
        pull = self._pulls.get(key)
        if pull is None or pull.name != name:
            self.release(key)
            pull = self._pulls[key] = _Pull(name)
        if image := self._images.loaded.get(name):
            return self._present(key, name, image, emit)
        if isinstance(pull.outcome, Image):
            return pull.outcome
        if self.is_pulling(key):
            return None
        try:
            reference = Reference.parse(name)
            credentials = keyring.from_secrets(await self._secrets(pod, emit), reference)
        except InvalidName as error:
            why = f'Failed to apply default image tag "{name}": couldn\'t parse image name "{name}"'
            raise _failure(emit, "InspectFailed", "InvalidImageName", f"{why}: {error}") from None
        except KubeletKitError as error:
            raise _failure(emit, "Failed", "ErrImagePull", str(error)) from None
        if policy != "Always" and (
            image := self._images.pulled_before(str(reference), credentials)
        ):
            return self._present(key, name, image, emit)
        if policy == "Never":
            why = f'Container image "{name}" is not present with pull policy of Never'
            why += ": add it with `kubeletkit cluster load`"
            raise _failure(emit, "ErrImageNeverPull", "ErrImageNeverPull", why)
        if isinstance(pull.outcome, StartFailure):
            raise StartFailure(pull.outcome.reason, str(pull.outcome))
        request = Request(str(reference), tuple(credentials), always=policy == "Always")
        pull.task = self._tasks.spawn(self._pull(pull, request, emit))
        return None

    def is_pulling(self, container: str) -> bool:
        pull = self._pulls.get(container)
        return bool(pull and pull.task and not pull.outcome)

    def release(self, container: str) -> None:
        """Call it once a container has started, so that its next start decides afresh."""
        if (pull := self._pulls.pop(container, None)) and pull.task:
            pull.task.cancel()

    def close(self) -> None:
        for container in list(self._pulls):
            self.release(container)

    def _present(self, container: str, name: str, image: Image, emit: Emit) -> Image:
        self.release(container)
        # The host image is no news, and an event would slow every start.
        if image.name != canonical_name(HOST_IMAGE):
            emit("Normal", "Pulled", f'Container image "{name}" already present on machine')
        return image

    async def _secrets(self, pod: Json, emit: Emit) -> list[Json]:
        """The API server has added the service account's to a pod that named none."""
        found, missing = [], []
        for name in filter(None, (s.get("name") for s in pod["spec"].get("imagePullSecrets", ()))):
            try:
                found.append(await self._client.get(url("secrets", namespace(pod), name)))
            except ApiError:
                missing.append(name)
        if missing:
            message = (
                f"Unable to retrieve some image pull secrets ({', '.join(missing)}); "
                "attempting to pull the image may not succeed."
            )
            emit("Warning", "FailedToRetrieveImagePullSecret", message)
        return found

    async def _pull(self, pull: _Pull, request: Request, emit: Emit) -> None:
        emit("Normal", "Pulling", f'Pulling image "{pull.name}"')
        began = time.monotonic()
        try:
            image, pulled = await self._images.pull(request)
        except (KubeletKitError, OSError) as error:
            await self._back_off(pull, str(error), emit)
            return
        took = f"{time.monotonic() - began:.3f}s"
        message = f'Successfully pulled image "{pull.name}" in {took} ({took} including waiting). '
        message += f"Image size: {pulled.size} bytes."
        if pulled.source == "offline":
            message += " The registry is out of reach, so this is the cached copy."
        emit("Normal", "Pulled", message)
        self._report(pull, image)

    async def _back_off(self, pull: _Pull, words: str, emit: Emit) -> None:
        pull.back_off = min(pull.back_off * 2 or FIRST_BACK_OFF, _LONGEST_BACK_OFF)
        as_error = min(pull.back_off * _SHARE_AS_ERROR, _LONGEST_AS_ERROR)
        emit("Warning", "Failed", f'Failed to pull image "{pull.name}": {words}')
        emit("Warning", "Failed", "Error: ErrImagePull")
        self._report(pull, StartFailure("ErrImagePull", words))
        await asyncio.sleep(as_error)
        emit("Normal", "BackOff", message := f'Back-off pulling image "{pull.name}"')
        emit("Warning", "Failed", "Error: ImagePullBackOff")
        self._report(pull, StartFailure("ImagePullBackOff", f"{message}: ErrImagePull: {words}"))
        await asyncio.sleep(pull.back_off - as_error)
        pull.task = None
        self._report(pull, None)

    def _report(self, pull: _Pull, outcome: Image | StartFailure | None) -> None:
        pull.outcome = outcome
        self._wake()


def _failure(emit: Emit, event: str, reason: str, message: str) -> StartFailure:
    emit("Warning", event, message)
    emit("Warning", "Failed", f"Error: {reason}")
    return StartFailure(reason, message)
