"""Text that others wrote: made safe for a terminal, or read as a duration."""

import math
import re

_MAX_DURATION_LENGTH = 64
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_TERM = r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(ns|us|µs|ms|s|m|h)"


def printable(value: object, keep: str = "") -> str:
    """`value` as text that cannot steer a terminal: control characters not in `keep` are spelt."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in str(value))


def parse_duration(text: str) -> float:
    """Seconds, from Go's notation, such as `1m30s`. Raises ValueError, also for a signed one."""
    if len(text) > _MAX_DURATION_LENGTH or not re.fullmatch(f"0|(?:{_TERM})+", text):
        raise ValueError(
            f"expected a duration with a unit, such as 10s or 1m30s, got {text[:70]!r}"
        )
    return sum((float(number) * _SECONDS[unit] for number, unit in re.findall(_TERM, text)), 0.0)


def format_duration(seconds: float) -> str:
    """Whole seconds, as Go prints them: `10s`, `1m20s`, `1h0m0s`."""
    minutes, rest = divmod(int(seconds), 60)
    hours = f"{minutes // 60}h" if minutes >= 60 else ""
    return f"{hours}{minutes % 60}m{rest}s" if minutes else f"{rest}s"


def duration_flag(text: str) -> float:
    """An argparse `type` for a duration or a bare number of seconds, of any size."""
    try:
        return parse_duration(text) if text.endswith(tuple(_SECONDS)) else float(text)
    except ValueError:
        raise _bad_flag(f"{text!r} is not a time, such as 90s or 1m30s") from None


def positive_duration_flag(text: str) -> float:
    """Like `duration_flag`, for a command that has no bounds of its own to check."""
    if not 0 < (seconds := duration_flag(text)) < math.inf:
        raise _bad_flag(f"{text!r} is not a time above zero, such as 90s or 1m30s")
    return seconds


def _bad_flag(message: str) -> Exception:
    import argparse  # Plugins load this module too, and parse no flags.

    return argparse.ArgumentTypeError(message)
