# Three trainers, spread over the nodes. Each has a GPU, and all share one channel of the fabric.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: channel
spec:
  spec:
    devices:
      requests:
        - name: channel
          exactly: {deviceClassName: fabric.gpu.example.com}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: gpu.example.com}
---
apiVersion: scheduling.k8s.io/v1beta1
kind: PodGroup
metadata:
  name: trainers
spec:
  schedulingPolicy: {basic: {}}
  resourceClaims:
    - {name: channel, resourceClaimTemplateName: channel}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: trainers
spec:
  replicas: 3
  selector:
    matchLabels: {app: trainer}
  template:
    metadata:
      labels:
        app: trainer
        kubeletkit.dev/pod-group: trainers # On 1.37: spec.schedulingGroup.podGroupName
    spec:
      terminationGracePeriodSeconds: 1
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          labelSelector:
            matchLabels: {app: trainer}
      resourceClaims:
        - {name: channel, resourceClaimTemplateName: channel} # As in the group, and so shared.
        - {name: gpu, resourceClaimTemplateName: gpu}
      containers:
        - name: main
          image: kubeletkit.invalid/host # On a real cluster, any image with a shell.
          imagePullPolicy: IfNotPresent
          command: [sh, -c, 'echo /dev/gpu-* "in $FABRIC_DOMAIN"; exec sleep 3600']
          resources:
            claims: [{name: channel}, {name: gpu}]
