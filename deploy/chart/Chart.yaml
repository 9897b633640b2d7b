apiVersion: v2
name: kubeletkit
description: Runs a device plugin, a DRA driver or the pod resources exporter on every Linux node
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0" # For a DaemonSet's maxSurge.
