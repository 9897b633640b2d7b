"""Which components a cluster has."""

from kubeletkit.cluster._components import control_plane, devices, network, podgroups
from kubeletkit.cluster._components.component import Component
from kubeletkit.cluster._components.nodes import nodes
from kubeletkit.cluster.record import Setup


def plan(setup: Setup) -> dict[str, Component]:
    """Returns the components by name, each after those that it depends on."""
    components = [
        control_plane.etcd(setup),
        control_plane.api_server(setup),
        control_plane.scheduler(setup),
        control_plane.controller_manager(setup),
    ]
    if podgroups.is_wanted(setup):
        components += [podgroups.layer(setup)]
    if control_plane.has_our_claim_controller(setup):
        components += [control_plane.claim_controller(setup)]
    for node in nodes(setup):
        components += node.components(setup)
        if devices.served(setup.options, node.name):
            components += [devices.server(setup, node)]
        if network.PROXY in setup.programs:
            components += [network.kube_proxy(setup, node)]
    if network.DNS in setup.programs:
        components += [network.coredns(setup)]
    return {component.name: component for component in components}
