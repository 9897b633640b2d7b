"""What the runtime's own process may grant a container."""

from pathlib import Path

from kubeletkit.runtime.security import CAPABILITIES, Privileges


def own_privileges() -> Privileges:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    bits = int(status["CapEff"], 16) & int(status["CapBnd"], 16)
    capabilities = frozenset(name for bit, name in enumerate(CAPABILITIES) if bits >> bit & 1)
    ranges = [int(size) for size in Path("/proc/self/uid_map").read_text().split()[2::3]]
    may_lower = "SYS_RESOURCE" in capabilities and ranges == [2**32 - 1]
    lowest = -1000 if may_lower else int(Path("/proc/self/oom_score_adj").read_text())
    return Privileges(sum(ranges) == 1, capabilities, lowest)
