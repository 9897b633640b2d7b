"""Answers the kubelet's PullImage, since containerd has no route to any registry."""

import asyncio
import contextlib
import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from kubeletkit.cluster import _containerd
from kubeletkit.images import pull_socket
from kubeletkit.images.keyring import ANONYMOUS, Credential
from kubeletkit.images.pull_socket import Pulled, PullError, Request
from kubeletkit.images.pulled import PullRecords
from kubeletkit.images.store import canonical_name
from kubeletkit.internal.model import Json, all_containers
from kubeletkit.internal.tasks import Backoff, Tasks
from kubeletkit.proto.cri.v1 import api_pb2 as pb

_INDEXING_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class ImagePuller:
    runtime: grpc.aio.Channel
    import_command: Sequence[str]
    folder: Path
    """The node's, for images."""
    socket: Path
    kubeconfig: Path
    _imports: defaultdict[str, asyncio.Lock] = field(
        default_factory=functools.partial(defaultdict, asyncio.Lock)
    )

    async def pull_image(self, raw: bytes) -> bytes:
        """Raises `KubeletKitError` with the words for the pod's status."""
        request = pb.PullImageRequest.FromString(raw)
        name = canonical_name(request.image.image)
        image_id = await self._loaded(name) or await self._pull_while_wanted(name, request)
        return pb.PullImageResponse(image_ref=image_id).SerializeToString()

    async def _pull_while_wanted(self, name: str, request: pb.PullImageRequest) -> str:
        """Watches the pod, since the kubelet ends none before its pull has returned."""
        # Importing these at the top would delay every node's start.
        from kubeletkit.internal.kube import ApiError, Informer, connect, url

        pod, auth = request.sandbox_config.metadata, request.auth
        credential = Credential(auth.username, auth.password, auth.identity_token)

        def changed(_old: Json | None, new: Json | None) -> None:
            if new is None or "deletionTimestamp" in new["metadata"]:
                _expire(wanted)

        try:
            async with connect(self.kubeconfig) as client, asyncio.timeout(None) as wanted:
                path, selector = url("pods", pod.namespace), f"metadata.name={pod.name}"
                pods = Informer(client, path, changed, max_delay=1.0, fieldSelector=selector)
                always = True  # The interface does not pass the pull policy on.
                with contextlib.suppress(ApiError):  # A static pod may not be there to read.
                    always = _always_pulls(await client.get(f"{path}/{pod.name}"), name)
                asked = Request(name, () if credential == ANONYMOUS else (credential,), always)
                async with Tasks() as tasks:
                    tasks.spawn(pods.run())
                    keep = functools.partial(self._keep, name)
                    return await pull_socket.pull(self.socket, asked, keep)
        except TimeoutError:
            raise PullError("the pod was deleted") from None

    async def _keep(self, name: str, pulled: Pulled) -> str:
        async with self._imports[name]:
            if loaded := await self._loaded(name):  # It was loaded during the download.
                return loaded
            # First, since an image without a record would count as loaded.
            PullRecords(self.folder).add(name, pulled)
            if (present := await self._find(name)) and present == await self._find(
                pulled.reference
            ):
                return present
            names = list(dict.fromkeys([name, pulled.reference]))
            archive = Path(pulled.archive)
            image_id = await _containerd.add_pulled(
                self.import_command, self.folder, archive, names
            )
            await self._until_known(names, image_id)
            return image_id

    async def _until_known(self, names: Sequence[str], image_id: str) -> None:
        """containerd's CRI service hears of an import a moment later, and announces nothing."""
        backoff = Backoff(first=0.01, most=0.5)
        try:
            async with asyncio.timeout(_INDEXING_SECONDS):
                for name in names:
                    while await self._find(name) != image_id:
                        await backoff.sleep()
        except TimeoutError:
            raise PullError(f"containerd imported {name}, but does not list it") from None

    async def _loaded(self, name: str) -> str:
        return "" if PullRecords(self.folder).get(name) else await self._find(name)

    async def _find(self, name: str) -> str:
        """The id of the image that containerd has under a name, or nothing."""
        status: Any = self.runtime.unary_unary("/runtime.v1.ImageService/ImageStatus")
        request = pb.ImageStatusRequest(image=pb.ImageSpec(image=name))
        return pb.ImageStatusResponse.FromString(await status(request.SerializeToString())).image.id


def _always_pulls(pod: Json, name: str) -> bool:
    containers = (*all_containers(pod), *pod["spec"].get("ephemeralContainers", ()))
    users = (each for each in containers if canonical_name(each["image"]) == name)
    return any(each.get("imagePullPolicy") == "Always" for each in users)


def _expire(timeout: asyncio.Timeout) -> None:
    if not timeout.expired():
        timeout.reschedule(0)
