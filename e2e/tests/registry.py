"""A registry on loopback, and tiny images to put in it."""

import asyncio
import base64
import contextlib
import hashlib
import http.client
import io
import json
import os
import re
import shutil
import subprocess
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from kubeletkit.cluster import programs
from kubeletkit.internal.linux import ARCHITECTURE

USERNAME, PASSWORD = "reader", "s3cret-of-the-registry"
REFUSAL = "this shelf is for members"


def tiny_image(files=None, *, programs=("sh", "sleep", "cat"), architecture=ARCHITECTURE, **config):
    """A `docker save` archive, with these programs of the machine's in /bin. It sleeps by default.

    `files` maps paths to text or bytes, and `config` has keys such as Cmd and Env.
    """
    sources = {f"/bin/{name}": shutil.which(name) for name in programs}
    linked = subprocess.run(["ldd", *sources.values()], capture_output=True, text=True).stdout
    sources |= {path: path for path in re.findall(r"(/\S+) \(0x", linked)}
    contents = {}
    for path, source in sources.items():
        with open(source, "rb") as file:
            contents[path] = file.read()
    layer = _tar(contents | (files or {}))
    image = {
        "os": "linux",
        "architecture": architecture,
        "config": {"Cmd": ["sleep", "3600"], "Env": ["PATH=/bin"], **config},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config", "Layers": ["layer"]}]
    return _tar(
        {"layer": layer, "config": json.dumps(image), "manifest.json": json.dumps(manifest)}
    )


def _tar(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for path, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(path.lstrip("/"))
            member.size, member.mode = len(data), 0o755
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def docker_config(host, password=PASSWORD):
    auth = base64.b64encode(f"{USERNAME}:{password}".encode()).decode()
    return {"auths": {host: {"auth": auth}}}


class Registry(ThreadingHTTPServer):
    """A front for crane's registry. A repository's first folder says how it is served.

    `private/` takes USERNAME and PASSWORD, `silent/` never answers, and `stalled/` stops in the
    middle of a layer. `requests` lists each method and path.
    """

    def __init__(self, crane, behind, folder):
        super().__init__(("127.0.0.1", 0), _Front)
        self.host = f"127.0.0.1:{self.server_port}"
        self.crane, self.behind, self.folder = crane, behind, folder
        self.requests = []
        self.closing = threading.Event()

    def push(self, name, *archives):
        """Stores an image, or an index of several, as `PATH:TAG`. Returns the name to pull."""
        target, pushed = f"{self.behind}/{name}", []
        for number, archive in enumerate(archives):
            (file := self.folder / f"{os.urandom(8).hex()}.tar").write_bytes(archive)
            suffix = f"-{number}" if len(archives) > 1 else ""
            pushed.append(self._crane("push", file, target + suffix))
        if len(pushed) > 1:
            self._crane("index", "append", f"--tag={target}", *(f"--manifest={m}" for m in pushed))
        return f"{self.host}/{name}"

    def digest(self, name):
        return self._crane("digest", name.replace(self.host, self.behind))

    def downloads(self, repository):
        """How many blobs have been asked for."""
        return sum(each.startswith(f"GET /v2/{repository}/blobs/") for each in self.requests)

    def stop(self):
        """Makes it refuse connections."""
        self.closing.set()
        self.shutdown()
        self.server_close()

    def _crane(self, *arguments):
        env = {"DOCKER_CONFIG": str(self.folder)}
        done = subprocess.run([self.crane, *arguments], capture_output=True, text=True, env=env)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()


class _Front(BaseHTTPRequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError):
            if self.rfile.peek(1)[:1] == b"\x16":  # Clients try TLS first.
                self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
            else:
                super().handle()

    def do_GET(self):
        registry, shelf = self.server, self.path.split("/")[2]
        registry.requests.append(f"{self.command} {self.path}")
        login = f"Basic {docker_config('')['auths']['']['auth']}"
        if shelf in ("", "private") and self.headers["Authorization"] != login:
            body = json.dumps({"errors": [{"code": "UNAUTHORIZED", "message": REFUSAL}]}).encode()
            headers = {"WWW-Authenticate": 'Basic realm="tests"', "Content-Length": len(body)}
            self._answer(401, headers, body)
        elif shelf == "silent":
            registry.closing.wait()
        else:
            with contextlib.closing(http.client.HTTPConnection(registry.behind)) as connection:
                connection.request(self.command, self.path, headers=self.headers)
                answer = connection.getresponse()
                body = answer.read()
            stalls = shelf == "stalled" and len(body) > 100_000
            self._answer(answer.status, answer.headers, body[: len(body) // 2] if stalls else body)
            if stalls:
                registry.closing.wait()

    do_HEAD = do_GET

    def _answer(self, status, headers, body):
        self.send_response(status)
        for name, text in headers.items():
            self.send_header(name, text)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def local_registry(folder):
    """Runs a `Registry`, with its files in `folder`.

    Clusters that start inside the block pull only from loopback, and have their image cache in
    `folder/cache` and their logins in `folder/docker` and `folder/auth.json`, not the user's.
    """
    with ThreadPoolExecutor() as thread:  # The caller may be in an event loop.
        crane = thread.submit(asyncio.run, programs.find_program("crane")).result()
    (folder / "docker").mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text("{}")
    environment = {
        "KUBELETKIT_PULL": "loopback",
        "KUBELETKIT_IMAGE_CACHE": str(folder / "cache"),
        "DOCKER_CONFIG": str(folder / "docker"),
        "REGISTRY_AUTH_FILE": str(folder / "auth.json"),
    }
    command = [crane, "registry", "serve", "--address=127.0.0.1:0"]
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        stack.callback(server.kill)
        port = re.search(r"port (\d+)", server.stderr.readline())[1]
        threading.Thread(target=server.stderr.read, daemon=True).start()  # It logs every request.
        registry = Registry(crane, f"127.0.0.1:{port}", folder)
        threading.Thread(target=registry.serve_forever, args=[0.05], daemon=True).start()
        stack.callback(registry.stop)
        stack.enter_context(mock.patch.dict(os.environ, environment))
        yield registry
