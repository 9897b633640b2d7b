"""The real kubectl against the built-in node, and an image that the user loads."""

import asyncio
import contextlib
import fcntl
import hashlib
import io
import json
import os
import random
import re
import struct
import subprocess
import tarfile
import tempfile
import termios
from pathlib import Path

from kubeletkit.e2e.harness import container, eventually, pod, restarts, scenario

from .clusters import kubectl_command

ONCE = ("--rm", "--restart=Never", "--image=kubeletkit.invalid/host", "--command", "--")


@contextlib.asynccontextmanager
async def running(case, *words, **streams):
    process = await asyncio.create_subprocess_exec(
        *kubectl_command(case.node.target.cluster, f"--namespace={case.namespace}", *words),
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams,
    )
    try:
        async with asyncio.timeout(120):
            yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def kubectl(case, *words, stdin=b""):
    with tempfile.TemporaryFile() as file:
        file.write(stdin)
        file.seek(0)
        async with running(case, *words, stdin=file) as process:
            out, err = await process.communicate()
    return process.returncode, out, err


@scenario("CK-1", "logs: tail, since, timestamps, limit, previous", parallel=True)
async def test_logs(case):
    subject = await case.start(pod("p", container(script="seq 3; printf %20000s 4; echo")))
    await case.logged(subject, "4\n")

    async def logs(*flags):
        code, out, err = await kubectl(case, "logs", "p", *flags)
        assert code == 0, err
        return out

    whole = b"1\n2\n3\n" + b"4\n".rjust(20001)
    assert await logs() == await logs("--since=1h") == whole
    assert await logs("--since-time=2999-01-01T00:00:00Z") == await logs("--tail=0") == b""
    assert await logs("--tail=2") == whole[4:]
    assert await logs("--limit-bytes=3") == b"1\n2"
    assert re.fullmatch(rb"([\d-]+T[\d:]+\.\d{9}Z +\d\n){4}", await logs("--timestamps"))
    assert b"previous terminated container" in (await kubectl(case, "logs", "-p", "p"))[2]

    await case.exec(subject, "sh", "-c", "kill 1 &")
    await case.until(subject, lambda now: restarts(now, "main") == 1, "restarted")
    assert await logs("--previous") == whole


@scenario("CK-2", "logs --follow streams, and ends with the container", parallel=True)
async def test_follow(case):
    main = container(script="mkfifo /tmp/say; echo first; cat /tmp/say", stay=False)
    subject = await case.start(pod("p", main, restart="Never"))
    async with running(case, "logs", "--follow", "p") as process:
        assert await process.stdout.readline() == b"first\n"
        await case.run(subject, "sh", "-c", "echo last > /tmp/say")
        assert await process.stdout.read() == b"last\n"
        assert await process.wait() == 0


@scenario("CK-3", "exec: streams, input, exit codes", parallel=True)
async def test_exec(case):
    subject = await case.start(pod("p"))
    code, out, err = await kubectl(
        case, "exec", "p", "--", "sh", "-c", "echo o; echo e >&2; exit 9"
    )
    assert (code, out, err) == (9, b"o\n", b"e\ncommand terminated with exit code 9\n")
    data = random.Random(1).randbytes(3 << 20)
    assert await kubectl(case, "exec", "-i", "p", "--", "cat", stdin=data) == (0, data, b"")
    assert await kubectl(case, "exec", "-i", "p", "--", "true", stdin=data) == (0, b"", b"")
    assert await case.exec(subject, "sh", "-c", "sleep 86400 & echo left") == "left\n"
    code, _, err = await kubectl(case, "exec", "p", "--", "no-such-program")
    assert code == 1
    assert b"no-such-program" in err

    script = "echo $$; exec sleep 86400"
    async with running(case, "exec", "p", "--", "sh", "-c", script) as process:
        pid = int(await process.stdout.readline())

    async def killed():
        status = await case.run(subject, "cat", f"/proc/{pid}/cmdline")
        assert not status.stdout

    await eventually(killed, "the command of a client that left to end")


SIZED = 'until [ "$(stty size)" = "33 99" ]; do sleep 0.1; done; echo ready; read x; exit $x'


