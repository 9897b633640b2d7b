"""How the driver introduces itself to the kubelet."""

from kubeletkit.check._common import quote_some
from kubeletkit.check.dra._fixture import Fixture
from kubeletkit.check.runner import CallFailure, Failure, requirement
from kubeletkit.core import KubeletKitError
from kubeletkit.dra.names import check_subdomain
from kubeletkit.dra.protocol import choose_service

_NOTICE_SECONDS = 0.5


@requirement(
    "registers",
    "registers through plugins_registry",
    then='keeps its pods waiting, with "DRA driver NAME is not registered"',
    fix="answer GetInfo, with the type DRAPlugin, and NotifyRegistrationStatus on a socket in "
    "plugins_registry",
)
async def registers(fixture: Fixture) -> str:
    plugin, kubelet = await fixture.registration(), fixture.kubelet
    # The watcher takes a registration back if the driver then fails NotifyRegistrationStatus.
    if await fixture.host.until(
        lambda: "registration status" in kubelet.failure,
        "its registration",
        seconds=_NOTICE_SECONDS,
    ):
        raise Failure(f"the plugin watcher undid the registration of {kubelet.failure}")
    others = f"; check {quote_some(kubelet.others)} with --driver" if kubelet.others else ""
    return f"as {plugin.name}{others}"


@requirement(
    "driver-name",
    "has a name that a ResourceSlice can carry",
    then="looks drivers up by the name in an allocation, which can never be this one",
    fix="use a DNS subdomain of at most 63 characters, such as gpu.example.com",
)
async def driver_name(fixture: Fixture) -> None:
    plugin = await fixture.registration()
    try:
        # The API server tolerates capitals in this one name.
        check_subdomain("the name", plugin.name.lower(), 63)
    except KubeletKitError as error:
        raise Failure(str(error)) from None


@requirement(
    "api-versions",
    "names a version of the DRA service that kubelets know",
    then="refuses the registration",
    fix='list service names in supported_versions, such as "v1.DRAPlugin"',
)
async def api_versions(fixture: Fixture) -> str:
    plugin = await fixture.registration()
    try:
        return choose_service(plugin.name, plugin.endpoint, plugin.versions)
    except KubeletKitError as error:
        raise Failure(str(error)) from None


@requirement(
    "endpoint",
    "serves each version that it names, at its endpoint",
    then="accepts the registration, and then fails every call",
    fix="give the socket's full path on the host, and list only the versions that you serve",
)
async def endpoint(fixture: Fixture) -> None:
    plugin = await fixture.connected()
    for version in plugin.dra_versions:
        for method in ("NodePrepareResources", "NodeUnprepareResources"):
            try:
                await plugin.call(method, [], version)
            except CallFailure as failure:
                # No kubelet sends an empty request, so any other refusal is fair.
                if "code = Unimplemented" in str(failure):
                    raise Failure(f"in {version}, {failure}") from None
