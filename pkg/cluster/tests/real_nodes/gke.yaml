apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication:
  x509: {clientCAFile: /etc/srv/kubernetes/pki/ca-certificates.crt}
authorization: {mode: Webhook}
cgroupRoot: /
clusterDNS: [34.118.224.10]
clusterDomain: cluster.local
enableDebuggingHandlers: true
evictionHard:
  memory.available: 100Mi
  nodefs.available: 10%
  nodefs.inodesFree: 5%
  pid.available: 10%
featureGates:
  DisableKubeletCloudCredentialProviders: true
  ExecProbeTimeout: false
  InTreePluginAWSUnregister: true
  RotateKubeletServerCertificate: true
kernelMemcgNotification: true
kubeReserved: {cpu: 60m, ephemeral-storage: 41Gi, memory: 1019Mi}
maxParallelImagePulls: 3
maxPods: 32
readOnlyPort: 10255
serializeImagePulls: false
serverTLSBootstrap: true
staticPodPath: /etc/kubernetes/manifests
