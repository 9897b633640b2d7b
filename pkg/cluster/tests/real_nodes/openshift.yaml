apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication:
  x509: {clientCAFile: /etc/kubernetes/kubelet-ca.crt}
cgroupDriver: systemd
cgroupRoot: /
clusterDNS: [172.30.0.10]
containerLogMaxSize: 50Mi
enableSystemLogQuery: true
featureGates: {BuildCSIVolumes: true, OpenShiftPodSecurityAdmission: false, NodeSwap: false}
maxPods: 250
podPidsLimit: 4096
protectKernelDefaults: true
rotateCertificates: true
serverTLSBootstrap: true
shutdownGracePeriodByPodPriority: [{priority: 0, shutdownGracePeriodSeconds: 600}]
staticPodPath: /etc/kubernetes/manifests
systemCgroups: /system.slice
tlsMinVersion: VersionTLS12
