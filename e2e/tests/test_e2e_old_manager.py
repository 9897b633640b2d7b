"""DP-1 has teeth: it fails on a device manager that keeps one endpoint for each resource."""

import os
import subprocess
import sys

ONE_ENDPOINT = """
import sys

class OneEndpoint(dict):
    def add(self, endpoint):
        self[endpoint.resource] = endpoint

    def remove(self, endpoint):
        newest = self.pop(endpoint.resource, endpoint)
        if newest is not endpoint:
            newest.disconnect()

    def find(self, resource, path):
        return None

    def active(self, resource):
        return self.get(resource)

if "kubeletkit.node" in sys.orig_argv:
    from kubeletkit.deviceplugin.kubelet import connections

    connections.Endpoints = OneEndpoint
"""


def test_dp1_fails_where_the_old_plugin_stops(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ONE_ENDPOINT)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-m", "kubeletkit.e2e", "device_plugin_multiple", "--only", "DP-1"],
        env=os.environ | {"PYTHONPATH": path, "XML_OUTPUT_FILE": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1, done.stdout + done.stderr
    line = done.stdout.splitlines()[0]
    assert line.startswith("FAIL"), done.stdout
    assert 'at "plugin-1 stops"' in line
    assert line.endswith("capacity is 2 and allocatable is 0")
