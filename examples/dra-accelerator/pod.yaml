# A quarter of one GPU's time, half of another GPU, and the NIC on their PCIe root.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: inference
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: gpu.example.com
          capacity:
            requests: {percent: "25"}
      - name: half
        exactly: {deviceClassName: half.gpu.example.com}
      - name: nic
        exactly: {deviceClassName: nic.example.com}
    constraints:
      - matchAttribute: resource.kubernetes.io/pcieRoot
    config:
      - requests: [gpu]
        opaque:
          driver: gpu.example.com
          parameters: {timeSlice: long}
---
apiVersion: v1
kind: Pod
metadata:
  name: inference
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - name: devices
      resourceClaimName: inference
  containers:
    - name: main
      image: kubeletkit.invalid/host # On a real cluster, any image with a shell.
      imagePullPolicy: IfNotPresent
      command: [sh, -c, "echo /dev/gpu-* /dev/nic-*; env | grep ^GPU_; exec sleep 3600"]
      resources:
        claims:
          - name: devices
