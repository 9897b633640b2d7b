"""The container manager and its resource managers, as in the kubelet's `cm` package."""
