"""A pod's /etc/resolv.conf, by the kubelet's rules. No I/O."""

from collections.abc import Iterable, Sequence

from kubeletkit.internal.model import Json, namespace

_MAX_NAMESERVERS = 3
_MAX_SEARCHES = 32


def resolv_conf(
    pod: Json, cluster_dns: Sequence[str], domain: str, inherited: str | None
) -> tuple[str, list[tuple[str, str]]]:
    """Returns the file, and the reason and message of each warning.

    `inherited` is the machine's file for a pod on the machine's network, and None for any other.
    """
    spec, warnings = pod["spec"], []
    policy, own = spec.get("dnsPolicy") or "ClusterFirst", spec.get("dnsConfig") or {}
    if policy == "ClusterFirst" and spec.get("hostNetwork"):
        policy = "Default"
    if policy.startswith("ClusterFirst") and (inherited is not None or not cluster_dns):
        cause = (
            "the machine's network cannot reach the cluster's DNS; with `--nodes 2` or more, "
            "hostNetwork pods are in the cluster's network"
            if cluster_dns
            else "no clusterDNS is configured"
        )
        warnings += [("MissingClusterDNS", f'Falling back to "Default" policy: {cause}')]
        policy = "Default"

    servers: Sequence[str] = []
    searches: Sequence[str] = []
    options: Sequence[str] = []
    if policy.startswith("ClusterFirst"):
        servers, options = cluster_dns, ["ndots:5"]
        searches = [f"{namespace(pod)}.svc.{domain}", f"svc.{domain}", domain] if domain else []
    elif policy == "Default" and inherited is None:
        servers, searches = ["127.0.0.1"], ["."]  # As from a kubelet with no resolvConf.
    elif policy == "Default" and inherited:
        servers, searches, options = (
            _words(inherited, key) for key in ("nameserver", "search", "options")
        )

    servers = [*dict.fromkeys((*servers, *own.get("nameservers", ())))]
    searches = [*dict.fromkeys((*searches, *own.get("searches", ())))]
    added = (filter(None, (each["name"], each.get("value"))) for each in own.get("options", ()))
    by_name = {text.partition(":")[0]: text for text in (*options, *map(":".join, added))}
    for kind, found, most in (
        ("Nameserver", servers, _MAX_NAMESERVERS),
        ("Search Line", searches, _MAX_SEARCHES),
    ):
        if found[most:]:
            omitted = " ".join(found[most:])
            warnings += [("DNSConfigForming", f"{kind} limits were exceeded; omitted: {omitted}")]
    lines = [
        *_line("search", searches[:_MAX_SEARCHES]),
        *(f"nameserver {server}\n" for server in servers[:_MAX_NAMESERVERS]),
        *_line("options", by_name.values()),
    ]
    return "".join(lines), warnings


def _words(text: str, key: str) -> list[str]:
    lines = (line.partition("#")[0].split() for line in text.splitlines())
    return [word for words in lines if words[:1] == [key] for word in words[1:]]


def _line(key: str, words: Iterable[str]) -> list[str]:
    return [f"{key} {text}\n"] if (text := " ".join(words)) else []
