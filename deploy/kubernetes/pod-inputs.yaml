# What the service account of agent.yaml needs besides, for the cluster and plugin
# providers. RBAC cannot limit these to one node's pods, so they reach every Secret
# and every service account in the cluster. With VKUBELET_NAMESPACE, bind the role
# in that namespace alone, through a RoleBinding.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vkubelet-pod-inputs
rules:
  - apiGroups: [""]
    resources: [configmaps, secrets]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vkubelet-mock-pod-inputs
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: vkubelet-pod-inputs
subjects:
  - kind: ServiceAccount
    name: vkubelet-mock
    namespace: vkubelet
