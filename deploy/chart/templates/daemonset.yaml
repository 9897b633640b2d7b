{{- include "kubeletkit.validate" . -}}
{{- $exporter := eq .Values.mode "exporter" -}}
{{- $host := eq .Values.mode "host-devices" -}}
{{- $drivers := include "kubeletkit.drivers" . | fromJsonArray -}}
{{- $folders := include "kubeletkit.folders" . | fromYamlArray -}}
{{- $port := ternary 9402 (int .Values.statusPort) $exporter -}}

{{- $args := list -}}
{{- $annotations := dict -}}
{{- if $port -}}
{{- $annotations = dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString $port) -}}
{{- end -}}
{{- if $exporter -}}
{{- $args = list "resources" "export" "--listen=:9402" -}}
{{- else if $host -}}
{{- $args = list "plugin" "--config=/etc/kubeletkit/config.json" -}}
{{- if .Values.hostDevices.cdi }}{{ $args = append $args "--cdi" }}{{ end -}}
{{- if .Values.hostDevices.dra }}{{ $args = append $args "--dra" }}{{ end -}}
{{- if $port }}{{ $args = append $args (printf "--status-address=%d" $port) }}{{ end -}}
{{- /* Not a ConfigMap: a change rolls out, and a wrong one cannot reach the pods that work. */ -}}
{{- $config := dict "version" 1 "resources" .Values.hostDevices.resources -}}
{{- $_ := set $annotations "kubeletkit.dev/config" (toJson $config) -}}
{{- end -}}

{{- /* Kubernetes refuses allowPrivilegeEscalation: false beside these two. */ -}}
{{- $security := deepCopy (.Values.securityContext | default dict) -}}
{{- $escalates := or $security.privileged (has "CAP_SYS_ADMIN" (dig "capabilities" "add" list $security)) -}}
{{- if not (or $escalates (hasKey $security "allowPrivilegeEscalation")) -}}
{{- $_ := set $security "allowPrivilegeEscalation" false -}}
{{- end -}}

{{- /* A DaemonSet cannot have both, and Helm would keep the default maxSurge. */ -}}
{{- $strategy := deepCopy (.Values.updateStrategy | default dict) -}}
{{- if not (has (dig "rollingUpdate" "maxUnavailable" 0 $strategy | toString) (list "0" "0%")) -}}
{{- $_ := set $strategy.rollingUpdate "maxSurge" 0 -}}
{{- end -}}

apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "kubeletkit.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "kubeletkit.selector" . | nindent 6 }}
  updateStrategy: {{ toJson $strategy }}
  minReadySeconds: {{ int .Values.minReadySeconds }}
  template:
    metadata:
      labels:
        {{- include "kubeletkit.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations: {{ merge (dict) .Values.podAnnotations $annotations | toJson }}
    spec:
      {{- if or $drivers .Values.rbac.extraRules }}
      serviceAccountName: {{ toJson .Release.Name }}
      {{- else }}
      automountServiceAccountToken: false
      {{- end }}
      {{- with dig "priorityClassName" (ternary "" "system-node-critical" $exporter) .Values.AsMap }}
      priorityClassName: {{ toJson . }}
      {{- end }}
      {{- range $key := list "nodeSelector" "affinity" "tolerations" "imagePullSecrets" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      terminationGracePeriodSeconds: {{ int .Values.terminationGracePeriodSeconds }}
      containers:
        - name: {{ include "kubeletkit.program" . }}
          image: {{ required "set image to the image that you built" .Values.image | toJson }}
          imagePullPolicy: {{ toJson .Values.imagePullPolicy }}
          {{- with .Values.command | default (ternary (list "kubeletkit") list (or $exporter $host)) }}
          command: {{ toJson . }}
          {{- end }}
          {{- with concat $args .Values.args }}
          args: {{ toJson . }}
          {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            {{- if $drivers }}
            - name: KUBELET_ROOT
              value: {{ clean .Values.kubelet.root | replace "$" "$$" | toJson }}
            {{- end }}
            {{- if and $port (not $exporter) (not $host) }}
            - {name: STATUS_ADDRESS, value: "{{ $port }}"}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          {{- if $port }}
          ports:
            - {name: metrics, containerPort: {{ $port }}}
          {{- end }}
          {{- range $key := list "readinessProbe" "livenessProbe" }}
          {{- $probe := get $.Values $key | default dict }}
          {{- /* Helm merges the user's handler with the default one, and a probe may have only one. */}}
          {{- if or $probe.exec $probe.tcpSocket $probe.grpc }}
          {{ $key }}: {{ omit $probe "httpGet" | toJson }}
          {{- else if and $probe (or $port (ne (dig "httpGet" "port" "" $probe | toString) "metrics")) }}
          {{ $key }}: {{ toJson $probe }}
          {{- end }}
          {{- end }}
          resources: {{ toJson .Values.resources }}
          securityContext: {{ toJson $security }}
          # The default, /dev/termination-log, would be made in the node's /dev where that is mounted.
          terminationMessagePath: /tmp/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            {{- range $folders }}
            - name: {{ .name }}
              mountPath: {{ .inside | default .host | toJson }}
              {{- if .readOnly }}
              readOnly: true
              {{- end }}
            {{- end }}
            {{- if $host }}
            - {name: config, mountPath: /etc/kubeletkit, readOnly: true}
            {{- end }}
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        {{- range $folders }}
        - name: {{ .name }}
          hostPath: {path: {{ toJson .host }}, type: Directory{{ if .create }}OrCreate{{ end }}}
        {{- end }}
        {{- if $host }}
        - name: config
          downwardAPI:
            items:
              - path: config.json
                fieldRef: {fieldPath: "metadata.annotations['kubeletkit.dev/config']"}
        {{- end }}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
