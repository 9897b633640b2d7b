"""Runs in the supervisor, the one process that owns all others of a cluster."""