async def at_terminal(case, *words):
    """Run kubectl at a terminal of 33 by 99, and answer 5 to `SIZED`. Returns its exit code."""
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 33, 99, 0, 0))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    os.set_blocking(ours, False)
    seen = bytearray()

    async def ready():
        with contextlib.suppress(BlockingIOError):
            seen.extend(os.read(ours, 4096))
        assert b"ready\r\n" in seen, seen

    try:
        async with running(case, *words, **streams) as shell:
            await eventually(ready, "the terminal to be sized")
            os.write(ours, b"5\r")
            return await shell.wait()
    finally:
        os.close(ours)
        os.close(theirs)


@scenario("CK-4", "exec and run with a terminal have its size", parallel=True)
async def test_terminal(case):
    await case.start(pod("p", container(command=["sh"], stdin=True, tty=True), grace=1))
    assert await at_terminal(case, "exec", "-it", "p", "--", "sh", "-c", SIZED) == 5
    assert await at_terminal(case, "run", "q", "-it", *ONCE, "sh", "-c", SIZED) == 5


@scenario("CK-6", "run -i ends the container's input; attach leaves it open", parallel=True)
async def test_attach(case):
    data = random.Random(2).randbytes(1 << 20)
    script = "cat; echo e >&2; exit 4"
    code, out, err = await kubectl(
        case, "run", "q", "-i", "-q", *ONCE, "sh", "-c", script, stdin=data
    )
    assert (code, out == data, err[:2]) == (4, True, b"e\n"), err

    subject = await case.start(pod("p", container(command=["cat"], stdin=True), grace=1))
    for word in (b"first\n", b"second\n"):
        assert (await kubectl(case, "attach", "-i", "p", stdin=word))[0] == 0
    assert await case.logged(subject, "second") == "first\nsecond\n"


@scenario("CK-7", "a pod can end though an attached client has stopped reading", parallel=True)
async def test_stalled_attach(case):
    subject = await case.start(pod("p", container(command=["sh"], stdin=True), grace=1))
    ours, theirs = os.pipe()
    with open(ours, "rb"), open(theirs, "wb"):
        async with running(case, "attach", "-i", "p", stdout=theirs) as process:
            process.stdin.write(b"exec cat /dev/zero\n")
            await asyncio.to_thread(os.read, ours, 1)
            await case.delete(subject)


@scenario("CK-8", "port-forward reaches a pod's loopback, tunnelled or not", parallel=True)
async def test_port_forward(case):
    script = """if True:
        import socket
        server = socket.create_server(("127.0.0.1", 8080))
        print("listening", flush=True)
        while True:
            with server.accept()[0] as client, client.makefile("rb") as request:
                client.sendall(request.read()[::-1])
    """
    subject = await case.start(pod("p", container(command=["python3", "-c", script]), grace=1))
    await case.logged(subject, "listening")
    data = random.Random(3).randbytes(1 << 20)

    async def ask(port, question):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            writer.write(question)
            writer.write_eof()
            return await reader.read()

    for tunnelled in ("true", "false"):
        env = os.environ | {"KUBECTL_PORT_FORWARD_WEBSOCKETS": tunnelled}
        words = ("port-forward", "--address=127.0.0.1", "p", ":8080", ":81")
        async with running(case, *words, env=env) as process:
            lines = [await process.stdout.readline() for _ in range(2)]
            served, closed = (int(re.search(rb":(\d+) ->", line)[1]) for line in lines)
            assert await ask(served, data) == data[::-1]
            assert await ask(served, b"again") == b"niaga"
            assert await ask(closed, b"") == b""
            assert b"localhost:81 inside the pod: connection refused" in await process.stderr.read()


@scenario("CK-9", "mounts propagate as each container asks, and not to the host", parallel=True)
async def test_mount_propagation(case):
    def sharing(mode):
        mounts = [
            {"name": name, "mountPath": f"/{name}", "mountPropagation": mode}
            for name in ("empty", "host")
        ]
        return container(mode.lower(), volumeMounts=mounts, securityContext={"privileged": True})

    with tempfile.TemporaryDirectory() as folder:
        volumes = [
            {"name": "empty", "emptyDir": {}},
            {"name": "host", "hostPath": {"path": folder}},
        ]
        containers = map(sharing, ("None", "HostToContainer", "Bidirectional"))
        subject = await case.start(pod("p", *containers, volumes=volumes))

        async def shell(name, script):
            code, out, err = await kubectl(case, "exec", "p", "-c", name, "--", "sh", "-c", script)
            assert code == 0, err
            return out.decode().split()

        for name in ("hosttocontainer", "bidirectional"):
            each = f"mkdir $d && mount -t tmpfs tmpfs $d && echo {name} > $d/mark || exit"
            await shell(name, f"for d in /empty/{name} /host/{name}; do {each}; done")
        look = "cat /empty/*/mark /host/*/mark || true"
        assert await shell("none", look) == []
        assert await shell("bidirectional", look) == ["bidirectional"] * 2
        assert await shell("hosttocontainer", look) == ["bidirectional", "hosttocontainer"] * 2
        assert folder not in Path("/proc/self/mountinfo").read_text()
        await shell("bidirectional", "umount /host/bidirectional")
        await case.delete(subject)
    pods = case.node.target.cluster.directory / "kubelet/pods"
    assert not (pods / subject["metadata"]["uid"]).exists()


