"""The machine, and how its CPUs and NUMA nodes are shared out among pods."""
