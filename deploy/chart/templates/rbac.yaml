{{- $drivers := include "kubeletkit.drivers" . | fromJsonArray -}}
{{- $role := printf "kubeletkit:%s:%s" .Release.Namespace .Release.Name | toJson -}}
{{- if or $drivers .Values.rbac.extraRules -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "kubeletkit.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  labels: {{- include "kubeletkit.labels" . | nindent 4 }}
rules:
  {{- if $drivers }}
  - apiGroups: [""]
    resources: [nodes] # The node owns the slices, so that they go when it does.
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
  {{- if .Values.driver.listPods }}
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  {{- end }}
  {{- end }}
  {{- if .Values.driver.deviceStatus }}
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/status]
    verbs: [patch, update]
  # From 1.36: only these drivers' devices, in claims that are allocated to the pod's node.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/driver]
    resourceNames: {{ toJson $drivers }}
    verbs: ["associated-node:patch", "associated-node:update"]
  {{- end }}
  {{- range .Values.rbac.extraRules }}
  - {{ toJson . }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role }}
  labels: {{- include "kubeletkit.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $role }}
subjects:
  - kind: ServiceAccount
    name: {{ toJson .Release.Name }}
    namespace: {{ toJson .Release.Namespace }}
{{- end }}
