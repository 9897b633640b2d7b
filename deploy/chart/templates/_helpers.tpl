{{/* Every value goes through toJson or toYaml, so that a user's text is never read as YAML. */}}

{{/*
What runs. It is part of the selector, which cannot change: an upgrade from a plugin to a driver is
refused, since the two would give out the same devices during the rollout.
*/}}
{{- define "kubeletkit.program" -}}
{{- if eq .Values.mode "host-devices" -}}
{{ ternary "host-driver" "host-plugin" .Values.hostDevices.dra }}
{{- else -}}
{{ .Values.mode }}
{{- end -}}
{{- end }}

{{/* `kubeletkit resources` finds the exporter by the first of these. */}}
{{- define "kubeletkit.selector" -}}
app.kubernetes.io/name: kubeletkit-{{ include "kubeletkit.program" . }}
app.kubernetes.io/instance: {{ toJson .Release.Name }}
{{- end }}

{{- define "kubeletkit.labels" -}}
{{ include "kubeletkit.selector" . }}
app.kubernetes.io/managed-by: {{ toJson .Release.Service }}
{{- end }}

{{- define "kubeletkit.metadata" -}}
name: {{ toJson .Release.Name }}
namespace: {{ toJson .Release.Namespace }}
labels: {{- include "kubeletkit.labels" . | nindent 2 }}
{{- end }}

{{/* The DRA drivers' names, as a JSON list. example.com/serial is served by serial.example.com. */}}
{{- define "kubeletkit.drivers" -}}
{{- $names := .Values.driver.names -}}
{{- if .Values.hostDevices.dra -}}
{{- range .Values.hostDevices.resources -}}
{{- $kind := regexReplaceAll "[^a-z0-9]+" (base .name | lower) "-" | trimAll "-" -}}
{{- $names = append $names (printf "%s.%s" $kind (dir .name)) -}}
{{- end -}}
{{- end -}}
{{ toJson $names }}
{{- end }}

{{/* The node's folders that the program needs, as a YAML list. */}}
{{- define "kubeletkit.folders" -}}
{{- $kubelet := .Values.kubelet -}}
{{- $drivers := include "kubeletkit.drivers" . | fromJsonArray -}}
{{- if eq .Values.mode "exporter" }}
# The folder, not the socket: a kubelet that restarts makes a new one.
- name: pod-resources
  host: {{ printf "%s/pod-resources" $kubelet.root | clean | toJson }}
  inside: /var/lib/kubelet/pod-resources
  readOnly: true
# For the NUMA node and the core of each CPU.
- {name: topology, host: /sys/devices/system, readOnly: true}
{{- else if $drivers }}
# At the node's own paths, since a driver tells the kubelet where its socket is.
- {name: registry, host: {{ printf "%s/plugins_registry" $kubelet.root | clean | toJson }}}
{{- range $index, $name := $drivers }}
- name: driver-{{ $index }}
  host: {{ printf "%s/plugins/%s" $kubelet.root $name | clean | toJson }}
  create: true
{{- end }}
{{- else }}
- name: device-plugins
  host: {{ toJson $kubelet.devicePlugins }}
  inside: /var/lib/kubelet/device-plugins
{{- end }}
{{- if or $drivers .Values.hostDevices.cdi }}
- {name: cdi, host: {{ toJson $kubelet.cdi }}, inside: /var/run/cdi, create: true}
{{- end }}
{{- if eq .Values.mode "host-devices" }}
- {name: dev, host: /dev}
{{- end }}
{{- end }}

{{/* Refuses a mode that lacks its values, and values that the mode would ignore. */}}
{{- define "kubeletkit.validate" -}}
{{- $host := .Values.hostDevices -}}
{{- $driver := .Values.driver -}}
{{- if eq .Values.mode "host-devices" -}}
{{- if not $host.resources }}{{ fail "mode host-devices needs hostDevices.resources" }}{{ end -}}
{{- else if or $host.resources $host.cdi $host.dra -}}
{{- fail (printf "hostDevices goes with mode host-devices, not %s" .Values.mode) -}}
{{- end -}}
{{- if eq .Values.mode "dra-driver" -}}
{{- if not $driver.names }}{{ fail "mode dra-driver needs driver.names" }}{{ end -}}
{{- else if or $driver.names $driver.deviceStatus -}}
{{- fail (printf "driver.names and driver.deviceStatus go with mode dra-driver, not %s" .Values.mode) -}}
{{- end -}}
{{- range $key, $_ := include "kubeletkit.labels" . | fromYaml -}}
{{- if hasKey $.Values.podLabels $key }}{{ fail (printf "podLabels: the chart sets %s" $key) }}{{ end -}}
{{- end -}}
{{- end }}
