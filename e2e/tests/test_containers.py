"""What a container finds around it on the built-in node."""

import base64
import json
import os
import textwrap

from kubeletkit.e2e.harness import (
    container,
    container_status,
    eventually,
    needs,
    phase,
    pod,
    scenario,
)

ROOT = os.geteuid() == 0


def once(name, *containers, **spec):
    return pod(name, *containers, restart="Never", **spec)


def python(script, **fields):
    return container(command=["python3", "-c", textwrap.dedent(script)], **fields)


def mount(name, path, **fields):
    return {"name": name, "mountPath": path, **fields}


def field(name, path):
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def config_map(name, **data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}


def secret(name, **data):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data}


async def output(case, manifest):
    done = await case.finished(await case.create(manifest))
    text = await case.logs(done, "main")
    assert phase(done) == "Succeeded", text
    return text


async def waiting(case, subject, reason):
    def state(now):
        return container_status(now, "main")["state"]["waiting"]

    now = await case.until(subject, lambda now: state(now)["reason"] == reason, reason)
    return state(now)["message"]


@scenario("CT-1", "variables come from the spec, the pod, ConfigMaps and Secrets", parallel=True)
async def test_environment(case):
    await case.apply(config_map("settings", colour="red"))
    await case.apply(secret("keys", pin="1234"))
    main = container(
        cpu="100m/1500m",
        command=["sh", "-c", 'echo "$1"; env', "sh"],
        args=["$(BOTH) $$(BOTH) $(UNSET)"],
        envFrom=[{"prefix": "CM_", "configMapRef": {"name": "settings"}}],
    )
    cores = {"resourceFieldRef": {"resource": "limits.cpu"}}
    main["env"] = [
        field("NODE", "spec.nodeName"),
        field("APP", "metadata.labels['app']"),
        {"name": "PIN", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "pin"}}},
        {"name": "CORES", "valueFrom": cores},
        {"name": "BOTH", "value": "$(CM_colour)+$(PIN) é😀"},
    ]
    first, *lines = (await output(case, once("p", main, labels={"app": "a"}))).splitlines()
    assert first == "red+1234 é😀 $(BOTH) $(UNSET)"
    assert {f"NODE={case.node.name}", "APP=a", "CORES=2", "HOSTNAME=p"} <= set(lines)


@scenario("CT-2", "a container waits for a missing Secret, and says so", parallel=True)
async def test_missing_secret(case):
    subject = await case.create(pod("p", container(envFrom=[{"secretRef": {"name": "late"}}])))
    assert await waiting(case, subject, "CreateContainerConfigError") == 'secret "late" not found'
    await case.apply(secret("late", KEY="v"))
    assert (await case.env(await case.ready(subject)))["KEY"] == "v"


@scenario("CT-3", "projected files follow their sources; a subPath does not", parallel=True)
async def test_projected_volumes(case):
    await case.apply(secret("keys", pin="1234", other="hidden"))
    labels = {"path": "labels", "fieldRef": {"fieldPath": "metadata.labels"}}
    item = {"key": "pin", "path": "a/pin", "mode": 0o400}
    volumes = [
        {"name": "c", "configMap": {"name": "settings"}},
        {"name": "s", "secret": {"secretName": "keys", "items": [item]}},
        {"name": "d", "downwardAPI": {"items": [labels]}},
    ]
    mounts = [mount(n, f"/{n}") for n in "csd"] + [mount("c", "/etc/colour", subPath="colour")]
    main = container(volumeMounts=mounts)
    subject = await case.create(pod("p", main, volumes=volumes, labels={"app": "a"}))
    await case.event(subject, "FailedMount", 'configmap "settings" not found')
    await case.apply(config_map("settings", colour="red"))
    await case.ready(subject)
    files = ("/c/colour", "/s/a/pin", "/d/labels", "/etc/colour")
    assert await case.exec(subject, "cat", *files) == 'red1234app="a"red'
    assert await case.exec(subject, "sh", "-c", "ls /s; stat -c %a /s/a/pin") == "a\n400\n"
    assert "Read-only" in (await case.run(subject, "touch", "/c/x")).stderr

    await case.client.patch(case.url("configmaps", "settings"), {"data": {"colour": "blue"}})
    await case.client.patch(case.url("pods", "p"), {"metadata": {"labels": {"app": "b"}}})

    async def updated():
        assert await case.exec(subject, "cat", "/c/colour", "/d/labels") == 'blueapp="b"'

    await eventually(updated, "the new values")
    assert await case.exec(subject, "cat", "/etc/colour") == "red"


