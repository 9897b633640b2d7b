apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: fast-widget
spec:
  spec:
    devices:
      requests:
        - name: widget
          exactly:
            deviceClassName: widgets.example.com
            selectors:
              - cel:
                  expression: device.attributes["widgets.example.com"].slot == 2
      config:
        - opaque:
            driver: widgets.example.com
            parameters:
              mode: fast
---
apiVersion: v1
kind: Pod
metadata:
  name: widget-claimer
spec:
  restartPolicy: Never
  resourceClaims:
    - name: widget
      resourceClaimTemplateName: fast-widget
  containers:
    - name: main
      image: kubeletkit.invalid/host # On a real cluster, any image with a shell.
      imagePullPolicy: IfNotPresent
      command: [sh, -c, 'echo "I have" /dev/widget* "in mode $WIDGET_2_MODE" | tee /tmp/widget-2/log']
      resources:
        claims:
          - name: widget
