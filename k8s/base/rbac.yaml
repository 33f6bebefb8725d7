apiVersion: v1
kind: ServiceAccount
metadata:
  name: afnplus-launcher
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: afnplus-launcher
rules:
  - apiGroups: [ray.io]
    resources: [rayjobs]
    verbs: [get, list, create, delete]
  # Its own Job says which day is due.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: afnplus-launcher
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: afnplus-launcher}
subjects:
  - {kind: ServiceAccount, name: afnplus-launcher}
