"""Credentials over time, and what is refused. The comparison with kubectl is in e2e/tests."""

import asyncio
import json
import os
import ssl
import threading

import pytest
from yarl import URL

from kubeletkit.core import UsageError
from kubeletkit.internal.kube import ApiError, Client, connect, resolve
from kubeletkit.internal.kube.official import from_official
from kubeletkit.internal.kube.proxy import proxy_from_environment
from kubeletkit.internal.kube.resolve import find_credentials

from .kubeconfigs import EXEC_V1, Plugin, key_pair, write_kubeconfig

PROXY = "http://proxy.test:3128"
NOWHERE = "https://127.0.0.1:0"  # for requests that must fail before they are sent


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("KUBE", "POD_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(resolve, "SERVICE_ACCOUNT", tmp_path / "account")


@pytest.fixture
def account(monkeypatch, tmp_path):
    """Makes this process look as if it were in a pod."""
    folder = tmp_path / "account"
    folder.mkdir()
    for name, text in {"token": "pod\n", "ca.crt": key_pair()[0], "namespace": "mine"}.items():
        (folder / name).write_text(text)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "0")
    return folder


@pytest.fixture
def plugin(tmp_path):
    return Plugin(tmp_path)


@pytest.fixture
def load(tmp_path):
    def load(user=None, server="https://api.test", **cluster):
        return find_credentials(
            write_kubeconfig(tmp_path / "config", server, user, **cluster), None
        )

    return load


async def headers(credentials):
    return dict((await credentials.identify(None)).headers)


async def token(credentials):
    return (await headers(credentials))["Authorization"].removeprefix("Bearer ")


def test_the_first_file_names_the_context(tmp_path, monkeypatch):
    files = [
        write_kubeconfig(tmp_path / name, f"https://{name}.test", name=name)
        for name in ("staging", "production")
    ]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, files)))
    assert find_credentials(None, None).server == "https://staging.test"
    assert find_credentials(None, "production").server == "https://production.test"
    assert find_credentials(os.environ["KUBECONFIG"], None).server == "https://staging.test"


def test_a_file_with_thousands_of_clusters_is_read(tmp_path):
    path = write_kubeconfig(tmp_path / "config")
    config = json.loads(path.read_text())
    config["clusters"] += [{"name": f"c{n}", "cluster": {"server": "x"}} for n in range(30_000)]
    path.write_text(json.dumps(config))
    assert path.stat().st_size > 1_200_000
    assert find_credentials(path, None).server == "https://api.test"


async def test_every_kind_of_credential_impersonates(load, plugin):
    plugin.answer(token="admin")
    for user in ({"token": "admin"}, {"username": "admin", "password": "p"}, plugin.user, {}):
        assert (await headers(load({**user, "as": "viewer"})))["Impersonate-User"] == "viewer"


async def test_no_secret_travels_in_the_clear_and_the_log_says_so(load, caplog):
    credentials = load({"token": "secret", "as": "viewer"}, "http://api.test")
    assert await headers(credentials) == {"Impersonate-User": "viewer"}
    assert "token is not used over http://" in caplog.text


def test_a_misspelled_key_is_reported(load, caplog):
    load({"token": "t", "as-group": ["readers"]})
    assert "'as-group': unknown key" in caplog.text


def exec_user(**config):
    return {"exec": {"apiVersion": EXEC_V1, "command": "sh", "interactiveMode": "Never", **config}}


