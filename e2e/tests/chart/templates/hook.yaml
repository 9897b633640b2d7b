# The installation succeeds only if a pod reaches the Service by its name.
apiVersion: batch/v1
kind: Job
metadata:
  name: smoke
  annotations:
    helm.sh/hook: post-install
    helm.sh/hook-delete-policy: hook-succeeded
spec:
  template:
    spec:
      restartPolicy: OnFailure
      containers:
        - name: smoke
          image: kubeletkit.invalid/host
          imagePullPolicy: Never
          command: [python, -c, "import socket; socket.create_connection(('webhook', 443), 20)"]
