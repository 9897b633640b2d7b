"""The built-in node: a test node that composes the kubelet sides of the four subsystems.

It is a program, `python -m kubeletkit.node`, which `kubeletkit cluster` starts. It has no
Python API.
"""
