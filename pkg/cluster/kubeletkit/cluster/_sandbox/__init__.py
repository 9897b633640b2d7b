"""Runs as process 1 of a node's namespaces, which outlive the node's components."""
