apiVersion: v1
kind: ServiceAccount
metadata:
  name: widget-driver
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: widget-driver
rules:
  - apiGroups: [""]
    resources: [nodes] # The node owns the slices, so that they go when it does.
    verbs: [get]
  - apiGroups: [""]
    resources: [pods] # Optional. An orphaned claim is then kept while a pod may still use it.
    verbs: [list]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: widget-driver
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: widget-driver
subjects:
  - kind: ServiceAccount
    name: widget-driver
    namespace: kube-system
