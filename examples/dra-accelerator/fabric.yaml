apiVersion: apps/v1
kind: Deployment
metadata:
  name: accelerator-fabric
  namespace: accelerator
spec:
  replicas: 2 # One holds the pool's Lease, and the other stands by.
  selector:
    matchLabels:
      app.kubernetes.io/name: accelerator-fabric
  template:
    metadata:
      labels:
        app.kubernetes.io/name: accelerator-fabric
    spec:
      serviceAccountName: accelerator-fabric
      containers:
        - name: fabric
          image: example.com/accelerator-driver:1
          args: [fabric]
          env:
            - name: STATUS_ADDRESS
              value: "8080"
          ports:
            - name: status
              containerPort: 8080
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
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
