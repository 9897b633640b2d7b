apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: widgets.example.com
spec:
  selectors:
    - cel:
        expression: device.driver == "widgets.example.com"
