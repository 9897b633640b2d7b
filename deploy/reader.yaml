# What `kubeletkit explain` and `kubeletkit resources --kubeconfig` need. It only reads, and it is
# given to the group kubeletkit-readers: put your own subjects in the two bindings.
#
# It leaves out nodes/proxy on purpose. A kubelet takes a WebSocket's GET for `get`, so that
# permission is enough to run commands in every container of the node.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubeletkit-reader
rules:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  - apiGroups: [resource.k8s.io]
    resources:
      - deviceclasses
      - devicetaintrules
      - resourceclaims
      - resourceclaimtemplates
      - resourceslices
    verbs: [get, list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kubeletkit-reader
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kubeletkit-reader
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: kubeletkit-readers
---
# Apply these two in the exporter's namespace. They allow a GET to any port of any pod there, so
# give the exporter a namespace of its own.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kubeletkit-reader
rules:
  - apiGroups: [""]
    resources: [pods/proxy]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kubeletkit-reader
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: kubeletkit-reader
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: kubeletkit-readers
