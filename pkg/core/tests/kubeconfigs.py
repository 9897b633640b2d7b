"""Builders of kubeconfigs, certificates and credential plugins."""

import json
import shlex
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

EXEC_V1 = "client.authentication.k8s.io/v1"


def write_kubeconfig(path, server="https://api.test", user=None, *, name="here", **cluster):
    config = {
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "clusters": [{"name": name, "cluster": {"server": server, **cluster}}],
        "users": [{"name": name, "user": user or {}}],
    }
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(config))
    return path


def key_pair():
    """A self-signed certificate and its key, in PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=test")
    start, end = (datetime(year, 1, 1, tzinfo=UTC) for year in (2020, 2120))
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, start, end)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    return (
        builder.sign(key, hashes.SHA256()).public_bytes(pem).decode(),
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain).decode(),
    )


class Plugin:
    """A credential plugin that prints what it was last told to, and counts its runs."""

    def __init__(self, folder):
        self.program, self.output, self._log = (folder / n for n in ("login", "output", "runs"))
        self._log.touch()
        self.script(f"cat {shlex.quote(str(self.output))}")
        config = {"apiVersion": EXEC_V1, "command": str(self.program), "interactiveMode": "Never"}
        self.user = {"exec": config}

    def script(self, text):
        self.program.write_text(f"#!/bin/sh\necho $$ >> {shlex.quote(str(self._log))}\n{text}\n")
        self.program.chmod(0o755)

    def answer(self, **status):
        credential = {"apiVersion": EXEC_V1, "kind": "ExecCredential", "status": status}
        self.output.write_text(json.dumps(credential))

    @property
    def runs(self):
        """The process ID of each."""
        return [int(line) for line in self._log.read_text().split()]
