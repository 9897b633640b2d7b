"""Gets an image into the cache, for whichever node asks.

A cluster must behave as it would with an empty cache, only sooner. So every pull asks the registry
what the name stands for, with the pod's credentials and then the user's, and the cache saves only
the download. The exception is a registry that cannot be reached: then the cache repeats its last
answer, to a credential that was given that answer.
"""

import asyncio
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kubeletkit.images.cache import ImageCache
from kubeletkit.images.crane import Crane, Unreachable
from kubeletkit.images.keyring import ANONYMOUS, Credential
from kubeletkit.images.logins import find_logins
from kubeletkit.images.pull_socket import Pulled, PullError, Request
from kubeletkit.images.reference import Reference
from kubeletkit.images.settings import PullSettings

_LONGEST_DOWNLOAD = 3600


@dataclass(frozen=True)
class Puller:
    cache: ImageCache
    crane: Crane
    settings: PullSettings
    environment: Mapping[str, str]
    """The user's, which leads to their logins."""

    async def pull(self, request: Request) -> Pulled:
        """Raises `PullError`, or `UsageError` for a name that may not be pulled."""
        asked = Reference.parse(request.image)
        name = self.settings.source(asked)
        logins, problems = await find_logins(name, self.environment, self.settings.patience)
        # As on a kubelet, a pod that has credentials for an image does not go without them.
        last = () if request.credentials else (ANONYMOUS,)
        credentials = list(dict.fromkeys([*request.credentials, *logins, *last]))
        try:
            digest, credential, source = await self._fetch(name, credentials, request)
        except PullError as error:
            raise PullError("; ".join([str(error), *problems])) from None
        archive = self.cache.archive(name.at(digest))
        grantee = credential.fingerprint if credential in request.credentials else ""
        return Pulled(str(asked.at(digest)), str(archive), archive.stat().st_size, source, grantee)

    async def _fetch(
        self, name: Reference, credentials: Sequence[Credential], request: Request
    ) -> tuple[str, Credential, str]:
        await self.crane.install()
        try:
            digest, credential = await self._resolve(name, credentials)
        except Unreachable:
            known = await asyncio.to_thread(self.cache.recall, name, credentials)
            if request.always or not known:
                raise
            return *known, "offline"
        image = name.at(digest)
        if request.afresh:
            self.cache.archive(image).unlink(missing_ok=True)
        if not (cached := self.cache.archive(image).exists()):
            await self._download(image, credential)
        await asyncio.to_thread(self.cache.remember, name, digest, credential)
        return digest, credential, "cache" if cached else "registry"

    async def _resolve(
        self, name: Reference, credentials: Sequence[Credential]
    ) -> tuple[str, Credential]:
        refusals = []
        for credential in credentials:
            try:
                async with asyncio.timeout(self.settings.patience):
                    return await self.crane.digest(name, credential), credential
            except TimeoutError:
                raise Unreachable(self._silence(name)) from None
            except Unreachable:
                raise
            except PullError as error:
                refusals.append(str(error))
        raise PullError("; ".join(list(dict.fromkeys(refusals))[:4]))

    async def _download(self, image: Reference, credential: Credential) -> None:
        save = functools.partial(self.crane.save, image, credential)
        try:
            async with asyncio.timeout(_LONGEST_DOWNLOAD) as whole:
                await self.cache.fill(image, save, self.settings.patience)
        except TimeoutError:
            cause = "the download took over an hour" if whole.expired() else self._silence(image)
            raise PullError(cause) from None

    def _silence(self, image: Reference) -> str:
        return f"timed out: {image.registry} sent nothing for {self.settings.patience:g}s"
