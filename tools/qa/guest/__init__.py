"""Runs scenarios in a virtual machine with cgroup v2, whichever version this machine has.

`image` builds what it boots from, `machine` runs it, `inside` is the part that runs in it, and
`verdict` judges the results.
"""
