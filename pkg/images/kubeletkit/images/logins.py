"""The registry logins of the user who started the cluster, read afresh for each pull."""

import asyncio
import json
from collections.abc import Mapping
from pathlib import Path

from kubeletkit.core import KubeletKitError
from kubeletkit.images import keyring
from kubeletkit.images.keyring import Credential
from kubeletkit.images.programs import run
from kubeletkit.images.reference import DOCKER_HUB, Reference

DOCKER_HUB_LOGIN = "https://index.docker.io/v1/"


def login_files(environment: Mapping[str, str]) -> list[Path]:
    """Where `docker login` and `podman login` write."""
    variable, home = environment.get, environment.get("HOME", "/")
    docker = Path(variable("DOCKER_CONFIG") or f"{home}/.docker", "config.json")
    if chosen := variable("REGISTRY_AUTH_FILE"):
        return [docker, Path(chosen)]
    folders = variable("XDG_RUNTIME_DIR"), variable("XDG_CONFIG_HOME") or f"{home}/.config"
    return [docker, *(Path(folder, "containers/auth.json") for folder in folders if folder)]


async def find_logins(
    image: Reference, environment: Mapping[str, str], timeout: float
) -> tuple[list[Credential], list[str]]:
    """Returns the logins for an image, and what went wrong, which a public image need not mind."""
    found, problems = [], []
    server = DOCKER_HUB_LOGIN if image.registry == DOCKER_HUB else image.registry
    for file in login_files(environment):
        try:
            config = json.loads(file.read_bytes().strip() or b"{}")
            found += keyring.look_up(keyring.read_auths(config.get("auths")), image)
            helpers = config.get("credHelpers") or {}
            if name := helpers.get(server, helpers.get(image.registry, config.get("credsStore"))):
                found += await _ask_helper(
                    f"docker-credential-{name}", server, environment, timeout
                )
        except FileNotFoundError:
            pass
        except KubeletKitError as error:
            problems.append(f"{error}, which {file} names")
        except OSError as error:
            problems.append(f"cannot read {file}: {error.strerror}")
        except keyring.MALFORMED:
            problems.append(f"{file} is not a valid Docker configuration")
    return found, problems


async def _ask_helper(
    program: str, server: str, environment: Mapping[str, str], timeout: float
) -> list[Credential]:
    """What a helper prints may be secret, so no error repeats it."""
    try:
        async with asyncio.timeout(timeout):
            code, output, _ = await run([program, "get"], server.encode(), environment)
        if code and "credentials not found" in output:
            return []
        answer = json.loads(output)
        username, secret = str(answer["Username"]), str(answer["Secret"])
    except TimeoutError:
        raise KubeletKitError(f"no answer in {timeout:g}s from {program}") from None
    except OSError:
        raise KubeletKitError(f"cannot run {program}") from None
    except (KeyError, *keyring.MALFORMED):
        raise KubeletKitError(f"no login for {server} from {program}") from None
    is_token = username == "<token>"
    return [Credential(identity_token=secret) if is_token else Credential(username, secret)]
