"""Declares a cluster's processes. Each process of ours reads these declarations.

A function from a `Setup` to a `Component` declares one process, and does no I/O. The supervisor
starts what `plan` lists, and after a change of options restarts those whose declaration differs.
"""
