# `kubeletkit plugin` on every node, from the image of deploy/Containerfile.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: serial-plugin
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: serial-plugin
  # Containers cannot restart while no plugin runs, so the new pod comes up before the old one stops.
  updateStrategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  minReadySeconds: 10
  template:
    metadata:
      labels:
        app.kubernetes.io/name: serial-plugin
    spec:
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      tolerations:
        - operator: Exists
      containers:
        - name: plugin
          image: example.com/kubeletkit:0.1.0
          args:
            - plugin
            - --resource=example.com/serial
            - --path=/dev/ttyUSB*
            - --path=/dev/serial/by-id/*
            - --cdi # Leave it out where the container runtime has no CDI.
            - --status-address=8080
          readinessProbe:
            httpGet: {path: /healthz, port: 8080}
            periodSeconds: 5
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 128Mi}
          # The default, /dev/termination-log, would be made in the host's /dev.
          terminationMessagePath: /tmp/termination-log
          securityContext:
            # The plugin looks at device files and never opens one.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: dev, mountPath: /dev}
            - {name: cdi, mountPath: /var/run/cdi}
      volumes:
        - name: device-plugins
          hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
        - name: dev
          hostPath: {path: /dev, type: Directory}
        - name: cdi
          hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}
