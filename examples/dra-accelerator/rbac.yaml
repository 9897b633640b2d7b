# A namespace of their own, since the fabric may change any ConfigMap in it.
apiVersion: v1
kind: Namespace
metadata:
  name: accelerator
  labels:
    pod-security.kubernetes.io/enforce: privileged # The drivers mount the kubelet's folders.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: accelerator-driver
  namespace: accelerator
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: accelerator-driver
rules:
  - apiGroups: [""]
    resources: [nodes] # The node owns the slices, so that they go when it does.
    verbs: [get]
  - apiGroups: [""]
    resources: [pods] # Optional. An orphaned claim is then kept while a pod may still use it.
    verbs: [list]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/status]
    verbs: [patch, update]
  # From 1.36: the status of these drivers' devices, in claims that are allocated to the pod's node.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/driver]
    resourceNames: [gpu.example.com, nic.example.com]
    verbs: ["associated-node:patch", "associated-node:update"]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: accelerator-driver
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: accelerator-driver
subjects:
  - kind: ServiceAccount
    name: accelerator-driver
    namespace: accelerator
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: accelerator-fabric
  namespace: accelerator
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: accelerator-fabric
rules:
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get, list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/status]
    verbs: [patch, update]
  # From 1.36: a channel belongs to no node.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/driver]
    resourceNames: [gpu.example.com]
    verbs: ["arbitrary-node:patch", "arbitrary-node:update"]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: accelerator-fabric
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: accelerator-fabric
subjects:
  - kind: ServiceAccount
    name: accelerator-fabric
    namespace: accelerator
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: accelerator-fabric
  namespace: accelerator
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases] # One copy writes at a time.
    verbs: [get, list, watch, create, update]
  - apiGroups: [""]
    resources: [configmaps] # The records of what is attached.
    verbs: [get, list, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: accelerator-fabric
  namespace: accelerator
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: accelerator-fabric
subjects:
  - kind: ServiceAccount
    name: accelerator-fabric
    namespace: accelerator
