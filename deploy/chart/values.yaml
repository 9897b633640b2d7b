# What this release runs on each node:
#   exporter        kubeletkit resources export
#   host-devices    kubeletkit plugin, for hostDevices.resources
#   device-plugin   your own device plugin's image
#   dra-driver      your own DRA driver's image, for driver.names
mode: exporter

# Required. For the first two modes, build deploy/Containerfile with --target production.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

hostDevices:
  # As in the file of `kubeletkit plugin --config`: {name: example.com/fuse, paths: [/dev/fuse]}
  resources: []
  # Follow a replug. The container runtime must have CDI turned on.
  cdi: false
  # Serve each resource as a DRA driver, not as a device plugin.
  dra: false

driver:
  # The name of each driver in the image.
  names: []
  # Let them write the status of their devices in a claim.
  deviceStatus: false
  # The next two also apply to hostDevices.dra.
  # Make a DeviceClass of each driver's name, which selects all its devices.
  deviceClasses: true
  # Let them list pods, so that an orphaned claim is kept while a pod may still use it.
  listPods: true

# Folders on the node.
kubelet:
  root: /var/lib/kubelet
  # A kubelet's --root-dir does not move this one.
  devicePlugins: /var/lib/kubelet/device-plugins
  cdi: /var/run/cdi

rbac:
  # Further rules of the ClusterRole. With none, only a DRA driver gets a role or a token.
  extraRules: []

# Replaces the image's entry point, or `kubeletkit` in the first two modes.
command: []
# These are added to the chart's own.
args: []
env: []
volumes: []
volumeMounts: []
podLabels: {}
podAnnotations: {}

nodeSelector:
  kubernetes.io/os: linux
affinity: {}
# Nodes with devices are often tainted.
tolerations:
  - operator: Exists
# A plugin or driver must outlast the pods that need it. The exporter has no class by default.
# priorityClassName: system-node-critical

# The new pod registers before the old one stops, so the node keeps its devices. With a
# maxUnavailable above 0, the old one stops first, and maxSurge is 0.
updateStrategy:
  rollingUpdate:
    maxSurge: 1
    maxUnavailable: 0
# A new pod that crashes soon after registering does not replace a good one.
minReadySeconds: 10
# Running hooks get 20 s to finish.
terminationGracePeriodSeconds: 30

# The port of /healthz and /metrics, which your own image finds in $STATUS_ADDRESS. With 0, there
# are no probes but your own. The exporter's is always 9402.
statusPort: 8080
readinessProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 5
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  initialDelaySeconds: 15
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6

resources:
  requests: {cpu: 10m, memory: 80Mi}
  limits: {memory: 256Mi}

securityContext:
  # The kubelet's folders belong to root. Add the capabilities that your hardware needs.
  runAsUser: 0
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
  seccompProfile:
    type: RuntimeDefault
  # Where SELinux is enforcing, an ordinary container may not use the kubelet's sockets:
  # seLinuxOptions: {type: spc_t}
