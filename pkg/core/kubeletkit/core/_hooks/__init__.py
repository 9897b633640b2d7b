"""Runs an author's code, so that nothing it does can end the process or hang it unseen."""

from kubeletkit.core._hooks._call import HookCall
from kubeletkit.core._hooks._failures import HookError, clip, error_text
from kubeletkit.core._hooks._feed import DeviceFeed, unhealthy
from kubeletkit.core._hooks._runner import HookRunner

__all__ = [
    "DeviceFeed",
    "HookCall",
    "HookError",
    "HookRunner",
    "clip",
    "error_text",
    "unhealthy",
]
