"""How the plugin introduces itself."""

from kubeletkit.check.deviceplugin._fixture import Fixture
from kubeletkit.check.deviceplugin._kubelet import Step
from kubeletkit.check.runner import Blocked, Failure, Skip, advice, requirement


@requirement(
    "registers",
    "registers with the kubelet",
    then="never hears of the resource, so pods that ask for it stay Pending",
    fix="call Register on device-plugins/kubelet.sock, or answer GetInfo on a socket in "
    "plugins_registry with the type DevicePlugin",
)
async def registers(fixture: Fixture) -> str:
    await fixture.await_first_attempt()
    return f"after {fixture.start_up:.2f} s"


@requirement(
    "api-version",
    "asks for API v1beta1",
    then='refuses it: requested API version "..." is not supported by kubelet',
    fix='send the version "v1beta1"',
)
async def api_version(fixture: Fixture) -> None:
    await _passed(fixture, Step.VERSION)


@requirement(
    "resource-name",
    "has a valid resource name",
    then='refuses it: the ResourceName "..." is invalid',
    fix="name it like example.com/widget, under a lower-case domain other than kubernetes.io",
)
async def resource_name(fixture: Fixture) -> str:
    await _passed(fixture, Step.NAME)
    return ", ".join(sorted({attempt.resource for attempt in await fixture.attempts()}))


@requirement(
    "endpoint",
    "names its socket correctly",
    then="dials a path that does not exist: failed to dial device plugin",
    fix="give Register the socket's file name alone, and GetInfo its full path or nothing",
)
async def endpoint(fixture: Fixture) -> None:
    await _passed(fixture, Step.ENDPOINT)


@requirement(
    "serves-first",
    "serves before it registers",
    then="calls back before Register returns, and after 10 s says: failed to dial device plugin",
    fix="start the gRPC server first, and keep it answering while Register is in progress",
)
async def serves_first(fixture: Fixture) -> None:
    await _passed(fixture, Step.DIAL)


@requirement(
    "options",
    "answers GetDevicePluginOptions",
    then="refuses it: failed to get device plugin options",
    fix="implement GetDevicePluginOptions; an empty reply will do",
)
async def options(fixture: Fixture) -> None:
    await _passed(fixture, Step.OPTIONS)


@requirement(
    "registers-once",
    "does not register a connected socket again",
    then="refuses it from 1.37: device plugin already connected",
    fix="register again only after losing the kubelet, and then on a socket with a new name",
)
async def registers_once(fixture: Fixture) -> None:
    await _passed(fixture, Step.DUPLICATE)


@advice(
    "options-agree",
    "states its options where they count",
    then="ignores the options in Register, and so never makes the calls that they ask for",
    fix="return the same options from GetDevicePluginOptions",
)
async def options_agree(fixture: Fixture) -> None:
    direct = [(a, a.request.options) for a in await fixture.accepted() if a.request]
    if not direct:
        raise Skip("it does not call Register")
    for attempt, announced in direct:
        for option in ("pre_start_required", "get_preferred_allocation_available"):
            if getattr(announced, option) and not getattr(attempt.options, option):
                raise Failure(f"{attempt.resource}: only Register sets {option}")


async def _passed(fixture: Fixture, step: Step) -> None:
    attempts = await fixture.attempts()
    for attempt in attempts:
        if attempt.step is step:
            raise Failure(f"{attempt.resource}: {attempt.refusal}")
    if all(attempt.step.value < step.value for attempt in attempts):
        raise Blocked(f"its registration did not get this far: {attempts[0].refusal}")
