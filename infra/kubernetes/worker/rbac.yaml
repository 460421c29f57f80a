apiVersion: v1
kind: ServiceAccount
metadata:
  name: shardmill-worker
---
# Flow runs. It has no rights in the cluster; the cloud's role for the bucket is tied to it.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: shardmill-job
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: shardmill-worker
rules:
  # To start and cancel runs, and to notice those that crash.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, delete, get, list, watch]
  # To say why a run is pending, or why it crashed.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: shardmill-worker
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: shardmill-worker}
subjects:
  - {kind: ServiceAccount, name: shardmill-worker}
