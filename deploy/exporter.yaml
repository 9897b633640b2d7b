# Serves each node's device, CPU and claim assignments as Prometheus metrics, on port 9402.
# Build the image from deploy/Containerfile, and put its name below.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kubeletkit-exporter
  namespace: kube-system
  labels:
    app.kubernetes.io/name: kubeletkit-exporter
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kubeletkit-exporter
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kubeletkit-exporter
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9402"
    spec:
      automountServiceAccountToken: false
      nodeSelector:
        kubernetes.io/os: linux
      # Nodes with devices are often tainted.
      tolerations:
        - operator: Exists
      containers:
        - name: exporter
          image: kubeletkit.invalid/kubeletkit:0.1.0
          # The metrics name every pod that holds something. Limit who can reach them with a
          # NetworkPolicy.
          command: [kubeletkit, resources, export, --listen, ":9402"]
          ports:
            - name: metrics
              containerPort: 9402
          livenessProbe:
            httpGet:
              path: /healthz
              port: metrics
            initialDelaySeconds: 15
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
            limits:
              memory: 256Mi
          securityContext:
            # The socket is open only to root. Where SELinux is enforcing, also set
            # seLinuxOptions: {type: spc_t}.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - name: pod-resources
              mountPath: /var/lib/kubelet/pod-resources
              readOnly: true
            - name: topology
              mountPath: /sys/devices/system
              readOnly: true
      volumes:
        # The directory, not the socket: a kubelet that restarts makes a new one.
        - name: pod-resources
          hostPath:
            path: /var/lib/kubelet/pod-resources
            type: Directory
        # For the NUMA node and the core of each CPU.
        - name: topology
          hostPath:
            path: /sys/devices/system
            type: Directory
