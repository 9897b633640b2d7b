"""CPU sets in the kernel's list format, such as `0-2,5`."""

import re
from collections.abc import Iterable

from kubeletkit.core import UsageError

MAX_CPUS = 8192
"""The kernel's largest NR_CPUS. It bounds the work that `0-99999999999` could ask for."""

MAX_LENGTH = 64 * 1024

_RANGE = re.compile(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*")


def parse_cpus(text: str) -> frozenset[int]:
    """Reads a list of CPUs (or NUMA nodes). Blank text is the empty set.

    Raises UsageError for anything else that is not ids and rising ranges below MAX_CPUS.
    """
    if len(text) > MAX_LENGTH:
        raise UsageError(f"a CPU list may have at most {MAX_LENGTH} characters")
    if not text.strip():
        return frozenset()
    mask = 0
    for part in text.split(","):
        match = _RANGE.fullmatch(part)
        if not match:
            raise UsageError(f"{text[:60]!r} is not a CPU list; write it like 0-2,5")
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise UsageError(f"the CPU range {first}-{last} runs backwards; write {last}-{first}")
        if last >= MAX_CPUS:
            raise UsageError(f"CPU {last} is out of range; the highest is {MAX_CPUS - 1}")
        mask |= (2 << last) - (1 << first)
    return frozenset(cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1)


def format_cpus(cpus: Iterable[int]) -> str:
    """Writes the shortest list, as the kernel and the kubelet do. The empty set is ""."""
    runs: list[list[int]] = []
    for cpu in sorted(set(cpus)):
        if runs and runs[-1][1] == cpu - 1:
            runs[-1][1] = cpu
        else:
            runs.append([cpu, cpu])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
