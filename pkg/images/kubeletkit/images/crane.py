"""Talks to registries, through crane."""

import json
import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path

from kubeletkit.images.keyring import ANONYMOUS, Credential
from kubeletkit.images.logins import DOCKER_HUB_LOGIN
from kubeletkit.images.programs import run
from kubeletkit.images.pull_socket import PullError
from kubeletkit.images.reference import DOCKER_HUB, Reference
from kubeletkit.internal.linux import ARCHITECTURE

_NO_ANSWER = re.compile(r'": (proxyconnect tcp: )?(dial tcp|net/http: TLS handshake timeout)')
_MAX_WORDS = 1000


class Unreachable(PullError):
    """The registry gave no answer, so it has refused nothing either."""


class Crane:
    """`find` gives the program, `scratch` is its own folder, and `insecure` need no valid TLS."""

    def __init__(
        self,
        find: Callable[[], Awaitable[Path]],
        scratch: Path,
        environment: Mapping[str, str],
        insecure: Collection[str] = (),
    ) -> None:
        self._find = find
        self._program: Path | None = None
        self._insecure = insecure
        # Its Docker configuration is its standard input, so it sees only the credential in turn.
        scratch.mkdir(0o700, exist_ok=True)
        (scratch / "config.json").unlink(missing_ok=True)
        (scratch / "config.json").symlink_to("/proc/self/fd/0")
        self._environment = {**environment, "DOCKER_CONFIG": str(scratch)}
        self._environment.pop("DOCKER_AUTH_CONFIG", None)

    async def install(self) -> None:
        """Call it before the others. It may take as long as a download."""
        self._program = self._program or await self._find()

    async def digest(self, image: Reference, credential: Credential) -> str:
        """What the name stands for now. It proves that the credential may have the image."""
        digest = (await self._run("digest", image, credential)).strip()
        if not re.fullmatch(r"sha\d+:[0-9a-f]+", digest):
            raise PullError(f"the registry gave no valid digest for {image}")
        return digest

    async def save(self, image: Reference, credential: Credential, archive: Path) -> None:
        """Writes the image for this machine, as `docker save` would."""
        await self._run("pull", image, credential, str(archive), f"--platform=linux/{ARCHITECTURE}")

    async def _run(self, verb: str, image: Reference, credential: Credential, *more: str) -> str:
        if image.registry == "localhost":  # crane would take it for an account on Docker Hub.
            image = replace(image, registry="localhost:443")
        server = DOCKER_HUB_LOGIN if image.registry == DOCKER_HUB else image.registry
        login = {"identitytoken": credential.identity_token}
        if credential.username:
            login["auth"] = credential.basic
        config = json.dumps({"auths": {} if credential == ANONYMOUS else {server: login}})
        command = [str(self._program), verb, str(image), *more]
        command += ["--insecure"] * (image.registry in self._insecure)
        code, output, errors = await run(command, config.encode(), self._environment)
        if not code:
            return output
        words = errors.partition("Error: ")[2] or errors or f"crane ended with status {code}"
        kind = Unreachable if _NO_ANSWER.search(words) else PullError
        # A registry may quote the request that it refuses.
        for secret in filter(
            None, (login.get("auth"), credential.password, login["identitytoken"])
        ):
            words = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "[redacted]", words)
        raise kind(" ".join(words.split())[:_MAX_WORDS])
