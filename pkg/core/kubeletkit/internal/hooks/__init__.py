"""Runs an author's code, so that nothing it does can end the process or hang it unseen.

A `runner` starts each `call` of a plugin's or driver's hooks, and `feed` follows the `devices`
hook. Whatever a hook raises becomes a `HookError`, an ordinary error whose text can be sent.
"""

import contextlib
import logging
import traceback

from kubeletkit.core import KubeletKitError

# gRPC carries an error's text in a header, where a byte can take three, and peers drop headers
# past 8 KiB.
_MAX_BYTES = 2000
_MAX_TRACE = 32_000


class HookError(KubeletKitError):
    """A hook failed, or was not called. `__cause__` is what it raised, if anything."""

    def log(self, logger: logging.Logger, context: str) -> None:
        """Log this, with the hook's traceback unless its error was an expected one."""
        cause, trace, text = self.__cause__, None, clip(str(self))
        if cause is not None and not isinstance(cause, KubeletKitError):
            trace = type(cause), cause, cause.__traceback__
            # A handler would print the whole message of each exception in the chain.
            with contextlib.suppress(Exception):  # Formatting can run the author's code.
                parts = traceback.format_exception(*trace)
                if sum(map(len, parts)) > _MAX_TRACE:
                    lines = (text, *(clip(part).rstrip() for part in parts))
                    trace, text = None, clip("\n".join(lines), _MAX_TRACE)
        logger.error("%s: %s", context, text, exc_info=trace)


def clip(text: str, size: int = _MAX_BYTES) -> str:
    """`text` in at most `size` bytes of valid UTF-8, which is all that protobuf encodes."""
    return text[:size].encode(errors="backslashreplace")[:size].decode(errors="ignore")


def error_text(error: BaseException, *, typed: bool = False) -> str:
    """Any exception's type and text, clipped. Our own sentences get no type unless `typed`."""
    kind = type(error).__name__
    try:
        text = str(error)
        if isinstance(error, BaseExceptionGroup):
            text += ": " + "; ".join(map(error_text, error.exceptions[:5]))
    except BaseException:  # `__str__` is the author's code too.
        text = ""
    if text and isinstance(error, KubeletKitError) and not typed:
        return clip(text)
    return clip(f"{kind}: {text}" if text else kind)
