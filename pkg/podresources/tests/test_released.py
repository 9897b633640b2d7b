"""What release 68e12c3 stored still opens whole. Those files are never rewritten."""

from kubeletkit.podresources.numa import numa_node_of_cpus


def test_the_simulated_cpus(released):
    assert numa_node_of_cpus(released) == {0: 0, 1: 0, 2: 1, 3: 1}
