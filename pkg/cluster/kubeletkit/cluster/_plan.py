"""Which components a cluster has."""

from kubeletkit.cluster import _builtin, _control_plane, _kubelet, _podgroups
from kubeletkit.cluster._component import Component, Setup


def plan(setup: Setup) -> dict[str, Component]:
    """Returns the components by name, each after those that it depends on."""
    declarations = [
        _control_plane.etcd,
        _control_plane.api_server,
        _control_plane.scheduler,
        _control_plane.controller_manager,
    ]
    if _podgroups.is_wanted(setup):
        declarations += [_podgroups.layer]
    if _control_plane.has_our_claim_controller(setup):
        declarations += [_control_plane.claim_controller]
    if setup.options.node == "builtin":
        declarations += [_builtin.node]
    if setup.options.node == "kubelet":
        declarations += [_kubelet.containerd, _kubelet.cri_proxy, _kubelet.node]
    components = (declare(setup) for declare in declarations)
    return {component.name: component for component in components}
