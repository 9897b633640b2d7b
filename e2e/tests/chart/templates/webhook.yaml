{{- $name := printf "webhook.%s.svc" .Release.Namespace }}
{{- $tls := (lookup "v1" "Secret" .Release.Namespace "webhook").data }}
{{- if not $tls }}
{{- $made := genSelfSignedCertWithKey $name nil (list $name) 1 (genPrivateKey "ecdsa") }}
{{- $tls = dict "tls.crt" (b64enc $made.Cert) "tls.key" (b64enc $made.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: webhook
data: {{ toJson $tls }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: webhook
spec:
  replicas: 2
  selector:
    matchLabels: {app: webhook}
  template:
    metadata:
      labels: {app: webhook}
    spec:
      containers:
        - name: webhook
          image: kubeletkit.invalid/host
          imagePullPolicy: Never
          command: [python, -c, {{ .Files.Get "webhook.py" | toJson }}]
          ports:
            - {name: https, containerPort: 8443}
          readinessProbe:
            httpGet: {scheme: HTTPS, port: https}
            periodSeconds: 1
            timeoutSeconds: 30
          volumeMounts:
            - {name: tls, mountPath: /tls}
      volumes:
        - name: tls
          secret: {secretName: webhook}
---
apiVersion: v1
kind: Service
metadata:
  name: webhook
spec:
  selector: {app: webhook}
  ports:
    - {port: 443, targetPort: https}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: webhook
spec:
  minAvailable: 1
  selector:
    matchLabels: {app: webhook}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: widgets
webhooks:
  - name: widgets.example.com
    admissionReviewVersions: [v1]
    sideEffects: None
    timeoutSeconds: 30
    matchConditions:
      - {name: ours, expression: "object.metadata.name == 'widget'"}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [configmaps]}
    clientConfig:
      caBundle: {{ get $tls "tls.crt" }}
      service: {namespace: {{ .Release.Namespace }}, name: webhook}
