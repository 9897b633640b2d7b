"""End-to-end scenarios for a Kubernetes node. Run them with `kubeletkit e2e`."""
