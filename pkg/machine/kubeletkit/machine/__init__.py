"""The machine, and how its CPUs, memory and NUMA nodes are shared out among pods."""
