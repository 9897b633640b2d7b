"""A ready-made plugin that offers the host's device files: `kubeletkit plugin`."""

from kubeletkit.deviceplugin.host._config import Group, HostResource, Member, UsbMatch, load_config
from kubeletkit.deviceplugin.host._plugin import host_plugin, preview

__all__ = ["Group", "HostResource", "Member", "UsbMatch", "host_plugin", "load_config", "preview"]