@scenario("CT-4", "a pod reaches the API server as its service account", parallel=True)
async def test_in_cluster_access(case):
    rule = {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]}
    account = await case.service_account([rule])
    script = f"""
        import os, ssl, urllib.request as http
        home = "/var/run/secrets/kubernetes.io/serviceaccount/"
        token = open(home + "token").read()
        server = "https://{{KUBERNETES_SERVICE_HOST}}:{{KUBERNETES_SERVICE_PORT}}".format(**os.environ)
        request = http.Request(server + "/api/v1/nodes/{case.node.name}")
        request.add_header("Authorization", "Bearer " + token)
        tls = ssl.create_default_context(cafile=home + "ca.crt")
        print(http.urlopen(request, context=tls).status, token.split(".")[1])
    """
    for name, host in (("own", False), ("host", True)):
        manifest = once(name, python(script), serviceAccountName=account, hostNetwork=host)
        status, claims = (await output(case, manifest)).split()
        assert status == "200"
        assert json.loads(base64.urlsafe_b64decode(claims + "=="))["kubernetes.io"]["pod"] == {
            "name": name,
            "uid": (await case.get(name))["metadata"]["uid"],
        }


@scenario("CT-5", "containers share their pod's namespaces and no other's", parallel=True)
async def test_namespaces(case):
    async def namespaces(subject, name):
        links = [f"/proc/self/ns/{kind}" for kind in ("net", "ipc", "uts", "pid")]
        return (await case.exec(subject, "readlink", *links, container=name)).split()

    def same(first, second):
        return [one.partition(":")[0] for one in first if one in second]

    pair = container("a"), container("b")
    plain = await case.start(pod("plain", *pair))
    shared = await case.start(pod("shared", *pair, shareProcessNamespace=True))
    host = await case.start(pod("host", *pair, hostNetwork=True, hostPID=True, hostIPC=True))
    seen = {
        (subject["metadata"]["name"], name): await namespaces(subject, name)
        for subject in (plain, shared, host)
        for name in "ab"
    }
    assert same(seen["plain", "a"], seen["plain", "b"]) == ["net", "ipc", "uts"]
    assert same(seen["shared", "a"], seen["shared", "b"]) == ["net", "ipc", "uts", "pid"]
    assert same(seen["plain", "a"], seen["shared", "a"] + seen["host", "a"]) == []
    assert seen["host", "a"][0] == os.readlink("/proc/self/ns/net")
    await case.exec(plain, "sh", "-c", "echo hi > /dev/shm/note", container="a")
    assert await case.exec(plain, "cat", "/dev/shm/note", container="b") == "hi\n"


@scenario("CT-6", "emptyDir is shared, and hostPath is checked for its type", parallel=True)
async def test_directories(case):
    folder = f"/var/lib/kubelet/{case.namespace}"
    volumes = [
        {"name": "work", "emptyDir": {}},
        {"name": "host", "hostPath": {"path": folder, "type": "DirectoryOrCreate"}},
    ]
    first = container(
        "first", "echo hi > /w/f", stay=False, volumeMounts=[mount("work", "/w", subPath="x/y")]
    )
    # Below /usr, the host image has no writable place for a mount point.
    mounts = [mount("work", "/usr/local/vendor/w", readOnly=True), mount("host", "/host")]
    script = "cp /usr/local/vendor/w/x/y/f /host; ! touch /usr/local/vendor/w/g"
    main = container(script=script, stay=False, volumeMounts=mounts)
    await output(case, once("p", main, init=[first], volumes=volumes))
    assert (case.node.paths.root / case.namespace / "f").read_text() == "hi\n"
    assert not os.path.exists("/usr/local/vendor")

    wrong = [{"name": "host", "hostPath": {"path": folder, "type": "Socket"}}]
    main = container(volumeMounts=[mount("host", "/host")])
    subject = await case.create(pod("wrong", main, volumes=wrong))
    await case.event(subject, "FailedMount", f"{folder} is not a socket file")


