"""The manual's examples work, its commands parse and its links resolve.

A block is run by the test for its language. `<!-- example: WAY -->` above it picks another test,
and `<!-- example: not run, REASON -->` none.
"""

import ast
import asyncio
import json
import re
import subprocess
from unittest import mock

import pytest
import yaml

from kubeletkit import resize
from kubeletkit.cli.parser import make_parser
from kubeletkit.machine import file
from kubeletkit.testing import Kubelet

from .manual import BLOCKS, PAGES, PATIENCE, ROOT, block, commands, new_shell, prose

WAIT = f"kubectl wait --timeout={PATIENCE}s"
WAYS = {
    *("", "text", "mermaid", "starlark"),  # These hold no program.
    "tutorial",  # These run together.
    *("conftest.py", "kubelet.yaml", "driver"),  # These and the next set the scene for others.
    *("starts the cluster with pinned CPUs", "starts the cluster with pod groups"),
    *("starts the cluster with simulated devices", "cards.yaml", "half.yaml"),
}


def examples(*ways):
    WAYS.update(ways)
    found = [each for each in BLOCKS if each.way in ways]
    assert {each.way for each in found} == set(ways), f"the manual lacks one of {ways}"
    return pytest.mark.parametrize("example", found, ids=str)


# Reading


def test_every_block_is_run_or_says_why_not():
    assert [str(b) for b in BLOCKS if b.way not in WAYS and not b.way.startswith("not run, ")] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_parses(page, capsys):
    whole = [b.text for b in BLOCKS if b.page == page.name and b.language != "python"]
    for arguments in commands("\n".join(whole)):
        make_parser(arguments[0]).parse_args(arguments)
    # In a sentence, a command may stop short.
    for arguments in commands("\n".join(re.findall(r"`(kubeletkit [^`]*)`", prose(page)))):
        try:
            make_parser(arguments[0]).parse_args(arguments)
        except SystemExit as end:
            assert not end.code or " required" in capsys.readouterr().err, arguments  # noqa: PT017


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not anchor or not target.exists():
            return target.exists()
        headings = re.findall(r"(?m)^#+ (.*)", prose(target))
        return anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]

    links = re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page))
    assert [link for link in links if not resolves(link)] == []


# With no cluster


@examples("machine.yaml")
def test_a_machine_file_is_read(example):
    machine = file.parse(example.text.encode(), str(example))
    assert (len(machine.numa), len(machine.cpus), len(machine.devices[0].members)) == (8, 512, 64)


@pytest.fixture
def shell():
    with new_shell() as opened:
        yield opened


def save(shell, example):
    """Writes a block to the file that its first line names."""
    return shell.write(re.match(r"# (\S+)\n", example.text)[1], example.text)


def allocate_one(shell, source, resource):
    shell.write("plugin.py", source)
    with Kubelet(timeout=PATIENCE) as kubelet:
        shell.env["KUBELET_ROOT"] = str(kubelet.paths.root)
        with shell.start("python plugin.py"):
            kubelet.wait_for(resource)
            return kubelet.allocate(resource, numa_nodes=[0])


@examples("plugin")
def test_a_plugin_serves_a_container(example, shell):
    assert allocate_one(shell, example.text, "example.com/widget").env == {"WIDGETS": "w1"}


@examples("plugin with a vendor's library")
def test_a_plugin_offers_its_vendors_cards(example, shell):
    card = "Mock(serial='s1', path='/dev/null')"
    vendor = f"from unittest.mock import Mock\ninit = shutdown = Mock()\ncards = lambda: [{card}]"
    shell.write("vendor.py", vendor)
    container = allocate_one(shell, f"{example.text}\nCards().run()", "example.com/card")
    assert [node.host_path for node in container.device_nodes] == ["/dev/null"]


@examples("plugin commands")
def test_each_plugin_command_finds_what_it_would_offer(example, shell):
    shell.run(re.sub(r"(?m)(?<=.)( --dry-run)?$", " --dry-run", example.text))


