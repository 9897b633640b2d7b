"""Who a container runs as, and what it may do."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kubeletkit.internal import model
from kubeletkit.internal.model import Json
from kubeletkit.runtime import StartFailure

# In the order of their bits.
CAPABILITIES = (
    *("CHOWN", "DAC_OVERRIDE", "DAC_READ_SEARCH", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID"),
    *("SETPCAP", "LINUX_IMMUTABLE", "NET_BIND_SERVICE", "NET_BROADCAST", "NET_ADMIN", "NET_RAW"),
    *("IPC_LOCK", "IPC_OWNER", "SYS_MODULE", "SYS_RAWIO", "SYS_CHROOT", "SYS_PTRACE", "SYS_PACCT"),
    *("SYS_ADMIN", "SYS_BOOT", "SYS_NICE", "SYS_RESOURCE", "SYS_TIME", "SYS_TTY_CONFIG", "MKNOD"),
    *("LEASE", "AUDIT_WRITE", "AUDIT_CONTROL", "SETFCAP", "MAC_OVERRIDE", "MAC_ADMIN", "SYSLOG"),
    *("WAKE_ALARM", "BLOCK_SUSPEND", "AUDIT_READ", "PERFMON", "BPF", "CHECKPOINT_RESTORE"),
)
_DEFAULT_CAPABILITIES = frozenset(
    {"CHOWN", "DAC_OVERRIDE", "FSETID", "FOWNER", "MKNOD", "NET_RAW", "SETGID", "SETUID"}
    | {"SETFCAP", "SETPCAP", "NET_BIND_SERVICE", "SYS_CHROOT", "KILL", "AUDIT_WRITE"}
)


@dataclass(frozen=True, slots=True)
class Privileges:
    """What the node itself has, and so can give."""

    rootless: bool = False
    """It is root only of a user namespace that has one user."""
    capabilities: frozenset[str] = frozenset(CAPABILITIES)
    lowest_oom_score: int = -1000


@dataclass(frozen=True, slots=True)
class Accounts:
    """An image's USER, and the text of its /etc/passwd and /etc/group."""

    user: str = ""
    passwd: str = ""
    group: str = ""


@dataclass(frozen=True, slots=True)
class Security:
    uid: int
    gid: int
    groups: tuple[int, ...]
    capabilities: frozenset[str]
    """The bounding set. A user other than root starts with none of them."""
    privileged: bool
    no_new_privileges: bool
    read_only_root: bool
    masked_proc: bool
    shortfalls: tuple[str, ...]
    """A sentence for each thing that the pod asked for and the node cannot give."""


def own_privileges() -> Privileges:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    bits = int(status["CapEff"], 16) & int(status["CapBnd"], 16)
    capabilities = frozenset(name for bit, name in enumerate(CAPABILITIES) if bits >> bit & 1)
    ranges = [int(size) for size in Path("/proc/self/uid_map").read_text().split()[2::3]]
    may_lower = "SYS_RESOURCE" in capabilities and ranges == [2**32 - 1]
    lowest = -1000 if may_lower else int(Path("/proc/self/oom_score_adj").read_text())
    return Privileges(sum(ranges) == 1, capabilities, lowest)


def security(pod: Json, container: Json, accounts: Accounts, node: Privileges) -> Security:
    context = (pod["spec"].get("securityContext") or {}) | (container.get("securityContext") or {})
    name = container["name"]
    if context.get("runAsNonRoot") and (objection := _root_objection(context, accounts.user)):
        where = f"{model.name(pod)}_{model.namespace(pod)}({model.uid(pod)})"
        raise StartFailure.config(f'{objection} (pod: "{where}", container: {name})')
    uid, gid, groups = _identity(context, accounts)
    privileged = bool(context.get("privileged"))
    wanted = node.capabilities if privileged else _capabilities(context.get("capabilities") or {})
    added = wanted - _DEFAULT_CAPABILITIES

    shortfalls = []
    if lacking := sorted(added - node.capabilities):
        shortfalls.append(f'Container "{name}" lacks {", ".join(lacking)}, as the node does')
    if node.rootless:
        if uid or gid or any(groups):
            shortfalls.append(
                f'Container "{name}" runs as user 0 of a user namespace, not as {uid}:{gid} with '
                f"groups {sorted(groups)}: other users and groups need a node started by root"
            )
        if privileged or added:
            shortfalls.append(
                f'The privileges of container "{name}" hold only inside a user namespace: '
                "those over the machine need a node started by root"
            )
        # It stands in for an ordinary user, who would have no capabilities.
        wanted = frozenset() if uid else wanted
        uid, gid, groups = 0, 0, set()
    return Security(
        uid=uid,
        gid=gid,
        groups=tuple(sorted(groups)),
        capabilities=wanted & node.capabilities,
        privileged=privileged,
        no_new_privileges=context.get("allowPrivilegeEscalation") is False,
        read_only_root=bool(context.get("readOnlyRootFilesystem")),
        masked_proc=not privileged and context.get("procMount") != "Unmasked",
        shortfalls=tuple(shortfalls),
    )


def _root_objection(context: Json, image_user: str) -> str | None:
    user = image_user.partition(":")[0] or "0"
    if "runAsUser" in context:
        return None if context["runAsUser"] else "container's runAsUser breaks non-root policy"
    if not user.isdecimal():
        return (
            f"container has runAsNonRoot and image has non-numeric user ({user}), "
            "cannot verify user is non-root"
        )
    return None if int(user) else "container has runAsNonRoot and image will run as root"


def _identity(context: Json, accounts: Accounts) -> tuple[int, int, set[int]]:
    user, _, group = str(context.get("runAsUser", accounts.user or 0)).partition(":")
    group = str(context.get("runAsGroup", group))
    groups = list(_rows(accounts.group))
    account = next((row for row in _rows(accounts.passwd) if user in (row[0], row[2])), None)
    if account is None and not user.isdecimal():
        raise StartFailure.create(f"no users found: the image has no user {user!r}")
    if not group:
        group = account[3] if account and account[3].isdecimal() else "0"
    elif not group.isdecimal():
        found = next((row[2] for row in groups if row[0] == group), None)
        if found is None:
            raise StartFailure.create(f"no groups found: the image has no group {group!r}")
        group = found
    gids = {int(group), *(context.get("supplementalGroups") or ())}
    if "fsGroup" in context:
        gids.add(context["fsGroup"])
    if account and context.get("supplementalGroupsPolicy") != "Strict":
        gids |= {int(row[2]) for row in groups if account[0] in row[3].split(",")}
    return int(account[2] if account else user), int(group), gids


def _rows(text: str) -> Iterator[list[str]]:
    for line in text.splitlines():
        row = line.split(":")
        if len(row) >= 4 and row[2].isdecimal() and len(row[2]) <= 10:
            yield row


def _capabilities(changes: Json) -> frozenset[str]:
    add, drop = (
        {name.upper().removeprefix("CAP_") for name in changes.get(key) or ()}
        for key in ("add", "drop")
    )
    base = set() if "ALL" in drop else set(CAPABILITIES) if "ALL" in add else _DEFAULT_CAPABILITIES
    return frozenset((base | add) - drop - {"ALL"})
