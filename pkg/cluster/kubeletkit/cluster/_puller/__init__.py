"""Runs in the puller, the one process of a cluster that talks to registries."""
