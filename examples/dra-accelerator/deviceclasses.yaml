apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.example.com
spec:
  extendedResourceName: example.com/gpu # For pods that ask as they did of a device plugin.
  selectors:
    - cel:
        expression: >-
          device.driver == "gpu.example.com" &&
          device.attributes["gpu.example.com"].type == "gpu"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: half.gpu.example.com
spec:
  selectors:
    - cel:
        expression: >-
          device.driver == "gpu.example.com" &&
          device.attributes["gpu.example.com"].type == "half"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: fabric.gpu.example.com
spec:
  selectors:
    - cel:
        expression: >-
          device.driver == "gpu.example.com" &&
          device.attributes["gpu.example.com"].type == "channel"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: nic.example.com
spec:
  selectors:
    - cel:
        expression: device.driver == "nic.example.com"
