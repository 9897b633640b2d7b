"""Gives each form of kubeconfig and environment to kubectl and to our client, with one server.

What arrives there must be the same for both, and be what the row says. In a form's text, `@NAME@`
stands for one of the server's ports, and `@dir@` for the folder of the files.
"""

import asyncio
import base64
import json
import os
from dataclasses import dataclass, field
from subprocess import DEVNULL, PIPE

import pytest
import yaml

from kubeletkit.cluster import ClusterOptions
from kubeletkit.cluster.programs import find_programs
from kubeletkit.core import KubeletKitError
from kubeletkit.internal.kube import connect, resolve, url

from .recording_server import CA, SERVER, Certificate, RecordingServer

HTTPS, HTTP = "https://127.0.0.1:@https@", "http://127.0.0.1:@http@"
PROXY = "http://127.0.0.1:@http_proxy@"
# Proxy variables never apply to a loopback address. This is none, and yet leads to our listener.
REMOTE = {"server": "https://0.0.0.0:@https@", "tls-server-name": "api.test"}
V1, V1BETA1 = "client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"
ALICE, OTHER_CA = Certificate("alice", CA), Certificate("other")
REFUSED = None


def b64(text):
    return base64.b64encode(text.encode()).decode()


def credential(version=V1, **status):
    return json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status})


def config(user=None, cluster=None, context=None, *, name="c", **top):
    """By default, it has the token `t`. A value of None takes a key away."""
    cluster = {"server": HTTPS, "certificate-authority-data": b64(CA.crt), **(cluster or {})}
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": user or {"token": "t"}}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name, **(context or {})}}],
        **{key.replace("_", "-"): value for key, value in top.items()},
    }


def trusting(**cluster):
    cluster = {key.replace("_", "-"): value for key, value in cluster.items()}
    return config(cluster={"certificate-authority-data": None, **cluster})


def plugin(script, **settings):
    """A user whose credentials are what a shell script prints."""
    usual = {"apiVersion": V1, "interactiveMode": "Never", "command": "sh", "args": ["-c", script]}
    return {"exec": usual | settings}


def prints(text):
    return f"printf %s '{text}'"


def prints_token(expression, version=V1):
    return prints(credential(version, token=f"'{expression}'"))


def sent(token="t", *, namespace="default", prefix="", **rest):
    return {
        "path": f"{prefix}/api/v1/namespaces/{namespace}/pods/web",
        **({"authorization": f"Bearer {token}"} if token else {}),
        **{key.replace("_", "-"): value for key, value in rest.items()},
    }


@dataclass
class Form:
    """`main` is the file a/config, which $KUBECONFIG names unless `env` says otherwise."""

    main: object
    expected: dict | None
    files: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)
    kubeconfig: str | None = None
    context: str | None = None


def merged(first, second, expected, files=None, **rest):
    files = {"b/config": second, **(files or {})}
    return Form(first, expected, files, {"KUBECONFIG": "a/config:b/config"}, **rest)


def proxied(expected, cluster=None, **env):
    arrives = sent(sni="api.test", **({"proxy": expected} if expected else {}))
    return Form(config(cluster=REMOTE | (cluster or {})), arrives, env=env)


def in_pod(main, expected, **env):
    account = {"account/token": "pod\n", "account/ca.crt": CA.crt, "account/namespace": "mine"}
    service = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "@https@"}
    return Form(main, expected, account, service | env)


SECOND = config({"token": "second"}, name="d")
PAIR = {"client-certificate-data": b64(ALICE.crt), "client-key-data": b64(ALICE.key)}
PAIR_FILES = {"a/alice.crt": ALICE.crt, "a/alice.key": ALICE.key, "a/both": ALICE.key + ALICE.crt}
ISSUED = {"clientCertificateData": ALICE.crt, "clientKeyData": ALICE.key}
LOGIN = prints(credential(token="issued"))
PROGRAM = f"#!/bin/sh\n{LOGIN}\n"
# Keeps what the plugin was told, for the test to compare.
TELLS = f'printf %s "$KUBERNETES_EXEC_INFO" > told; {LOGIN}'
EXTENSION = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": ["a", 1]}}
JWT = "e30." + b64('{"exp":4000000000}') + ".c2ln"
ISSUER = {"idp-issuer-url": HTTPS, "client-id": "c"}
OIDC = {"auth-provider": {"name": "oidc", "config": {**ISSUER, "id-token": JWT}}}
MANY = [config(name=f"n{n}")["clusters"][0] for n in range(2000)]

