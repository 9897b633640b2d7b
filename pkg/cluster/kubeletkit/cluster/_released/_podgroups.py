"""The name under which the supervisor of release 68e12c3 starts the PodGroup layer."""

import runpy

runpy.run_module("kubeletkit.podgroups", run_name="__main__")
