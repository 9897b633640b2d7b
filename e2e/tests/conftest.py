"""Lets the files here hold scenarios beside ordinary tests."""

import os
import signal

from kubeletkit.e2e.runner.plugin import ScenarioPlugin
from kubeletkit.e2e.settings import Settings, Temporary


def pytest_configure(config):
    # A shell's background job ignores SIGINT, and so would the commands that we interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Likewise under nohup.
    os.environ["KUBELETKIT_PULL"] = "loopback"  # A mistyped image must not reach a real registry.
    node = os.environ.get("KUBELETKIT_E2E_NODE", "builtin")
    config.pluginmanager.register(ScenarioPlugin(Settings(Temporary(node))))
