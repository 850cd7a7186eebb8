# The rights of the Routes gate, which reads every Node's pod CIDRs and addresses:
#
#   kubectl apply -f deploy/kubernetes/routes.yaml
#
# They go to every node, kubelets included. To narrow that, replace the group with
# one subject for each node that has the gate on: kind User, name system:node:<name>.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vkubelet-routes
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vkubelet-routes
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: vkubelet-routes
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:nodes
