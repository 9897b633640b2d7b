"""Probes, hooks, readiness gates and deadlines: the order of things, statuses and events."""

from functools import partial
from random import Random

from kubeletkit.e2e.harness import container, pod, pods, sidecar
from kubeletkit.internal.model import Json
from tools.qa.parity.subject import Observation, Operation, Subject, has_ended

_MOST_PODS = 2
_GATE = "example.com/gate"
_CONDITIONS = ("Initialized", "ContainersReady", "Ready")
_SHARED: Json = {"volumeMounts": [{"name": "shared", "mountPath": "/shared"}]}
_VOLUMES = [{"name": "shared", "emptyDir": {}}]
_SERVER = "cd /shared; python3 -m http.server 8080 2>/dev/null &"


class Probes(Subject):
    """Draws depend on what the lane did and never on readiness, which a kubelet's restart drops."""

    async def set_up(self) -> None:
        self._passing: dict[str, dict[str, bool]] = {}

    def draw(self, random: Random) -> Operation:
        name, kind = f"p{next(self.numbers)}", random.random()
        if not self._passing or (len(self._passing) < _MOST_PODS and kind < 0.1):
            return self._create(name, random.choice(["exec", "httpGet"]))
        if kind < 0.45:
            chosen, what = random.choice(sorted(self._passing)), random.choice(["probe", "gate"])
            passes = not self._passing[chosen][what]
            text = f"the {what} of {chosen} {'passes' if passes else 'fails'}"
            return Operation(text, partial(self._turn, chosen, what, passes))
        if kind < 0.6:
            chosen = random.choice(sorted(self._passing))
            return Operation(f"{chosen} passes its deadline", partial(self._expire, chosen))
        policy = random.choice(["Always", "OnFailure", "Never"])
        if kind < 0.9:
            return self._fail_probe(name, policy, random)
        return Operation(f"the postStart hook of {name} fails", partial(self._fail_hook, name))

    def _create(self, name: str, handler: str) -> Operation:
        """Its containers and their hooks write down the order in which they act."""
        ready: Json = _shell("test -e /shared/ready")
        if handler == "httpGet":
            ready = {"httpGet": {"port": "web", "path": "/ready"}}
        report = "echo sidecar-stops >>/shared/log; cp /shared/log /dev/termination-log; exit"
        helper = sidecar(
            "helper",
            f"trap '{report}' TERM; echo sidecar-starts >>/shared/log; sleep 86400 & wait",
            startupProbe=_probe(_shell("test -e /shared/log && " + _note("startup")), failures=60),
            **_SHARED,
        )
        server = _SERVER if handler == "httpGet" else ""
        main = container(
            "main",
            f"trap '{_note('main-stops')}; exit' TERM; touch /shared/ready; {server}\n"
            "sleep 86400 & wait",
            ports=[{"name": "web", "containerPort": 8080}],
            readinessProbe=_probe(ready),
            lifecycle={when: _shell(_note(when)) for when in ("postStart", "preStop")},
            **_SHARED,
        )
        gates = [{"conditionType": _GATE}]
        manifest = pod(name, main, init=[helper], grace=30, volumes=_VOLUMES, readinessGates=gates)

        async def run() -> None:
            await self.case.create(manifest)
            self._passing[name] = {"probe": True, "gate": False}
            await self._settle(name)

        return Operation(f"create {name} with an {handler} readiness probe", run)

    async def _turn(self, name: str, what: str, passes: bool) -> None:
        self._passing[name][what] = passes
        if what == "probe":
            await self.case.exec(name, "touch" if passes else "rm", "/shared/ready")
        else:
            patch = {"status": {"conditions": [{"type": _GATE, "status": str(passes)}]}}
            await self.case.client.patch(self.case.url("pods", name, "status"), patch, "strategic")
        await self._settle(name)

    async def _settle(self, name: str) -> None:
        passing = self._passing[name]

        def settled(now: Json) -> bool:
            probed = (pods.condition(now, "ContainersReady") or {}).get("status") == "True"
            return probed == passing["probe"] and pods.is_ready(now) == all(passing.values())

        await self.case.until(name, settled, f"as ready as {passing} make it")

    async def _expire(self, name: str) -> object:
        del self._passing[name]
        patch = {"spec": {"activeDeadlineSeconds": 1}}
        await self.case.client.patch(self.case.url("pods", name), patch, "strategic")
        ended = await self.case.until(name, has_ended, "at its end")
        await self.case.delete(name)
        order = pods.container_status(ended, "helper")["state"]["terminated"].get("message")
        return order, [ended["status"].get(key) for key in ("phase", "reason", "message")]

    def _fail_probe(self, name: str, policy: str, random: Random) -> Operation:
        """The probe fails only in the first run, which exits with 0 when it is told to stop."""
        kind = random.choice(["liveness", "startup"])
        # Without `exec`, containerd would wait for the shell's child in spite of the time-out.
        how = random.choice(["exit 1", "exec sleep 60"])
        check = _shell(f"test -e /shared/killed || {{ echo unwell; {how}; }}")
        main = container(
            "main",
            "trap 'exit 0' TERM; sleep 86400 & wait",
            lifecycle={"preStop": _shell("touch /shared/killed; exit 1")},
            **_SHARED,
        )
        main[f"{kind}Probe"] = _probe(check) | {"timeoutSeconds": 3}

        def over(now: Json) -> bool:
            return has_ended(now) or (pods.is_ready(now) and pods.restarts(now) > 0)

        async def run() -> object:
            await self.case.create(pod(name, main, restart=policy, grace=30, volumes=_VOLUMES))
            await self.case.until(name, over, "restarted or at its end")
            return await self._conclude(name, "Unhealthy", "Killing", "FailedPreStopHook")

        return Operation(f"the {kind} probe of {name} does `{how}` under {policy}", run)

    async def _fail_hook(self, name: str) -> object:
        main = container(command=["sleep", "60"], lifecycle={"postStart": _shell("exit 1")})
        await self.case.create(pod(name, main, restart="Never", grace=1))
        await self.case.until(name, has_ended, "at its end")
        return await self._conclude(name, "FailedPostStartHook", "Killing")

    async def _conclude(self, name: str, *reasons: str) -> object:
        """What became of a pod, and its first event for each reason. It is then deleted."""
        events = [await self.case.event(name, reason) for reason in reasons]
        now = await self.case.get(name)
        await self.case.delete(name)
        said = [(e["type"], e["involvedObject"]["fieldPath"], e["message"]) for e in events]
        return pods.phase(now), pods.restarts(now), said

    async def observe(self) -> Observation:
        seen = await super().observe()
        for name, now in self.case.pods.objects.items():
            for kind in _CONDITIONS:
                found = pods.condition(now, kind) or {}
                seen[f"pod/{name}/{kind}"] = [found.get(k) for k in ("status", "reason", "message")]
            for status in pods.container_statuses(now):
                for key in ("started", "ready"):
                    seen[f"pod/{name}/{status['name']}/{key}"] = status.get(key)
        return seen


def _shell(script: str) -> Json:
    return {"exec": {"command": ["sh", "-c", script]}}


def _note(word: str) -> str:
    """Once only, since a restarted kubelet tries a startup probe again."""
    return f"{{ grep -q {word} /shared/log || echo {word} >>/shared/log; }}"


def _probe(handler: Json, failures: int = 1) -> Json:
    return handler | {"periodSeconds": 1, "timeoutSeconds": 20, "failureThreshold": failures}
