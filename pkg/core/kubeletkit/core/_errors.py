"""The roots of the error hierarchy. Each says whose fault it was."""

from typing import Self


class KubeletKitError(Exception):
    """An expected failure. Its text is a sentence with the cause and, where known, the fix."""


class UsageError(KubeletKitError, ValueError):
    """The caller's input was wrong, so trying again unchanged cannot help."""


class Rejection(KubeletKitError):
    """The node refuses a pod. `reason` and `message` go into the pod's status."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message

    @classmethod
    def unexpected(cls, cause: object) -> Self:
        """The rejection for a resource that the scheduler counted on and the node cannot give."""
        return cls(
            "UnexpectedAdmissionError", f"Allocate failed due to {cause}, which is unexpected"
        )