FORMS = {
    # Finding and reading files
    "token": Form(config(), sent()),
    "yaml": Form(yaml.dump(config()), sent()),
    "yaml with a BOM and CRLF": Form("\ufeff" + yaml.dump(config()).replace("\n", "\r\n"), sent()),
    "two documents": Form(yaml.dump_all([config(), SECOND]), sent()),
    "over 1.2 MB": Form(config(clusters=[*MANY, *config()["clusters"]]), sent()),
    "no kind": Form(config(kind=None, apiVersion=None), sent()),
    "another kind": Form(config(kind="Pod"), REFUSED),
    "unknown keys": Form(config({"token": "t", "Token": "no"}, {"colour": "red"}), sent()),
    "empty values": Form(config({"token": "t", "as": "", "tokenFile": "", "exec": None}), sent()),
    "a name twice": Form(config(users=config()["users"] * 2), REFUSED),
    "home": Form(None, sent(), {".kube/config": config()}, {"KUBECONFIG": ""}),
    "variable before home": Form(config(), sent(), {".kube/config": SECOND}),
    "flag before variable": merged(config(), SECOND, sent("second"), kubeconfig="b/config"),
    "flag names no file": Form(config(), REFUSED, kubeconfig="absent"),
    "namespace": Form(config(context={"namespace": "team"}), sent(namespace="team")),
    "unknown context": Form(config(), REFUSED, context="absent"),
    "unknown user": Form(config(context={"user": "absent"}), REFUSED),
    # Merging
    "first current-context": merged(config(), SECOND, sent()),
    "empty current-context": merged(config(current_context=""), SECOND, sent("second")),
    "chosen context": merged(config(), SECOND, sent("second"), context="d"),
    "entries are not mixed": merged(config(), config({"token": "x", "as": "x"}), sent()),
    "user from another file": merged(config(context={"user": "d"}), SECOND, sent("second")),
    "empty first file": merged("", SECOND, sent("second")),
    "broken second file": merged(config(), "a: [", REFUSED),
    "gaps in the list": Form(config(), sent(), env={"KUBECONFIG": ":absent::a/config:a/config"}),
    "paths follow their file": merged(
        config(context={"user": "d"}),
        config({"tokenFile": "token"}, name="d"),
        sent("b"),
        {"a/token": "a", "b/token": "b", "token": "cwd"},
    ),
    # Tokens and passwords
    "token file": Form(config({"tokenFile": "../t"}), sent("filed"), {"t": " filed\n"}),
    "absolute token file": Form(config({"tokenFile": "@dir@/t"}), sent("f"), {"t": "f"}),
    "file before token": Form(config({"token": "t", "tokenFile": "t"}), sent("f"), {"a/t": "f"}),
    "token for a lost file": Form(config({"token": "t", "tokenFile": "absent"}), sent()),
    "lost token file": Form(config({"tokenFile": "absent"}), REFUSED),
    "password": Form(
        config({"username": "ü", "password": "p:q"}),
        sent(None, authorization=f"Basic {b64('ü:p:q')}"),
    ),
    "password in the address": Form(
        config(cluster={"server": HTTPS.replace("//", "//u:p@")}),
        sent(None, authorization=f"Basic {b64('u:p')}"),
    ),
    "token and password": Form(config({"token": "t", "username": "u", "password": "p"}), REFUSED),
    "auth-provider": Form(config({"auth-provider": {"name": "gcp"}}), REFUSED),
    "oidc": Form(config({**OIDC, "as": "v"}), sent(JWT, impersonate_user="v")),
    "token before oidc": Form(config({**OIDC, "token": "t"}), sent()),
    "oidc and exec": Form(config(OIDC | plugin(LOGIN)), REFUSED),
    "oidc without tokens": Form(
        config({"auth-provider": {"name": "oidc", "config": ISSUER}}), REFUSED
    ),
    # Impersonation
    "as": Form(config({"token": "t", "as": "zoë"}), sent(impersonate_user="zoë")),
    "as with uid and groups": Form(
        config({"token": "t", "as": "v", "as-uid": "7", "as-groups": ["a", "b"]}),
        sent(impersonate_user="v", impersonate_uid="7", impersonate_group="a, b"),
    ),
    "as with extras": Form(
        config({"token": "t", "as": "v", "as-user-extra": {"x.test/a b%": ["1", "2"]}}),
        sent(impersonate_user="v") | {"impersonate-extra-x.test%2fa%20b%25": "1, 2"},
    ),
    "as with a certificate": Form(
        config({**PAIR, "as": "v"}), sent(None, certificate="alice", impersonate_user="v")
    ),
    "as with a plugin": Form(
        config({**plugin(LOGIN), "as": "v"}), sent("issued", impersonate_user="v")
    ),
    "groups without as": Form(config({"token": "t", "as-groups": ["a"]}), REFUSED),
    # Certificates
    "certificate": Form(config(PAIR), sent(None, certificate="alice")),
    "certificate and token": Form(config({**PAIR, "token": "t"}), sent(certificate="alice")),
    "certificate files": Form(
        config({"client-certificate": "alice.crt", "client-key": "./alice.key"}),
        sent(None, certificate="alice"),
        PAIR_FILES,
    ),
    "one file for both": Form(
        config({"client-certificate": "both", "client-key": "both"}),
        sent(None, certificate="alice"),
        PAIR_FILES,
    ),
    "certificate twice": Form(config({**PAIR, "client-certificate": "both"}), REFUSED, PAIR_FILES),
    "certificate without key": Form(config({**PAIR, "client-key-data": None}), REFUSED),
    "another's key": Form(config({**PAIR, "client-key-data": b64(CA.key)}), REFUSED),
    "authority bundle": Form(
        trusting(certificate_authority="ca"), sent(), {"a/ca": f"# é\n{OTHER_CA.crt}{CA.crt}"}
    ),
    "authority twice": Form(config(None, {"certificate-authority": "c"}), REFUSED, {"a/c": CA.crt}),
    "pinned server": Form(trusting(certificate_authority_data=b64(SERVER.crt)), sent()),
    "wrong authority": Form(trusting(certificate_authority_data=b64(OTHER_CA.crt)), REFUSED),
    "no authority": Form(trusting(), REFUSED),
    "SSL_CERT_FILE": Form(trusting(), sent(), {"ca": CA.crt}, {"SSL_CERT_FILE": "ca"}),
    "insecure": Form(trusting(insecure_skip_tls_verify=True), sent()),
    "insecure with authority": Form(config(None, {"insecure-skip-tls-verify": True}), REFUSED),
    "server name": Form(config(None, {"tls-server-name": "api.test"}), sent(sni="api.test")),
    "wrong server name": Form(config(None, {"tls-server-name": "other.test"}), REFUSED),
    # The server
    "path prefix": Form(config(None, {"server": f"{HTTPS}/prefix/"}), sent(prefix="/prefix")),
    "plain http": Form(
        config({"token": "t", "as": "v"}, {"server": HTTP}), sent(None, impersonate_user="v")
    ),
    "no scheme": Form(trusting(server="127.0.0.1:@http@"), sent(None)),
    "redirect": Form(config(None, {"server": f"{HTTPS}/old"}), sent()),
    "Retry-After": Form(config({"token": "hasty"}), sent("hasty")),
    # Plugins
    "exec": Form(config(plugin(TELLS)), sent("issued")),
    "exec v1beta1": Form(
        config(plugin(prints_token("b", V1BETA1), apiVersion=V1BETA1, interactiveMode=None)),
        sent("b"),
    ),
    "exec v1alpha1": Form(config(plugin(LOGIN, apiVersion=V1 + "alpha1")), REFUSED),
    "exec in another version": Form(config(plugin(LOGIN, apiVersion=V1BETA1)), REFUSED),
    "exec beside its file": Form(
        config(plugin("", command="./login", args=None)), sent("issued"), {"a/login": PROGRAM}
    ),
    "exec on PATH": Form(
        config(plugin("", command="login")),
        sent("issued"),
        {"bin/login": PROGRAM},
        {"PATH": "@dir@/bin"},
    ),
    "exec with env": Form(
        config(plugin(prints_token("$A$B"), env=[{"name": "A", "value": "own"}])),
        sent("own-kept"),
        env={"A": "lost", "B": "-kept"},
    ),
    "exec in our folder": Form(config(plugin(prints_token("$(cat t)"))), sent("x"), {"t": "x"}),
    "exec with cluster info": Form(
        config(
            plugin(TELLS, provideClusterInfo=True),
            {**REMOTE, "proxy-url": PROXY, "extensions": [EXTENSION], "disable-compression": True},
        ),
        sent("issued", sni="api.test", proxy="anonymous"),
    ),
    "exec with little info": Form(config(plugin(TELLS, provideClusterInfo=True)), sent("issued")),
    "exec gives a certificate": Form(
        config(plugin(prints(credential(**ISSUED)))), sent(None, certificate="alice")
    ),
    "exec gives both": Form(
        config(plugin(prints(credential(token="t", **ISSUED)))), sent(certificate="alice")
    ),
    "exec gives half a pair": Form(
        config(plugin(prints(credential(token="t", clientKeyData=ALICE.key)))), REFUSED
    ),
    "exec after a 401": Form(
        config(plugin(f"[ -e ran ] && {LOGIN} || {prints_token('stale')}; touch ran")),
        sent("issued"),
    ),
    "exec if available": Form(config(plugin(TELLS, interactiveMode="IfAvailable")), sent("issued")),
    "exec needs a terminal": Form(config(plugin(LOGIN, interactiveMode="Always")), REFUSED),
    "exec without a mode": Form(config(plugin(LOGIN, interactiveMode=None)), REFUSED),
    "exec fails": Form(config(plugin(f"{LOGIN}; exit 1")), REFUSED),
    "exec is missing": Form(config(plugin("", command="./absent")), REFUSED),
    "token before exec": Form(config({**plugin(LOGIN), "token": "t"}), sent()),
    "certificate before exec": Form(config(plugin(LOGIN) | PAIR), sent(None, certificate="alice")),
    # Proxies
    "proxy-url": proxied("anonymous", {"proxy-url": PROXY}, NO_PROXY="*"),
    "proxy with a password": proxied(
        f"Basic {b64('u:p')}", {"proxy-url": PROXY.replace("//", "//u:p@")}, HTTPS_PROXY=PROXY
    ),
    "proxy over TLS": Form(
        config(None, {"proxy-url": "https://127.0.0.1:@https_proxy@"}), sent(proxy="anonymous")
    ),
    "HTTPS_PROXY": proxied("anonymous", HTTPS_PROXY=PROXY),
    "https_proxy without a scheme": proxied("anonymous", https_proxy="127.0.0.1:@http_proxy@"),
    "upper case first": proxied(
        "anonymous", HTTPS_PROXY=PROXY, https_proxy=PROXY.replace("//", "//u:p@")
    ),
    "other proxy variables": proxied(None, HTTP_PROXY=PROXY, ALL_PROXY=PROXY),
    "HTTP_PROXY": Form(
        trusting(server="http://0.0.0.0:@http@"),
        sent(None, proxy="anonymous"),
        env={"HTTP_PROXY": PROXY},
    ),
    "NO_PROXY for all": proxied(None, HTTPS_PROXY=PROXY, NO_PROXY="*"),
    "NO_PROXY for a range": proxied(None, HTTPS_PROXY=PROXY, no_proxy="x.test, 0.0.0.0/8"),
    "NO_PROXY for the port": proxied(None, HTTPS_PROXY=PROXY, NO_PROXY="0.0.0.0:@https@"),
    "NO_PROXY for another port": proxied("anonymous", HTTPS_PROXY=PROXY, NO_PROXY="0.0.0.0:1"),
    "no proxy for loopback": Form(config(), sent(), env={"HTTPS_PROXY": PROXY}),
    # In a pod
    "service account": in_pod(None, sent("pod", namespace="mine"), KUBECONFIG=""),
    "service account for a lost file": in_pod(None, sent("pod", namespace="mine")),
    "POD_NAMESPACE": in_pod(None, sent("pod", namespace="other"), POD_NAMESPACE="other"),
    "file before service account": in_pod(config(), sent(namespace="mine")),
    "own namespace in a pod": in_pod(config(context={"namespace": "default"}), sent()),
}

