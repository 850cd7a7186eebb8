# What the cluster provider needs in the REMOTE cluster, the one that runs the pods:
#
#   kubectl --context remote apply -f deploy/kubernetes/remote.yaml
#
# Across the cluster the agent can read nodes, namespaces and pods, and make namespaces.
# All else it can do only in the namespaces that it made. See docs/cluster.md.
apiVersion: v1
kind: Namespace
metadata:
  name: vkubelet
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: vkubelet
  namespace: vkubelet
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vkubelet-remote
rules:
  # Free capacity is what the nodes offer, less what all pods request.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [metrics.k8s.io]
    resources: [pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch, create]
  # The agent gives itself the role below in each of its namespaces. The policy at
  # the end of this file keeps it from doing so in any other.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings]
    verbs: [create]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [vkubelet-remote-namespace]
    verbs: [get, bind]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vkubelet-remote
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: vkubelet-remote
subjects:
  - kind: ServiceAccount
    name: vkubelet
    namespace: vkubelet
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vkubelet-remote-namespace
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, patch, delete]
  - apiGroups: [""]
    resources: [pods/ephemeralcontainers, pods/resize]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # WebSocket uses get, and SPDY create.
  - apiGroups: [""]
    resources: [pods/exec, pods/attach, pods/portforward]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [configmaps, secrets]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vkubelet-remote
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: ["*"]
        resources: [namespaces]
        operations: [CREATE]
      - apiGroups: [rbac.authorization.k8s.io]
        apiVersions: ["*"]
        resources: [rolebindings]
        operations: [CREATE]
  matchConditions:
    # Name here every user that is given the role vkubelet-remote.
    - name: agent
      expression: request.userInfo.username in ['system:serviceaccount:vkubelet:vkubelet']
  validations:
    - message: vkubelet's namespaces are named vk-*, and leave Pod Security to the cluster
      reason: Forbidden
      expression: >-
        request.resource.resource != 'namespaces' ||
        (object.metadata.name.startsWith('vk-') && has(object.metadata.labels) &&
        !object.metadata.labels.exists(key, key.startsWith('pod-security.kubernetes.io/')))
    - message: vkubelet binds roles only to itself, and only in its own namespaces
      reason: Forbidden
      expression: >-
        request.resource.resource != 'rolebindings' ||
        (has(namespaceObject.metadata.labels) && 'virtual-kubelet.io/home-cluster' in namespaceObject.metadata.labels &&
        object.subjects.all(subject, subject.kind == 'User' && subject.name == request.userInfo.username))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vkubelet-remote
spec:
  policyName: vkubelet-remote
  validationActions: [Deny]
