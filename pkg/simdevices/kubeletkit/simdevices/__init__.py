"""Serves the devices of a simulated machine, as device plugins and DRA drivers.

A local cluster runs `python -m kubeletkit.simdevices` on each node whose machine has some. It is
written on the public libraries alone, so a kubelet cannot tell it from a vendor's program.
"""