@examples("plugin configuration")
def test_a_plugin_configuration_is_read(example, shell):
    shell.write("plugin.yaml", example.text)
    shell.run("kubeletkit plugin --config plugin.yaml --dry-run")


@examples("chart values")
def test_the_chart_takes_these_values(example, shell):
    assert "kind: DaemonSet" in shell.run(f"helm template deploy/chart -f {save(shell, example)}")


@examples("chart commands")
def test_each_helm_command_makes_a_daemon_set(example, shell):
    for values in (each for each in BLOCKS if each.way == "chart values"):
        save(shell, values)
    made = shell.run(example.text.replace("helm install", "helm template"))
    assert made.count("kind: DaemonSet") == example.text.count("helm install")


@examples("part of a driver")
def test_a_part_of_a_driver_runs(example):
    names = {"vendor": mock.Mock()}
    exec("import secrets; from dataclasses import *; from typing import *", names)
    exec("from kubeletkit.core import Quantity; from kubeletkit.dra import *", names)
    exec(example.text, names)
    if "prepare" in names:
        claim = mock.Mock(state={})
        names["prepare"](None, claim)
        names["unprepare"](None, claim)
        made, destroyed = names["vendor"].mock_calls
        assert made.args == destroyed.args


@examples("workflow")
def test_a_workflow_checks_a_plugin_and_keeps_the_report(example):
    (job,) = yaml.safe_load(example.text)["jobs"].values()
    (arguments,) = commands("\n".join(step.get("run", "") for step in job["steps"]))
    assert str(make_parser("check").parse_args(arguments).junit) == job["steps"][-1]["with"]["path"]


# With a cluster of their own, if any


@examples("sh")
def test_a_walk_through_runs_and_prints_what_its_comments_say(example, shell):
    shell.program("my-plugin", "python examples/device-plugin/plugin.py")
    printed = shell.run(example.text)
    assert set(re.findall(r"kubectl logs .*# (.*)", example.text)) <= set(printed.splitlines())


def test_the_tutorial_runs_from_top_to_bottom(shell):
    script = ""
    for step in (each for each in BLOCKS if each.way == "tutorial"):
        if step.language == "sh":
            script += step.text
        else:
            save(shell, step)
    printed = shell.run(script)
    promised = re.findall(r"# prints: (.*)", script)
    assert promised
    assert [text for text in promised if text not in printed] == []


@examples("with simulated devices")
def test_simulated_devices_are_broken_and_claimed(example, shell):
    for name in ("cards.yaml", "half.yaml"):
        shell.write(name, block(name).text)
    printed = shell.run(block("starts the cluster with simulated devices").text + example.text)
    assert re.search(r"nic-1 .* Unhealthy\n", printed)
    assert example.text.split("# ")[-1] in printed


@examples("python")
def test_a_program_runs(example, shell):
    shell.run(f"python {shell.write('program.py', example.text)}")


@examples("pytest")
def test_a_test_passes(example, shell):
    shell.write("conftest.py", block("conftest.py").text)
    shell.write("test_it.py", example.text)
    assert "1 passed" in shell.run("python -m pytest -q test_it.py")


# On the cluster of node-configuration.md

GPUS = """
from kubeletkit.deviceplugin import Device, DevicePlugin

class Gpus(DevicePlugin):
    resource = "example.com/gpu"

    def devices(self):
        return [Device(f"gpu{n}", numa_nodes=[n]) for n in range(2)]

Gpus().run()
"""


def start_pod(shell, name, container, limits):
    main = {"name": container, "image": "kubeletkit.invalid/host", "command": ["sleep", "3600"]}
    spec = {"containers": [main | {"resources": {"limits": limits}}]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
    shell.write("pod.json", json.dumps(pod))
    shell.run("kubectl replace --force --grace-period=0 -f pod.json")
    shell.run(f"{WAIT} --for=condition=Ready pod/{name}")


def transcript(shell, example):
    """Each command's lines as the manual shows them, and as they are, split into words."""
    for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:[^$\n].*\n)*)", example.text):
        yield [[line.split() for line in text.splitlines()] for text in (shown, shell.run(command))]


