"""Which components a cluster has."""

from kubeletkit.cluster._components import control_plane, podgroups
from kubeletkit.cluster._components.component import Component
from kubeletkit.cluster._components.nodes import nodes
from kubeletkit.cluster.record import Setup


def plan(setup: Setup) -> dict[str, Component]:
    """Returns the components by name, each after those that it depends on."""
    declarations = [
        control_plane.etcd,
        control_plane.api_server,
        control_plane.scheduler,
        control_plane.controller_manager,
    ]
    if podgroups.is_wanted(setup):
        declarations += [podgroups.layer]
    if control_plane.has_our_claim_controller(setup):
        declarations += [control_plane.claim_controller]
    components = [declare(setup) for declare in declarations]
    for node in nodes(setup):
        components += node.components(setup)
    return {component.name: component for component in components}
