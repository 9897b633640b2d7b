apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: accelerator-driver
  namespace: accelerator
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: accelerator-driver
  # The new pod registers before the old one stops, so claims are served throughout.
  updateStrategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  minReadySeconds: 10
  template:
    metadata:
      labels:
        app.kubernetes.io/name: accelerator-driver
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      priorityClassName: system-node-critical
      serviceAccountName: accelerator-driver
      tolerations:
        - operator: Exists
      containers:
        - name: driver
          image: example.com/accelerator-driver:1
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: STATUS_ADDRESS
              value: "8080"
          ports:
            - name: status
              containerPort: 8080
          # /healthz passes once the kubelet has accepted both drivers.
          readinessProbe:
            httpGet: {path: /healthz, port: status}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: status}
            periodSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 10m, memory: 80Mi}
            limits: {memory: 160Mi}
          securityContext:
            # The kubelet's directories belong to root.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - name: registry
              mountPath: /var/lib/kubelet/plugins_registry
            - name: gpu-state
              mountPath: /var/lib/kubelet/plugins/gpu.example.com
            - name: nic-state
              mountPath: /var/lib/kubelet/plugins/nic.example.com
            - name: cdi
              mountPath: /var/run/cdi
      volumes:
        - name: registry
          hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}
        - name: gpu-state
          hostPath: {path: /var/lib/kubelet/plugins/gpu.example.com, type: DirectoryOrCreate}
        - name: nic-state
          hostPath: {path: /var/lib/kubelet/plugins/nic.example.com, type: DirectoryOrCreate}
        - name: cdi
          hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}
