"""What the node derives from a pod's spec for its containers."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.core import Quantity
from kubeletkit.images.store import Image
from kubeletkit.node._environment import command_line, environment, expand, oom_score_adj
from kubeletkit.node._node_status import NodeInfo
from kubeletkit.node._unsupported import unsupported
from kubeletkit.runtime import StartFailure

NODE = NodeInfo("n", "10.0.0.1", 1, "b", {}, {"cpu": Quantity(4), "memory": Quantity("1Gi")}, True)


def pod(container=None, **spec):
    metadata = {"name": "p", "namespace": "ns", "uid": "u", "annotations": {"a": "b"}}
    return {
        "metadata": metadata,
        "spec": {"containers": [{"name": "c", **(container or {})}]} | spec,
    }


def only(subject):
    return subject["spec"]["containers"][0]


@pytest.mark.parametrize(
    ("text", "expanded"),
    [
        ("$(A)-$(A)", "1-1"),
        ("$(LOOP)", "$(A)"),
        ("$$(A) $$$(A)", "$(A) $1"),
        ("$(UNSET) $A $() $", "$(UNSET) $A $() $"),
        ("$(A $$", "$(A $"),
        ("$($(A))", "$($(A))"),
    ],
)
def test_references_expand_once_and_only_when_defined(text, expanded):
    assert expand(text, {"A": "1", "LOOP": "$(A)"}) == expanded


@given(st.text("$()A ", max_size=30))
def test_doubling_every_dollar_protects_any_text(text):
    assert expand(text.replace("$", "$$"), {"A": "1"}) == text


def test_an_expansion_that_explodes_is_refused():
    env = [{"name": "A", "value": "x"}] + [{"name": "A", "value": "$(A)" * 10}] * 20
    subject = pod({"env": env})
    with pytest.raises(StartFailure, match="expands to over"):
        environment(subject, only(subject), NODE, {}, {})


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ({"fieldRef": {"fieldPath": "metadata.uid"}}, "u"),
        ({"fieldRef": {"fieldPath": "metadata.annotations['a']"}}, "b"),
        ({"fieldRef": {"fieldPath": "status.hostIP"}}, "10.0.0.1"),
        ({"resourceFieldRef": {"resource": "requests.cpu", "divisor": "0"}}, "1"),
        ({"resourceFieldRef": {"resource": "requests.cpu", "divisor": "1m"}}, "250"),
        ({"resourceFieldRef": {"resource": "requests.memory"}}, "0"),
        ({"resourceFieldRef": {"resource": "limits.memory", "divisor": "1Mi"}}, "1024"),
        ({"secretKeyRef": {"name": "s", "key": "k"}}, "hi"),
        ({"secretKeyRef": {"name": "s", "key": "other", "optional": True}}, None),
    ],
)
def test_a_variable_takes_its_value_from_its_source(source, value):
    resources = {"requests": {"cpu": "250m"}}
    subject = pod({"env": [{"name": "V", "valueFrom": source}], "resources": resources})
    objects = {("secret", "s"): {"data": {"k": "aGk="}}}
    assert environment(subject, only(subject), NODE, objects, {}).get("V") == value


def test_a_missing_key_is_named():
    source = {"configMapKeyRef": {"name": "m", "key": "k"}}
    subject = pod({"env": [{"name": "V", "valueFrom": source}]})
    with pytest.raises(StartFailure, match="couldn't find key k in ConfigMap ns/m"):
        environment(subject, only(subject), NODE, {("configmap", "m"): {}}, {})


@pytest.mark.parametrize(
    ("container", "words"),
    [
        ({}, "entry cmd"),
        ({"args": ["a"]}, "entry a"),
        ({"command": ["c"]}, "c"),
        ({"command": ["c"], "args": ["a"]}, "c a"),
    ],
)
def test_command_and_args_override_the_images(container, words):
    image = Image("i", "id", Path(), entrypoint=("entry",), cmd=("cmd",))
    assert command_line(container, image, {}) == words.split()


@pytest.mark.parametrize(
    ("resources", "score"),
    [
        ({}, 1000),
        ({"requests": {"cpu": "1"}}, 999),
        ({"requests": {"memory": "250"}}, 750),
        ({"requests": {"memory": "1000"}}, 3),
        ({side: {"cpu": "1", "memory": "1"} for side in ("requests", "limits")}, -997),
    ],
)
def test_the_oom_score_follows_the_class_and_the_request(resources, score):
    subject = pod({"resources": resources})
    assert oom_score_adj(subject, only(subject), 1000) == score


def test_the_oom_score_counts_a_share_of_what_only_the_pod_requests():
    app = {"name": "app", "resources": {"requests": {"memory": "100"}}}
    subject = pod(containers=[app, {"name": "bare"}], resources={"requests": {"memory": "500"}})
    assert [oom_score_adj(subject, c, 1000) for c in subject["spec"]["containers"]] == [700, 800]


def test_a_sidecar_scores_no_worse_than_the_smallest_app_container():
    inits = [{"name": "once"}, {"name": "sidecar", "restartPolicy": "Always"}]
    subject = pod({"resources": {"requests": {"memory": "300"}}}, initContainers=inits)
    assert [oom_score_adj(subject, c, 1000) for c in inits] == [999, 700]


def test_each_ignored_field_gets_a_sentence():
    assert unsupported(pod({"ports": [{"hostPort": 80}]}, dnsConfig={"searches": ["a"]})) == []
    subject = pod(
        {"volumeDevices": [{}], "lifecycle": {"preStop": {}, "stopSignal": "SIGHUP"}},
        securityContext={"seccompProfile": {"type": "RuntimeDefault"}},
        volumes=[{"name": "v", "csi": {}}],
        hostnameOverride="other",
        fieldOfALaterRelease="on",
    )
    assert unsupported(subject) == [
        "The built-in node ignores spec.fieldOfALaterRelease",
        "The built-in node ignores spec.securityContext.seccompProfile",
        'The built-in node ignores volumeDevices of container "c"',
        'The built-in node ignores lifecycle.stopSignal of container "c"',
        'The built-in node has no csi volumes: "v" is an empty directory',
    ]


def test_a_node_critical_pod_is_killed_last():
    subject = pod(priorityClassName="system-node-critical")
    assert oom_score_adj(subject, only(subject), 1000) == -997
