apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: agent
spec:
  selector:
    matchLabels: {app: agent}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 2}
  template:
    metadata:
      labels: {app: agent}
    spec:
      containers:
        - name: agent
          image: {{ required "set an image" .Values.image | quote }}
          command: [sh, -c, "trap exit TERM; cat /version > /state/running; sleep 3600 & wait"]
          startupProbe:
            exec: {command: [cat, /state/running]}
            periodSeconds: 1
            timeoutSeconds: 30
            failureThreshold: 120
          livenessProbe:
            exec: {command: [cat, /state/running]}
            timeoutSeconds: 30
          lifecycle:
            preStop:
              exec: {command: [sh, -c, "cat /version >> /node/stopped"]}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: node, mountPath: /node}
      volumes:
        - name: state
          emptyDir: {}
        - name: node
          hostPath: {path: /var/lib/kubelet/widgets, type: DirectoryOrCreate}
