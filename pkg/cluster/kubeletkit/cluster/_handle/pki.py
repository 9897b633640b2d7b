"""A cluster's keys, certificates and kubeconfigs."""

import base64
import datetime
import ipaddress
import json
from dataclasses import dataclass

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from kubeletkit.cluster._components.component import SERVICE_IP
from kubeletkit.cluster._components.nodes import nodes
from kubeletkit.cluster.record import Setup
from kubeletkit.internal.store import write_atomic

_PEM = serialization.Encoding.PEM
_LOOPBACK = ("localhost", "127.0.0.1")
_API_SERVER = (
    *_LOOPBACK,
    SERVICE_IP,
    "kubernetes",
    "kubernetes.default",
    "kubernetes.default.svc",
    "kubernetes.default.svc.cluster.local",
)
_UNUSED_KEY_USAGES = (
    *("content_commitment", "key_encipherment", "data_encipherment", "key_agreement"),
    *("crl_sign", "encipher_only", "decipher_only"),
)


def create(setup: Setup) -> None:
    """Writes NAME.crt and NAME.key for each identity, and the kubeconfigs.

    The authorities' keys are never written, so nothing can be signed later.
    """
    authority = _issue("kubeletkit")
    # A separate authority: whoever holds one of its certificates may speak for any user.
    front_proxy = _issue("kubeletkit-front-proxy")
    pki, admin = setup.folder.pki, _issue("kubeletkit-admin", authority, group="system:masters")
    identities = {
        pki / "admin": admin,
        pki / "apiserver": _issue("kube-apiserver", authority, hosts=_API_SERVER),
        pki / "front-proxy-client": _issue("front-proxy-client", front_proxy),
        pki / "extension": _issue("extension", authority, hosts=(*_LOOPBACK, "*.kube-system.svc")),
    }
    files = {
        pki / "ca.crt": authority.certificate_pem,
        pki / "front-proxy-ca.crt": front_proxy.certificate_pem,
        pki / "service-account.key": _issue("service-accounts").key_pem,
        setup.folder.kubeconfig: _kubeconfig(setup.server, authority, admin),
    }
    for node in nodes(setup):
        client = _issue(f"system:node:{node.name}", authority, group="system:nodes")
        server = _issue(node.name, authority, hosts=(*_LOOPBACK, node.address, node.name))
        identities |= {node.folder.pki / "node": client, node.folder.pki / "node-server": server}
        files[node.folder.pki / "node.kubeconfig"] = _kubeconfig(setup.server, authority, client)
    for path, identity in identities.items():
        files[path.with_suffix(".crt")] = identity.certificate_pem
        files[path.with_suffix(".key")] = identity.key_pem
    for path, data in files.items():
        write_atomic(path, data, sync=False)


@dataclass(frozen=True)
class _Identity:
    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @property
    def certificate_pem(self) -> bytes:
        return self.certificate.public_bytes(_PEM)

    @property
    def key_pem(self) -> bytes:
        return self.key.private_bytes(
            _PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        )


def _issue(
    name: str, issuer: _Identity | None = None, *, group: str = "", hosts: tuple[str, ...] = ()
) -> _Identity:
    """Makes an authority (no issuer), a server's identity (with hosts) or a client's."""
    key = ec.generate_private_key(ec.SECP256R1())
    signer = issuer.key if issuer else key
    parts = {NameOID.ORGANIZATION_NAME: group, NameOID.COMMON_NAME: name}
    subject = x509.Name(x509.NameAttribute(oid, text) for oid, text in parts.items() if text)
    now = datetime.datetime.now(datetime.UTC)
    unused = dict.fromkeys(_UNUSED_KEY_USAGES, False)
    usage = x509.KeyUsage(digital_signature=True, key_cert_sign=issuer is None, **unused)
    # Python 3.13 and later verify strictly, and insist on the key usage and both identifiers.
    builder = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer.certificate.subject if issuer else subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=3650))
        .add_extension(x509.BasicConstraints(ca=issuer is None, path_length=None), True)
        .add_extension(usage, True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False
        )
    )
    if issuer:
        purpose = ExtendedKeyUsageOID.SERVER_AUTH if hosts else ExtendedKeyUsageOID.CLIENT_AUTH
        builder = builder.add_extension(x509.ExtendedKeyUsage([purpose]), False)
    if hosts:
        builder = builder.add_extension(x509.SubjectAlternativeName(map(_host, hosts)), False)
    return _Identity(key, builder.sign(signer, hashes.SHA256()))


def _host(host: str) -> x509.GeneralName:
    return x509.IPAddress(ipaddress.ip_address(host)) if host[0].isdigit() else x509.DNSName(host)


def _kubeconfig(server: str, authority: _Identity, user: _Identity) -> bytes:
    def encode(pem: bytes) -> str:
        return base64.b64encode(pem).decode()

    name = "kubeletkit"
    cluster = {"server": server, "certificate-authority-data": encode(authority.certificate_pem)}
    credentials = {
        "client-certificate-data": encode(user.certificate_pem),
        "client-key-data": encode(user.key_pem),
    }
    document = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": credentials}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "current-context": name,
    }
    return json.dumps(document, indent=1).encode()