@scenario("CT-7", "a restricted pod runs Python", parallel=True, security="restricted")
async def test_restricted(case):
    script = """
        import os, kubeletkit.core
        status = dict(line.split(":") for line in open("/proc/self/status"))
        open("/tmp/scratch", "w").close()
        print(os.getuid(), int(status["CapBnd"], 16), status["NoNewPrivs"].strip())
    """
    user, capabilities, locked = (await output(case, once("p", python(script)))).split()
    assert (capabilities, locked) == ("0", "1")
    if ROOT:
        assert int(user) == (await case.get("p"))["spec"]["securityContext"]["runAsUser"]
    else:
        await case.event("p", "NotPrivileged", "need a node started by root")


@scenario("CT-8", "capabilities, a read-only root and runAsNonRoot hold", parallel=True)
async def test_security_context(case):
    async def capabilities(name, **context):
        main = container(
            script="grep CapEff /proc/self/status", stay=False, securityContext=context
        )
        return int((await output(case, once(name, main))).split()[1], 16)

    net_admin, sys_admin = 1 << 12, 1 << 21
    assert await capabilities("plain") == 0xA80425FB
    only = {"drop": ["ALL"], "add": ["NET_ADMIN"]}
    assert await capabilities("one", capabilities=only) == net_admin
    assert await capabilities("privileged", privileged=True) & sys_admin

    context = {"readOnlyRootFilesystem": True}
    main = container(script="! touch /x", stay=False, securityContext=context)
    assert "Read-only" in await output(case, once("fixed", main))
    refused = await case.create(pod("refused", securityContext={"runAsNonRoot": True}))
    assert "image will run as root" in await waiting(case, refused, "CreateContainerConfigError")


@scenario("CT-9", "limits are in the cgroup and are enforced", parallel=True, needs=[needs.cgroups])
async def test_limits(case):
    subject = await case.start(pod("p", container(cpu="50m/500m", memory="32Mi/64Mi")))
    for reading in (case.cgroup(subject, "main").read(), case.cgroup(subject).read()):
        assert (reading.cpu_quota, reading.memory) == (50_000, 64 << 20)
    files = "/sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes"
    assert (await case.run(subject, "sh", "-c", f"cat {files}")).stdout == f"{64 << 20}\n"
    assert 900 < int(await case.exec(subject, "cat", "/proc/1/oom_score_adj")) <= 999
    cgroup = case.cgroup(subject)
    await case.delete(subject)
    assert not cgroup.exists()

    greedy = python("ballast = b'x' * (256 << 20)", memory="32Mi")
    done = await case.finished(await case.create(once("greedy", greedy)))
    ended = container_status(done, "main")["state"]["terminated"]
    assert (ended["reason"], ended["exitCode"]) == ("OOMKilled", 137)


@scenario("CT-10", "what is ignored or missing is named in an event", parallel=True)
async def test_unsupported(case):
    limited = container(resources={"ephemeral-storage": "1Gi"})
    volume = {"name": "v", "nfs": {"server": "nfs.invalid", "path": "/"}}
    subject = await case.start(pod("p", limited, volumes=[volume]))
    await case.event(subject, "Unsupported", 'ephemeral-storage limit of container "main"')
    await case.event(subject, "Unsupported", "no nfs volumes")

    absent = await case.create(
        pod("absent", container(image="example.invalid/absent:1", imagePullPolicy="Never"))
    )
    await case.event(absent, "ErrImageNeverPull", "kubeletkit cluster load")
    assert "example.invalid/absent:1" in await waiting(case, absent, "ErrImageNeverPull")


@scenario("CT-11", "a device that is merely mounted opens only with privileges", parallel=True)
async def test_mounted_device(case):
    volumes = [{"name": "dev", "hostPath": {"path": "/dev"}}]
    mounts = [mount("dev", "/host/dev", readOnly=True)]
    plain = container("plain", volumeMounts=mounts)
    privileged = container("privileged", volumeMounts=mounts, securityContext={"privileged": True})
    subject = await case.start(pod("p", plain, privileged, volumes=volumes))
    read = ("head", "-c", "1", "/host/dev/zero")
    assert "Permission denied" in (await case.run(subject, *read, container="plain")).stderr
    assert await case.exec(subject, *read, container="privileged") == "\0"
