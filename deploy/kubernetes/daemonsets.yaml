# Optional. It lets a virtual node see that a DaemonSet which tolerates everything
# names it in a required node affinity, which the DaemonSet's pods do not carry.
# The node then leaves a pod that it refuses not Ready, instead of skipping it.
#
#   kubectl apply -f deploy/kubernetes/daemonsets.yaml
#
# The right goes to every node, kubelets included. To narrow that, replace the group
# with one subject for each virtual node: kind User, name system:node:<name>.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vkubelet-daemonsets
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vkubelet-daemonsets
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: vkubelet-daemonsets
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:nodes
