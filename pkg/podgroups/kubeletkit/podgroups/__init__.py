"""Workload and PodGroup for an API server that lacks them.

One process is both an extension API server, which keeps the objects as custom resources of another
group, and a set of admission webhooks, which let an old scheduler place pods on a group's claim.
"""
