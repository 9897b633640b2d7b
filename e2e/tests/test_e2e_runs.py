"""Whole runs of `kubeletkit e2e`: what they print, what they write, and what they leave."""

import asyncio
import os
import signal
import sys
from xml.etree import ElementTree

import pytest

from kubeletkit.cluster import ClusterOptions, local_cluster
from kubeletkit.e2e.harness import container, eventually, pod, pods
from kubeletkit.images.host import HOST_IMAGE
from kubeletkit.internal.kube import connect, url
from kubeletkit.internal.model import name

IMAGE = "registry.invalid/theirs/kubeletkit:1"
SCENARIOS = """
import asyncio
from kubeletkit.e2e.harness import *

both_started = asyncio.Barrier(2)

@scenario("T-1", "passes", parallel=True, timeout=120)
async def test_passes(case):
    await both_started.wait()
    assert await case.exec(await case.start(pod("p")), "echo", "a b") == "a b\\n"

@scenario("T-2", "fails", parallel=True, timeout=120)
async def test_fails(case):
    await both_started.wait()
    with case.step("the pod starts"):
        failing = container("init", "echo last words; exit 7")
        await case.start(pod("doomed", init=[failing], restart="Never"))

@scenario("T-3", "is skipped", needs=[needs.kubelet("9.9")])
async def test_skipped(case):
    pass

@scenario("T-4", "meets a known fault")
async def test_known(case):
    with case.step("it", known_fault=KnownFault("cannot count", fixed_in="9.9")):
        assert 1 + 1 == 3

@scenario("T-5", "is partly skipped")
async def test_partial(case):
    case.skip_check("half", "no root")

@scenario("W-1", "waits")
async def test_waits(case):
    await case.service_account([])
    await case.enter(case.node.advertising("example.com/by-hand", 1))
    await case.start(pod("p"))
    await asyncio.Event().wait()
"""


async def start(*argv, cwd):
    (cwd / "mine.py").write_text(SCENARIOS)
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "kubeletkit.e2e", *map(str, argv)),
        cwd=cwd,
        env=os.environ | {"XML_OUTPUT_FILE": ""},
        stdout=asyncio.subprocess.PIPE,
    )


async def finish(process):
    output, _ = await process.communicate()
    return process.returncode, output.decode()


async def test_each_outcome_is_reported_and_a_failure_comes_with_its_evidence(tmp_path):
    run = await start("mine.py", "--only", "T-*", "--junit", "out.xml", cwd=tmp_path)
    status, output = await finish(run)
    assert status == 1
    assert [line.split()[0] for line in output.splitlines()[:5]] == [
        "PASS",
        "FAIL",
        "SKIP",
        "KNOWN",
        "PART",
    ], output
    for expected in ('at "the pod starts"', "with 7", "last words", "doomed: Normal Started"):
        assert expected in output
    assert output.splitlines()[-1].split() == ["mine", "1", "1", "1", "1", "1"]
    cases = ElementTree.parse(tmp_path / "out.xml").iter("testcase")
    assert {case.get("name"): [child.tag for child in case] for case in cases} == {
        "T-1 passes": [],
        "T-2 fails": ["failure"],
        "T-3 is skipped": ["skipped"],
        "T-4 meets a known fault": ["skipped"],
        "T-5 is partly skipped": ["properties", "skipped"],
    }


@pytest.fixture
async def foreign():
    """A real kubelet that already runs somebody's pod, and the flags that name it."""
    if os.geteuid():
        pytest.skip("the real kubelet needs root")
    async with (
        local_cluster(ClusterOptions(node="kubelet")) as cluster,
        connect(cluster.kubeconfig) as client,
    ):
        theirs = pod("theirs", container(cpu="100m"))
        theirs = pods.placed(theirs, node=cluster.node_name, image=HOST_IMAGE)
        await eventually(lambda: client.create(url("pods", "default"), theirs), "their pod")

        async def their_container():
            now = await client.get(url("pods", "default", "theirs"))
            assert pods.is_ready(now)
            return pods.container_status(now)["containerID"]

        before = await eventually(their_container, "their pod to run")
        await cluster.load(cluster.directory / "images/host.tar", IMAGE)
        flags = [
            *("--kubeconfig", cluster.kubeconfig, "--node-name", cluster.node_name),
            *("--image", IMAGE, "--kubelet-root", cluster.paths.root),
        ]
        yield cluster, client, flags

        async def only_theirs_is_left():
            assert [name(each) for each in await client.list(url("pods"))] == ["theirs"]
            roles = url("clusterroles", api="rbac.authorization.k8s.io/v1")
            for path in (url("namespaces"), roles):
                assert not [o for o in await client.list(path) if name(o).startswith("e2e-")]
            assert await their_container() == before
            node = await client.get(url("nodes", name=cluster.node_name))
            assert "example.com/by-hand" not in node["status"]["capacity"]

        await eventually(only_theirs_is_left, "everything of ours to be gone", within=60)
        assert not list(cluster.paths.device_plugins.glob("e2e-*"))
        assert not list(cluster.paths.cdi.iterdir())


async def test_a_users_node_is_restarted_only_with_their_word(foreign, tmp_path):
    cluster, _, flags = foreign
    suites = ["device_plugin_multiple", "device_plugin_recovery", "--only", "DP-1,DH-1,DF-3"]
    kubelet = cluster.pid("node")
    status, output = await finish(await start(*suites, *flags, cwd=tmp_path))
    assert (status, output.splitlines()[-1].split()) == (0, ["total", "1", "0", "2", "0"]), output
    assert "pass --disruptive" in output
    assert cluster.pid("node") == kubelet

    restart = (
        f"{sys.executable} -c 'import asyncio, sys; from kubeletkit.cluster import Cluster; "
        f"asyncio.run(Cluster.open(sys.argv[1]).restart_node())' {cluster.directory}"
    )
    flags += ["--disruptive", "--restart-command", restart]
    status, output = await finish(await start(*suites, *flags, cwd=tmp_path))
    assert (status, output.splitlines()[-1].split()) == (0, ["total", "2", "0", "0", "1"]), output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGQUIT])
async def test_an_interrupted_run_undoes_what_it_did(foreign, tmp_path, number):
    _, client, flags = foreign
    run = await start("mine.py", "--only", "W-1", *flags, cwd=tmp_path)

    async def running():
        assert sum(map(pods.is_ready, await client.list(url("pods")))) == 2

    try:
        await eventually(running, "the case's pod")
    finally:
        run.send_signal(number)
    assert (await finish(run))[0] == 130
