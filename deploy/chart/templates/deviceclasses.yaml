{{- $version := "v1" -}}
{{- range list "v1beta1" "v1beta2" "v1" -}}
{{- if $.Capabilities.APIVersions.Has (printf "resource.k8s.io/%s" .) }}{{ $version = . }}{{ end -}}
{{- end -}}
{{- if .Values.driver.deviceClasses }}
{{- range include "kubeletkit.drivers" . | fromJsonArray }}
---
apiVersion: resource.k8s.io/{{ $version }}
kind: DeviceClass
metadata:
  name: {{ toJson . }}
  labels: {{- include "kubeletkit.labels" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: {{ printf "device.driver == %q" . | toJson }}
{{- end }}
{{- end }}
