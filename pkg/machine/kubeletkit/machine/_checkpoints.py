"""What the CPU and memory managers' checkpoints have in common: how they fail."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from kubeletkit.core import KubeletKitError, Rejection
from kubeletkit.internal.store import CorruptCheckpoint

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def restoring(resource: str, path: Path) -> Iterator[None]:
    """A checkpoint that cannot be carried on stops the node, in the kubelet's words."""
    try:
        yield
    except (CorruptCheckpoint, OSError) as cause:
        raise KubeletKitError(
            f"could not restore state from checkpoint: {cause}, please drain this node and "
            f'delete the {resource} manager checkpoint file "{path}" before restarting Kubelet'
        ) from cause


@contextlib.contextmanager
def saving_grant(resource: str) -> Iterator[None]:
    """Rejects the pod, since what a restart would forget could be handed out twice."""
    try:
        yield
    except OSError as error:
        raise Rejection.unexpected(f"could not save the {resource} checkpoint: {error}") from error


@contextlib.contextmanager
def saving_release(resource: str) -> Iterator[None]:
    """A failure is harmless: the next save, or the `retain` after a restart, drops the entry."""
    try:
        yield
    except OSError as error:
        _log.warning("could not save the %s checkpoint: %s", resource, error)
