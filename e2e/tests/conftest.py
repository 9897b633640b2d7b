"""Lets the files here hold scenarios beside ordinary tests."""

import os

from kubeletkit.e2e._runner.plugin import ScenarioPlugin
from kubeletkit.e2e._settings import Settings, Temporary


def pytest_configure(config):
    node = os.environ.get("KUBELETKIT_E2E_NODE", "builtin")
    config.pluginmanager.register(ScenarioPlugin(Settings(Temporary(node))))
