"""The name under which the supervisor of release 68e12c3 starts a node's sandbox."""

import runpy
import sys

sys.argv.append("kubeletkit")  # Its only node.
runpy.run_module("kubeletkit.cluster._sandbox", run_name="__main__")
