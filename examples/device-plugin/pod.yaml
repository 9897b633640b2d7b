apiVersion: v1
kind: Pod
metadata:
  name: widget-user
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: kubeletkit.invalid/host # On a real cluster, any image with a shell.
      imagePullPolicy: IfNotPresent
      command: [sh, -c, 'echo "I have $WIDGETS"']
      resources:
        limits:
          example.com/widget: 1