@pytest.mark.parametrize(
    ("user", "cluster", "cause"),
    [
        ({"auth-provider": {"name": "gcp"}}, {}, "auth-provider: 'gcp' is not supported"),
        ({"auth-provider": {"name": "oidc"}}, {}, "config.idp-issuer-url: is required"),
        ({}, {"proxy-url": "socks5://proxy.test"}, "proxy-url: socks5 proxies are not supported"),
        ({}, {"proxy-url": "proxy.test:80"}, "proxy-url: expected an http"),
        ({}, {"certificate-authority": "absent"}, "certificate-authority: unable to read"),
        ({}, {"certificate-authority-data": "?"}, "certificate-authority-data: illegal base64"),
        ({}, {"certificate-authority-data": "YQ=="}, "certificate-authority is not a PEM"),
        ({"client-certificate-data": "YQ=="}, {}, "client-key: must be specified"),
        ({"client-certificate-data": "YQ==", "client-key-data": "YQ=="}, {}, "not a matching"),
        ({"tokenFile": "absent"}, {}, "tokenFile: .*No such file"),
        ({"token": "a\nb"}, {}, "Authorization header has a control character"),
        ({"token": "t", "username": "u"}, {}, "a token and a password"),
        ({"password": "p"}, {}, "username: is required with a password"),
        ({"as-groups": ["g"]}, {}, "as: is required"),
        (exec_user(apiVersion="v1alpha1"), {}, "exec.apiVersion: expected one of"),
        (exec_user(interactiveMode=None), {}, "exec.interactiveMode: is required"),
        (exec_user(command="./absent", installHint="Ask IT."), {}, "absent not found\n\nAsk IT"),
        ({}, {"server": "ftp://api.test"}, "server: expected an https"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(load, user, cluster, cause):
    with pytest.raises(UsageError, match=cause):
        load(user, **cluster)


def test_an_unknown_context_is_named_even_in_a_pod(tmp_path, account):
    for path in (write_kubeconfig(tmp_path / "config"), None):
        with pytest.raises(UsageError, match="context 'elsewhere' does not exist"):
            find_credentials(path, "elsewhere")


def test_a_named_file_never_falls_back_on_the_service_account(tmp_path, account):
    (tmp_path / "empty").touch()
    with pytest.raises(UsageError, match="current-context is not set in .*empty"):
        find_credentials(tmp_path / "empty", None)


async def test_a_pod_uses_its_service_account(account, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "fd00::1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "6443")
    monkeypatch.setenv("HTTPS_PROXY", PROXY)
    found = find_credentials(None, None)
    assert (found.server, found.namespace, found.proxy) == ("https://[fd00::1]:6443", "mine", PROXY)
    assert await token(found) == "pod"
    (account / "token").write_text("rotated")
    assert await token(found) == "rotated"


def test_in_a_pod_a_context_without_a_namespace_means_the_pods(account, load, monkeypatch):
    assert load().namespace == "mine"
    monkeypatch.setenv("POD_NAMESPACE", "downward")
    assert load().namespace == "downward"


@pytest.mark.parametrize("spoil", [os.remove, lambda path: path.write_text("")])
async def test_a_briefly_missing_token_is_an_error_to_retry(account, spoil):
    async with connect() as client:
        spoil(account / "token")
        with pytest.raises(ApiError, match="getting credentials: .*account/token") as raised:
            await client.get("/version")
        assert raised.value.transient
        (account / "token").write_text("back")
        assert await token(client.credentials) == "back"


async def test_a_rotated_certificate_is_used_once_its_key_is_there_too(load, tmp_path):
    files = tmp_path / "crt", tmp_path / "key"
    for file, text in zip(files, key_pair(), strict=True):
        file.write_text(text)
    credentials = load({"client-certificate": "crt", "client-key": "key"})
    kept = []
    for file, text in zip(files, key_pair(), strict=True):
        file.write_text(text)
        kept.append((await credentials.identify(None)).tls is credentials.tls)
    assert kept == [True, False]


@pytest.mark.parametrize(
    ("expiry", "second"),
    [
        (None, "one"),
        ("2999-01-01T00:00:00Z", "one"),
        ("0001-01-01T00:00:00Z", "one"),
        ("2001-01-01T00:00:00.123456789+02:00", "two"),
    ],
)
async def test_a_plugin_runs_again_when_its_token_has_expired(load, plugin, expiry, second):
    plugin.answer(token="one", expirationTimestamp=expiry)
    credentials = load(plugin.user)
    assert await token(credentials) == "one"
    plugin.answer(token="two")
    assert await token(credentials) == second


async def test_requests_that_meet_a_401_together_share_one_run(load, plugin):
    plugin.answer(token="one")
    credentials = load(plugin.user)
    stale = await credentials.identify(None)
    certificate, key = key_pair()
    plugin.answer(clientCertificateData=certificate, clientKeyData=key)
    (fresh,) = set(await asyncio.gather(*(credentials.identify(stale) for _ in range(5))))
    assert (len(plugin.runs), fresh.headers, fresh.tls is stale.tls) == (2, (), False)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("exit 3", "failed with exit code 3"),
        ("echo secret", "login is not an ExecCredential$"),
        ("""echo '{"apiVersion": "v2"}'""", "apiVersion: expected one of"),
        (f"echo 'apiVersion: {EXEC_V1}'", "didn't return a token"),
    ],
)
async def test_a_failing_plugin_is_an_error_to_retry(load, plugin, script, cause):
    plugin.script(script)
    async with Client(load(plugin.user, NOWHERE)) as client:
        for _ in range(2):
            with pytest.raises(ApiError, match=cause) as raised:
                await client.get("/version")
    assert (raised.value.transient, len(plugin.runs)) == (True, 2)


async def test_a_cancelled_request_ends_its_plugin(load, plugin):
    plugin.script("exec sleep 600")
    asking = asyncio.create_task(load(plugin.user).identify(None))
    while not plugin.runs:
        await asyncio.sleep(0.01)
    asking.cancel()
    await asyncio.wait([asking])
    with pytest.raises(ProcessLookupError):
        os.kill(plugin.runs[0], 0)


@pytest.mark.parametrize(
    ("mode", "interactive"), [("Never", False), ("IfAvailable", True), ("Always", True)]
)
async def test_a_plugin_is_told_whether_it_has_the_terminal(
    load, plugin, monkeypatch, mode, interactive
):
    monkeypatch.setattr(os, "isatty", lambda _: True)
    plugin.script(f'echo "$KUBERNETES_EXEC_INFO" > "$0.info"; cat "{plugin.output}"')
    plugin.answer(token="t")
    await token(load({"exec": {**plugin.user["exec"], "interactiveMode": mode}}))
    told = json.loads(plugin.program.with_suffix(".info").read_text())
    assert told["spec"] == {"interactive": interactive}


@pytest.mark.parametrize(
    ("server", "no_proxy", "direct"),
    [
        ("api.test", "", False),
        ("api.test", "*", True),
        ("api.test", "other, API.test", True),
        ("api.test", "test", True),
        ("api.test", "pi.test", False),
        ("api.test", ".test", True),
        ("api.test", "*.test", True),
        ("api.test", ".api.test", False),
        ("api.test", "api.test:443", True),
        ("api.test:6443", "api.test:443", False),
        ("10.96.0.1", "10.96.0.0/12", True),
        ("10.96.0.1", "10.0.0.0/16,0.1", False),
        ("10.96.0.1", "10.96.0.1:443", True),
        ("[fd00::1]", "fd00::1", True),
        ("[fd00::1]", "[fd00::1]:443", True),
        ("[fd00::1]", "10.0.0.0/8", False),
        ("localhost", "", True),
        ("127.0.0.2", "", True),
        ("[::1]", "", True),
    ],
)
def test_no_proxy_is_read_as_go_reads_it(server, no_proxy, direct):
    environ = {"HTTPS_PROXY": PROXY, "no_proxy": no_proxy}
    assert proxy_from_environment(URL(f"https://{server}"), environ) == (None if direct else PROXY)


@pytest.fixture(params=["blocking", "async"])
def official(request):
    import kubernetes.aio.client
    import kubernetes.client

    module = kubernetes.client if request.param == "blocking" else kubernetes.aio.client
    return lambda **settings: module.ApiClient(module.Configuration(NOWHERE, **settings))


async def test_an_official_clients_headers_and_hook_apply_to_each_request(official):
    api = official(api_key={"authorization": "old"}, api_key_prefix={"authorization": "Bearer"})
    credentials = from_official(api)
    api.set_default_header("impersonate-user", "viewer")
    api.cookie = "a=b"
    api.configuration.refresh_api_key_hook = lambda c: c.api_key.update(authorization="new")
    expected = {"Authorization": "Bearer new", "Impersonate-User": "viewer", "Cookie": "a=b"}
    assert (await headers(credentials)).items() >= expected.items()


async def test_an_official_clients_failing_hook_is_an_error_to_retry(official):
    api = official()
    api.configuration.refresh_api_key_hook = lambda _: 1 / 0
    async with Client.like(api) as client:
        with pytest.raises(ApiError, match="refresh_api_key_hook raised ZeroDivision") as raised:
            await client.get("/version")
    assert raised.value.transient


async def test_a_blocking_hook_stays_off_the_event_loop():
    from kubernetes.client import ApiClient, Configuration

    api, threads = ApiClient(Configuration(NOWHERE)), []
    api.configuration.refresh_api_key_hook = lambda _: threads.append(threading.current_thread())
    await headers(from_official(api))
    assert len(threads) == 1
    assert threads != [threading.current_thread()]


def test_an_official_clients_trust_is_kept(official):
    certificate = key_pair()[0]
    for data in (certificate, ssl.PEM_cert_to_DER_cert(certificate)):
        assert from_official(official(ca_cert_data=data)).tls.cert_store_stats()["x509"] == 1
    assert from_official(official(verify_ssl=False)).tls.verify_mode == ssl.CERT_NONE


def test_an_official_clients_proxy_variables_are_kept(official, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", PROXY)
    assert from_official(official()).proxy == PROXY
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert from_official(official()).proxy is None


async def test_what_the_official_loader_drops_is_honoured(tmp_path, plugin):
    from kubernetes.config import new_client_from_config

    plugin.answer(token="one")
    path = write_kubeconfig(tmp_path / "config", NOWHERE, {**plugin.user, "as": "viewer"})
    api = new_client_from_config(str(path))
    credentials = from_official(api)
    stale = await credentials.identify(None)
    plugin.answer(token="two")
    (fresh,) = set(await asyncio.gather(*(credentials.identify(stale) for _ in range(3))))
    assert {("Authorization", "Bearer two"), ("Impersonate-User", "viewer")} <= set(fresh.headers)
    assert len(plugin.runs) == 2
    api.set_default_header("Impersonate-User", "auditor")
    assert (await headers(credentials))["Impersonate-User"] == "auditor"


def test_session_arguments_that_change_who_asks_are_refused():
    from kubernetes.aio.client import ApiClient, Configuration

    api = ApiClient(Configuration(NOWHERE, client_session_kwargs={"cookies": {"a": "b"}}))
    with pytest.raises(UsageError, match="client_session_kwargs: cookies is not supported"):
        from_official(api)