class TestWhoHoldsWhat:
    @pytest.fixture(scope="class")
    @classmethod
    def shell(cls):
        with new_shell() as shell:
            shell.write("kubelet.yaml", block("kubelet.yaml").text)
            shell.run(block("starts the cluster with pinned CPUs").text)
            shell.use_cluster()
            with shell.start(f"python {shell.write('gpus.py', GPUS)}"):
                start_pod(
                    shell, "train", "main", {"cpu": 2, "memory": "64Mi", "example.com/gpu": 1}
                )
                yield shell

    @examples("with the pod train")
    def test_it_shows_the_pod(self, example, shell):
        if example.language == "console":
            for shown, printed in transcript(shell, example):
                assert printed == shown
            return
        program = shell.write("program.py", example.text)
        with shell.start(f"timeout {PATIENCE} python {program}", subprocess.PIPE) as process:
            assert "train main" in process.stdout.readline()
            assert ".watch(" in example.text or process.wait() == 0


# On the cluster of pod-groups.md

ONE_GPU = """
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: one-gpu}
spec: {spec: {devices: {requests: [{name: gpu, exactly: {deviceClassName: widgets.example.com}}]}}}
"""


class TestPods:
    @pytest.fixture(scope="class")
    @classmethod
    def shell(cls):
        with new_shell() as shell:
            shell.run(block("starts the cluster with pod groups").text)
            shell.use_cluster()
            yield shell

    @pytest.fixture
    def web(self, shell):
        start_pod(shell, "web", "app", {"cpu": "100m", "memory": "64Mi"})

    @examples("with the driver and one-gpu")
    def test_the_driver_serves_a_groups_member(self, example, shell):
        shell.write("group.yaml", f"{ONE_GPU}---\n{example.text}")
        with shell.start(f"python {shell.write('driver.py', block('driver').text)}"):
            shell.run("kubectl apply -f examples/dra-driver/deviceclass.yaml -f group.yaml")
            shell.run(f"{WAIT} --for=condition=Ready pod/trainer-0")
            assert re.search(r"WIDGET_(\d)=widget-\1", shell.run("kubectl exec trainer-0 -- env"))
            holders = "kubectl get resourceclaims -ojsonpath={..reservedFor[*].name}"
            assert shell.run(holders) == "trainers"
            shell.run("kubectl delete pod/trainer-0 --now")

    @examples("with the pod web")
    def test_the_pod_is_resized(self, example, shell, web):
        for shown, printed in transcript(shell, example):
            assert printed == shown
        if example.language == "python":
            assert shell.run(f"python {shell.write('program.py', example.text)}").count("\n") == 1
        assert shell.run("kubectl get pod/web -ojsonpath={..allocatedResources.cpu}") == "500m"

    @examples("with the pod web, in another state")
    def test_the_table_has_these_rows_and_columns(self, example, shell, web):
        ((shown, printed),) = transcript(shell, example)
        assert printed[0] == shown[0]
        assert [row[:2] for row in printed] == [row[:2] for row in shown]

    @examples("part of a controller")
    def test_a_part_of_a_controller_runs(self, example, shell, web):
        async def run():
            async with resize.AsyncClient(kubeconfig=shell.env["KUBECONFIG"]) as client:
                pod = await client.get("web")
                desired = resize.resized(pod, "app", cpu="200m")
                names = dict(resize=resize, client=client, pod=pod, desired=desired)  # noqa: C408
                names["pod_from_watch"] = pod
                flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
                await eval(compile(example.text, str(example), "exec", flags), names)
                return names["verdict"]

        assert asyncio.run(run()).outcome is resize.Outcome.WAITING

    @examples("scenario")
    def test_a_scenario_passes(self, example, shell):
        shell.write("test_mine.py", example.text)
        assert "PASS" in shell.run(f"kubeletkit e2e test_mine.py --dir {shell.cluster}")
