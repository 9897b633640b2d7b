"""Runs an author's code, so that nothing it does can end the process or hang it unseen."""

from kubeletkit.internal.hooks.call import HookCall
from kubeletkit.internal.hooks.failures import HookError, clip, error_text
from kubeletkit.internal.hooks.feed import DeviceFeed, unhealthy
from kubeletkit.internal.hooks.runner import HookRunner

__all__ = [
    "DeviceFeed",
    "HookCall",
    "HookError",
    "HookRunner",
    "clip",
    "error_text",
    "unhealthy",
]