@scenario("CK-10", "a pod has its sysctls, and a memory volume its size", parallel=True)
async def test_sysctls_and_size(case):
    def setting(name):
        return {"sysctls": [{"name": name, "value": "123"}]}

    file = Path("/proc/sys/net/ipv4/tcp_keepalive_time")
    before = file.read_text()
    main = container(volumeMounts=[{"name": "v", "mountPath": "/v"}])
    volumes = [{"name": "v", "emptyDir": {"medium": "Memory", "sizeLimit": "1Mi"}}]
    context = setting("net/ipv4/tcp_keepalive_time")
    subject = await case.start(pod("p", main, volumes=volumes, securityContext=context))
    assert (await case.exec(subject, "cat", str(file)), file.read_text()) == ("123\n", before)
    assert "No space" in (await case.run(subject, "fallocate", "-l", "2M", "/v/file")).stderr
    unsafe = await case.create(pod("q", securityContext=setting("kernel.msgmax")))
    assert (await case.finished(unsafe))["status"]["reason"] == "SysctlForbidden"


def tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name.lstrip("/"))
            entry.size, entry.mode = len(data), 0o755
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def shell_image(name, **config):
    """A `docker save` archive of this machine's shell and its libraries."""
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", "/bin/sh"], text=True))
    files = {path: Path(path).read_bytes() for path in ("/bin/sh", *libraries)}
    layer = tar(files | {"/etc/passwd": b"app:x:1234:1234::/home/app:/bin/sh\n"})
    digests = [f"sha256:{hashlib.sha256(layer).hexdigest()}"]
    manifest = [{"Config": "config", "RepoTags": [name], "Layers": ["layer"]}]
    config = {"config": config, "rootfs": {"diff_ids": digests}}
    documents = {"config": config, "manifest.json": manifest}
    return tar({"layer": layer} | {k: json.dumps(v).encode() for k, v in documents.items()})


@scenario("CK-5", "a loaded image gives the entry point, user and variables", parallel=True)
async def test_loaded_image(case):
    name = f"example.invalid/{case.namespace}:1"
    script = """
        trap 'echo quit; exit 0' QUIT
        while read -r key value _; do [ $key = Uid: ] && user=$value; done < /proc/self/status
        [ -e /mark ] && echo marked; (: > /mark) 2> /dev/null
        echo $0 $COLOUR $PWD $user; while [ $0 = stay ]; do :; done
    """
    archive = shell_image(
        name,
        Entrypoint=["/bin/sh", "-c", script],
        Cmd=["default"],
        Env=["COLOUR=red"],
        User="app",
        WorkingDir="/etc",
        StopSignal="SIGQUIT",
    )
    unloaded = {"name": "main", "image": name, "imagePullPolicy": "Never"}
    early = await case.create(pod("early", unloaded, restart="Never"))
    await case.event(early, "ErrImageNeverPull")
    with tempfile.NamedTemporaryFile() as file:
        file.write(archive)
        file.flush()
        await case.node.target.cluster.load(Path(file.name))
    user = 1234 if os.geteuid() == 0 else 0
    assert await case.logs(await case.finished(early)) == f"default red /etc {user}\n"

    main = {"name": "main", "image": name, "args": ["stay"], "securityContext": {"runAsUser": 0}}
    for copy in ("first", "second"):  # The second does not see what the first wrote.
        subject = await case.start(pod(copy, main, grace=3600))
        assert await case.logged(subject, "stay") == "stay red /etc 0\n"
        await case.delete(subject)
