"""The layer's process. The cluster's supervisor starts it."""

import argparse
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from kubeletkit.dra.rules import GROUP_LABEL
from kubeletkit.internal.kube import ApiError, Client, connect, url
from kubeletkit.internal.model import name, namespace
from kubeletkit.internal.tasks import Backoff
from kubeletkit.internal.tasks.service import run
from kubeletkit.podgroups import admission, relay, server
from kubeletkit.podgroups.manifests import manifests

_log = logging.getLogger(__name__)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m kubeletkit.podgroups")
    parser.add_argument("--kubeconfig", type=Path, required=True)
    parser.add_argument("--pki", type=Path, required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--group-claims", action="store_true")
    run(_serve(**vars(parser.parse_args())))


@contextlib.asynccontextmanager
async def _serve(kubeconfig: Path, pki: Path, port: int, group_claims: bool) -> AsyncIterator[None]:
    async with connect(kubeconfig) as client, relay.routes(client.credentials) as api:
        webhooks = admission.routes(client, group_claims=group_claims)
        async with server.serve(pki, port, [*api, *webhooks]):
            wanted = manifests(port, (pki / "ca.crt").read_bytes(), group_claims=group_claims)
            for path, manifest in wanted.items():
                apply = functools.partial(client.patch, fieldManager="kubeletkit", force="true")
                await _persist(functools.partial(apply, path, manifest, "apply"))
            if group_claims:
                await _persist(lambda: _release_members(client))
            _log.info("serving; group claims are %s", "on" if group_claims else "off")
            yield


async def _release_members(client: Client) -> None:
    """Lets the members that were created while group claims were off be scheduled."""
    for pod in await client.list(url("pods"), labelSelector=GROUP_LABEL):
        if admission.HOLD in pod["spec"].get("schedulingGates", ()):
            patch = {"spec": {"schedulingGates": [{**admission.HOLD, "$patch": "delete"}]}}
            await client.patch(url("pods", namespace(pod), name(pod)), patch, "strategic")


async def _persist(attempt: Callable[[], Awaitable[object]]) -> None:
    backoff = Backoff(most=1.0)
    while True:
        try:
            await attempt()
            return
        except ApiError as error:
            if not error.transient and error.status not in (404, 409):
                raise
            _log.warning("%s", error)
        await backoff.sleep()


if __name__ == "__main__":
    main()
