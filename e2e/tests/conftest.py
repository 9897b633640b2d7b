"""Lets the files here hold scenarios beside ordinary tests."""

import os

from kubeletkit.e2e._harness.settings import Settings, Temporary
from kubeletkit.e2e._runner.plugin import ScenarioPlugin


def pytest_configure(config):
    node = os.environ.get("KUBELETKIT_E2E_NODE", "builtin")
    config.pluginmanager.register(ScenarioPlugin(Settings(Temporary(node))))
