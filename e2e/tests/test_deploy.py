"""The chart in deploy/chart. It needs `helm` on PATH.

KUBELETKIT_E2E_NODE=kubelet runs this on the real kubelet.
"""

import json
import subprocess

import pytest
import yaml

from kubeletkit.cluster import local_cluster
from kubeletkit.internal import VERSION

from .clusters import helm_env
from .deployments import CHART, OPTIONS, ROOT, host_devices, serve_every_mode

DRIVER = {"mode": "dra-driver", "driver": {"names": ["a.example.com", "b.example.com"]}}
MODES = {
    "exporter": {},
    "host": host_devices("a"),
    "cdi": host_devices("a", cdi=True),
    "dra": host_devices("a", dra=True),
    "plugin": {"mode": "device-plugin"},
    "driver": DRIVER,
}


@pytest.fixture
def offline(tmp_path):
    def run(*words, values):
        return subprocess.run(
            ["helm", *words, CHART, "-f-"],
            input=json.dumps({"image": "example.com/image:1"} | values),
            env=helm_env(tmp_path, tmp_path / "no-cluster"),
            capture_output=True,
            text=True,
        )

    return run


@pytest.fixture
def render(offline):
    def objects(values):
        done = offline("template", "123", "--namespace=true", values=values)
        assert done.returncode == 0, done.stderr
        return {each["kind"]: each for each in yaml.safe_load_all(done.stdout) if each}

    return objects


def pod(objects):
    return objects["DaemonSet"]["spec"]["template"]["spec"]


def host_paths(objects):
    return {each["hostPath"]["path"] for each in pod(objects)["volumes"] if "hostPath" in each}


def test_the_chart_has_the_version_of_the_code():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == VERSION


@pytest.mark.parametrize("mode", MODES)
def test_it_passes_helm_lint(offline, mode):
    done = offline("lint", "--strict", values=MODES[mode])
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("mode", ["exporter", "host", "cdi", "plugin"])
def test_only_a_driver_gets_a_role_or_a_token(render, mode):
    objects = render(MODES[mode])
    assert list(objects) == ["DaemonSet"]
    assert pod(objects)["automountServiceAccountToken"] is False
    assert pod(objects)["nodeSelector"] == {"kubernetes.io/os": "linux"}


def test_a_driver_writes_a_claims_status_only_if_asked_to(render):
    def rules(**driver):
        role = render(DRIVER | {"driver": DRIVER["driver"] | driver})["ClusterRole"]
        return {rule["resources"][0]: rule for rule in role["rules"]}

    assert set(rules(listPods=False)) == {"nodes", "resourceclaims", "resourceslices"}
    assert "resourceclaims/status" not in rules()
    names = rules(deviceStatus=True)["resourceclaims/driver"]["resourceNames"]
    assert names == ["a.example.com", "b.example.com"]


@pytest.mark.parametrize(
    ("mode", "paths"),
    [
        ("exporter", "/k/pod-resources /sys/devices/system"),
        ("host", "/var/lib/kubelet/device-plugins /dev"),
        ("cdi", "/var/lib/kubelet/device-plugins /dev /c"),
        ("dra", "/k/plugins_registry /k/plugins/a.example.com /dev /c"),
        ("plugin", "/var/lib/kubelet/device-plugins"),
        ("driver", "/k/plugins_registry /k/plugins/a.example.com /k/plugins/b.example.com /c"),
    ],
)
def test_each_mode_mounts_only_its_folders_of_another_root(render, mode, paths):
    objects = render(MODES[mode] | {"kubelet": {"root": "/k/", "cdi": "/c"}})
    assert host_paths(objects) == set(paths.split())


