import base64
import json

import pytest

from kubeletkit.core import KubeletKitError, UsageError
from kubeletkit.images.keyring import Credential, from_secrets, look_up
from kubeletkit.images.logins import find_logins
from kubeletkit.images.reference import InvalidName, Reference
from kubeletkit.images.settings import PullSettings

DIGEST = "sha256:" + "a" * 64
APP = Reference.parse("r.example.com/team/app")


@pytest.mark.parametrize(
    ("name", "full"),
    [
        ("busybox", "docker.io/library/busybox:latest"),
        ("team/app:V1", "docker.io/team/app:V1"),
        ("index.docker.io/busybox:1", "docker.io/library/busybox:1"),
        ("localhost/a__b", "localhost/a__b:latest"),
        ("[::1]:5000/app", "[::1]:5000/app:latest"),
        (f"r.example.com:5000/app:1@{DIGEST}", f"r.example.com:5000/app@{DIGEST}"),
    ],
)
def test_a_name_is_spelled_in_full(name, full):
    assert str(Reference.parse(name)) == full


@pytest.mark.parametrize(
    "name",
    ["", "App", "Team_a/app", "-v", "a b", "a:", "a//b", "../a", "a@sha256:1", "a\n", "a" * 300],
)
def test_text_that_names_no_image_is_refused(name):
    with pytest.raises(InvalidName):
        Reference.parse(name)


@pytest.mark.parametrize(
    ("place", "image", "matches"),
    [
        ("r.example.com", "r.example.com/a", True),
        ("https://r.example.com/v2/", "r.example.com/a", True),
        ("http://r.example.com/v1/team", "r.example.com/team/a", True),
        ("r.example.com/team", "r.example.com/other/a", False),
        ("r.example.com:5000", "r.example.com/a", False),
        ("r.example.com", "r.example.com:5000/a", False),
        ("*.example.com", "r.example.com/a", True),
        ("*.example.com", "a.r.example.com/a", False),
        ("r.example.com", "r.example.com.example.org/a", False),
        ("https://index.docker.io/v1/", "busybox", True),
        ("docker.io", "team/app", True),
        ("https://index.docker.io/v1/", "r.example.com/a", False),
    ],
)
def test_a_credential_goes_only_to_the_images_of_its_place(place, image, matches):
    assert bool(look_up([(place, Credential("u", "p"))], Reference.parse(image))) == matches


def secret(kind, content):
    data = {f".{kind}": base64.b64encode(json.dumps(content).encode()).decode()}
    return {"metadata": {"name": "s"}, "type": f"kubernetes.io/{kind}", "data": data}


def test_both_kinds_of_secret_count_and_the_most_specific_comes_first():
    secrets = [
        secret("dockerconfigjson", {"auths": {"r.example.com": {"auth": "YTpiOmM"}}}),
        secret("dockercfg", {"r.example.com/team": {"Username": "team", "password": "p"}}),
        secret("dockercfg", {"r.example.com": {"username": "opaque"}}) | {"type": "Opaque"},
    ]
    assert from_secrets(secrets, APP) == [Credential("team", "p"), Credential("a", "b:c")]


@pytest.mark.parametrize("entry", ["hush", {"auth": "aHVzaA=="}, {"password": ["hush"]}])
def test_a_malformed_secret_is_named_but_not_quoted(entry):
    with pytest.raises(KubeletKitError, match=r'^secret "s" holds no valid \.dockercfg$'):
        from_secrets([secret("dockercfg", {"r.example.com": entry})], APP)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps(text))
    path.chmod(0o700)


async def test_logins_come_from_dockers_helpers_and_podmans_files(tmp_path):
    script = """#!/bin/sh\nread -r host; echo '{"Username": "<token>", "Secret": "'$1-$host'"}'"""
    write(tmp_path / "docker-credential-mine", script)
    docker = {"credsStore": "other", "credHelpers": {APP.registry: "mine"}}
    write(tmp_path / ".docker/config.json", docker | {"auths": {APP.registry: {}}})
    write(tmp_path / "containers/auth.json", {"auths": {APP.repository: {"auth": "YTpi"}}})
    environment = dict.fromkeys(("HOME", "PATH", "XDG_RUNTIME_DIR"), str(tmp_path))
    logins = [Credential(identity_token="get-r.example.com"), Credential("a", "b")]
    assert await find_logins(APP, environment, 60) == (logins, [])


async def test_broken_logins_are_reported_and_not_fatal(tmp_path):
    write(tmp_path / ".docker/config.json", {"credsStore": "absent"})
    write(tmp_path / ".config/containers/auth.json", "{hush")
    logins, problems = await find_logins(APP, dict.fromkeys(("HOME", "PATH"), str(tmp_path)), 60)
    assert logins == []
    assert problems[0].startswith("cannot run docker-credential-absent")
    assert problems[1].endswith("auth.json is not a valid Docker configuration")


def source(image, **variables):
    settings = PullSettings.read({f"KUBELETKIT_{k}": text for k, text in variables.items()})
    return str(settings.source(Reference.parse(image)))


def test_a_mirror_stands_in_for_its_registry():
    mirrored = source("app:1", PULL="loopback", REGISTRY_MIRRORS="docker.io=localhost:5000/hub")
    assert mirrored == "localhost:5000/hub/library/app:1"


@pytest.mark.parametrize(
    ("image", "variables", "cause"),
    [
        ("kubeletkit.invalid/app", {}, "kubeletkit cluster load"),
        ("127.0.0.1:5000/app", {"PULL": "none"}, "KUBELETKIT_PULL=none"),
        ("127.0.0.1.example.com/app", {"PULL": "loopback"}, "KUBELETKIT_PULL=loopback"),
        ("app", {"PULL": "no"}, "must be all, loopback or none"),
        ("app", {"PULL_TIMEOUT": "5"}, "such as 90s"),
        ("app", {"REGISTRY_MIRRORS": "docker.io=mirror"}, "such as docker.io="),
        ("app", {"INSECURE_REGISTRIES": "http://r.example.com"}, "such as registry"),
    ],
)
def test_what_the_settings_rule_out_is_refused(image, variables, cause):
    with pytest.raises(UsageError, match=cause):
        source(image, **variables)
