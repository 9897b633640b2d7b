"""The node's configuration: an ordinary KubeletConfiguration, so one file serves both nodes.

A field is used, or refused because ignoring it would change what pods get, or checked and ignored.
"""

from kubeletkit.node.config._read import load_config, parse_config
from kubeletkit.node.config._settings import KubeletConfig
from kubeletkit.node.config._values import Unimplemented

__all__ = ["KubeletConfig", "Unimplemented", "load_config", "parse_config"]