@pytest.mark.parametrize("port", [0, 8080])
@pytest.mark.parametrize("own", [{"grpc": {"port": 51515}}, {"httpGet": {"path": "/", "port": 81}}])
def test_a_users_probe_replaces_the_default_one(render, own, port):
    values = MODES["plugin"] | {"statusPort": port, "livenessProbe": own}
    (container,) = pod(render(values))["containers"]
    assert {k: v for k, v in container["livenessProbe"].items() if isinstance(v, dict)} == own
    assert ("readinessProbe" in container) == bool(port)


@pytest.mark.parametrize(("unavailable", "surge"), [(0, 1), (1, 0), ("10%", 0)])
def test_a_rollout_surges_unless_pods_may_be_unavailable(render, unavailable, surge):
    wanted = {"maxUnavailable": unavailable}
    spec = render({"updateStrategy": {"rollingUpdate": wanted}})["DaemonSet"]["spec"]
    assert spec["updateStrategy"]["rollingUpdate"] == wanted | {"maxSurge": surge}


def test_a_privileged_container_may_escalate_as_kubernetes_demands(render):
    def allowed(**context):
        (container,) = pod(render({"securityContext": context}))["containers"]
        return container["securityContext"].get("allowPrivilegeEscalation")

    assert (allowed(), allowed(privileged=True)) == (False, None)


@pytest.mark.parametrize("text", ["no", "0403", "a: b #\"'}\n- {{ .Values }}\\é"])
def test_a_users_values_stay_text(render, text):
    resources = [{"name": "example.com/a", "usb": [{"vendor": "0403", "serial": text}]}]
    values = {"image": text, "args": [text], "priorityClassName": text, "podLabels": {"a": text}}
    values |= {"mode": "host-devices", "hostDevices": {"resources": resources, "dra": True}}
    objects = render(values | {"kubelet": {"root": f"/{text}"}})

    metadata = objects["DaemonSet"]["spec"]["template"]["metadata"]
    (container,) = pod(objects)["containers"]
    assert container["image"] == container["args"][-1] == pod(objects)["priorityClassName"] == text
    assert metadata["labels"]["a"] == text
    assert json.loads(metadata["annotations"]["kubeletkit.dev/config"])["resources"] == resources
    assert f"/{text}/plugins_registry" in host_paths(objects)
    (subject,) = objects["ClusterRoleBinding"]["subjects"]
    assert (subject["name"], subject["namespace"]) == ("123", "true")


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"nodeSelecter": {}}, "nodeSelecter"),
        ({"mode": "plugin"}, "device-plugin"),
        ({"image": ""}, "set image"),
        ({"kubelet": {"root": "var/k"}}, "root"),
        ({"hostDevices": {"resources": [{"name": "example.com/a", "globs": []}]}}, "globs"),
        ({"mode": "host-devices"}, "needs hostDevices.resources"),
        ({"hostDevices": {"cdi": True}}, "goes with mode host-devices"),
        ({"mode": "dra-driver"}, "needs driver.names"),
        (DRIVER | {"driver": {"names": ["../a"]}}, "names"),
        (DRIVER | {"mode": "device-plugin"}, "go with mode dra-driver"),
        ({"podLabels": {"app.kubernetes.io/name": "a"}}, "the chart sets app.kubernetes.io/name"),
    ],
)
def test_a_wrong_value_is_named(offline, values, named):
    done = offline("template", values=values)
    assert done.returncode != 0
    assert named in done.stderr


async def test_every_mode_serves_a_pod_or_a_scrape():
    def python(*arguments):
        return {
            "image": "kubeletkit.invalid/host",
            "command": ["python", *arguments],
            "volumes": [{"name": "app", "hostPath": {"path": str(ROOT / "examples")}}],
            "volumeMounts": [{"name": "app", "mountPath": "/app", "readOnly": True}],
        }

    async with local_cluster(OPTIONS) as cluster:
        await serve_every_mode(
            cluster,
            ours=python("-m", "kubeletkit.cli"),
            plugin=python("/app/device-plugin/plugin.py"),
            driver=python("/app/dra-driver/driver.py"),
        )
