# What a container node needs for claims, CSI volumes and RuntimeClasses if its agent does
# not have a node's own credentials, which need none of this. Replace the subject with the
# agent's identity. A driver's Secrets and tokens take pod-inputs.yaml too.
#
# RBAC cannot limit these to one node's volumes, nor a create to one name. To narrow
# the other rights on csinodes, move them to a rule with the node's name in resourceNames.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vkubelet-volumes
rules:
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [get]
  - apiGroups: [""]
    resources: [persistentvolumeclaims/status]
    verbs: [patch]
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [csinodes]
    verbs: [create, get, update, delete]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [get]
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vkubelet-mock-volumes
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: vkubelet-volumes
subjects:
  - kind: ServiceAccount
    name: vkubelet-mock
    namespace: vkubelet
