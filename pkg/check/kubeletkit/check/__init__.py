"""Conformance checks for anyone's device plugin or DRA driver. The interface is the command.

A check is a function under `@requirement` or `@advice`, in a module of `deviceplugin` or `dra`.
Writing it there is all that it takes to add one. It asks its fixture for the state that it needs,
so it can run alone. The fixture plays the kubelet, and starts the program through `host`.
"""
