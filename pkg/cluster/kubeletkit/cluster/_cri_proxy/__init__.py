"""Runs in the CRI proxy, on a node whose back end is the real kubelet."""