# kubectl knows one place for a service account, so it gets mounts of its own.
IN_POD = """mount -t tmpfs tmpfs /var/run && mkdir -p /var/run/secrets/kubernetes.io &&
    cp -r account /var/run/secrets/kubernetes.io/serviceaccount && exec "$@" """


@pytest.fixture(scope="module")
def kubectl():
    return asyncio.run(find_programs(ClusterOptions(node=None)))["kubectl"]


def set_up(form, folder, ports, monkeypatch):
    def fill(text):
        for name, value in {**ports, "dir": folder}.items():
            text = text.replace(f"@{name}@", str(value))
        return text

    for name, content in {"a/config": form.main, **form.files}.items():
        if content is not None:
            (folder / name).parent.mkdir(exist_ok=True)
            text = content if isinstance(content, str) else json.dumps(content)
            (folder / name).write_text(fill(text), encoding="utf-8")
            (folder / name).chmod(0o700)
    for name in list(os.environ):
        if name.startswith(("KUBE", "POD_", "SSL_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    for name, value in {"HOME": "@dir@", "KUBECONFIG": "a/config", **form.env}.items():
        monkeypatch.setenv(name, fill(value))
    monkeypatch.chdir(folder)
    monkeypatch.setattr(resolve, "SERVICE_ACCOUNT", folder / "account")
    monkeypatch.setattr(os, "isatty", lambda _: False)


async def ask_kubectl(kubectl, form):
    command = [kubectl, "get", "pod", "web", "--output=name"]
    command += [f"--kubeconfig={form.kubeconfig or ''}", f"--context={form.context or ''}"]
    if "account/token" in form.files:
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", IN_POD, "sh", *command]
    process = await asyncio.create_subprocess_exec(*command, stdin=DEVNULL, stdout=PIPE)
    return (await process.communicate())[0] == b"pod/web\n"


async def ask_ours(form):
    try:
        async with connect(form.kubeconfig, form.context) as client:
            await client.get(url("pods", client.namespace, "web"))
    except KubeletKitError as error:
        print(error)
        return False
    return True


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
async def test_the_server_sees_what_it_sees_of_kubectl(kubectl, form, tmp_path, monkeypatch):
    def outcome(succeeded):
        told = tmp_path / "told"
        seen = succeeded, server.arrived, json.loads(told.read_text()) if told.exists() else None
        server.reset()
        for trace in (told, tmp_path / "ran"):
            trace.unlink(missing_ok=True)
        return seen

    async with RecordingServer().serving(tmp_path) as server:
        set_up(form, tmp_path, server.ports, monkeypatch)
        theirs = outcome(await ask_kubectl(kubectl, form))
        ours = outcome(await ask_ours(form))
    assert theirs[:2] == (form.expected is not REFUSED, form.expected)
    assert ours == theirs
