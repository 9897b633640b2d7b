"""Makes a real node's KubeletConfiguration fit for a local node, and says what was set aside."""

import dataclasses
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

from kubeletkit.cluster._kubelet_config import CONFIGZ, Key, check_config, owned, without
from kubeletkit.cluster._options import ClusterOptions
from kubeletkit.cluster._process import run
from kubeletkit.core import UsageError
from kubeletkit.internal.releases import GATES, for_ours
from kubeletkit.internal.text import printable

_log = logging.getLogger("kubeletkit.cluster")

# /configz shows these with their defaults, and a kubelet on which the gate is off refuses them.
_GATED = {
    "crashLoopBackOff": "KubeletCrashLoopBackOffMax",
    "imagePullCredentialsVerificationPolicy": "KubeletEnsureSecretPulledImages",
    "preloadedImagesVerificationAllowlist": "KubeletEnsureSecretPulledImages",
}


async def adapt_options(options: ClusterOptions, programs: Mapping[str, str]) -> ClusterOptions:
    config = await adapt(options.config, options, programs)
    configs = {node: await adapt(each, options, programs) for node, each in options.configs.items()}
    return dataclasses.replace(options, config=config, configs=configs, adapt_config=False)


async def adapt(
    whole: Mapping[str, Any], options: ClusterOptions, programs: Mapping[str, str]
) -> Mapping[str, Any]:
    """Returns what is left for the node, and logs a warning that names the rest."""
    check_config(whole, whole=True)
    config = {key: value for key, value in _unwrapped(whole).items() if value is not None}
    # The kubelet's default for memory stays, when the merge that would bring it in is set aside.
    if config.get("mergeDefaultEvictionSettings") and isinstance(config.get("evictionHard"), dict):
        config["evictionHard"] = {"memory.available": "100Mi"} | config["evictionHard"]
    aside = dict(owned(config))
    for key in aside:
        config = without(config, key)
    check_config(config, whole=False)
    if kubelet := programs.get("kubelet"):
        lacking = _kubelet_lacks(config, await _gates_of(kubelet), options.feature_gates)
    else:
        lacking = _builtin_lacks(config, options.feature_gates)
    for key, reason in list(lacking):
        config, aside[key] = without(config, key), reason
    for reason in dict.fromkeys(aside.values()):
        keys = ", ".join(".".join(key) for key in aside if aside[key] == reason)
        _log.warning("set aside, since %s: %s", reason, printable(keys))
    return config


def _unwrapped(document: Mapping[str, Any]) -> Mapping[str, Any]:
    """The configuration in an answer to /configz or in kubeadm's ConfigMap, or else `document`."""
    match document:
        case {"kind": "ConfigMap", "data": {"kubelet": str(text)}}:
            from kubeletkit.internal.documents import parse_documents

            inner = next(iter(parse_documents(text.encode(), "the ConfigMap's kubelet")), None)
        case _:
            inner = document.get(CONFIGZ, document)
    if not isinstance(inner, Mapping):
        raise UsageError("the kubelet configuration must be a mapping")
    return inner


async def _gates_of(kubelet: str) -> dict[str, bool]:
    """The gates that a kubelet offers, and their defaults. It stops on one that it lacks."""
    _, text = await run(kubelet, "--help")
    found = re.findall(r"(\w+)=true\|false \(.*default=(true|false)\)", text)
    return {name: default == "true" for name, default in found}


def _kubelet_lacks(
    config: Mapping[str, Any], offered: Mapping[str, bool], chosen: Mapping[str, bool]
) -> Iterator[tuple[Key, str]]:
    given = config.get("featureGates", {})
    for gate in given:
        if gate not in offered:
            yield ("featureGates", gate), "this release's kubelet offers no such choice"
    gates = {**offered, **given, **chosen}
    for key, gate in _GATED.items():
        if config.get(key) and gate in offered and not gates[gate]:
            yield (key,), f"the feature gate {gate} is off"


def _builtin_lacks(
    config: Mapping[str, Any], chosen: Mapping[str, bool]
) -> Iterator[tuple[Key, str]]:
    """A wrong value is no such lack, and raises `UsageError`."""
    from kubeletkit.node.config import Unimplemented, parse_config

    for gate in config.get("featureGates", {}):
        if gate not in GATES or "node" not in GATES[gate].ours:
            yield ("featureGates", gate), "the built-in node has no such gate"
            config = without(config, ("featureGates", gate))
    while True:
        try:
            parse_config(config, for_ours(chosen, "node"))
            return
        except Unimplemented as error:
            key = tuple(map(str, error.path))
        yield key, "the built-in node does not implement it, unlike --node kubelet"
        config = without(config, key)
