# What the LoadBalancer gate needs, in the agents' own cluster (Kubernetes 1.30 or later):
#
#   kubectl apply -f deploy/kubernetes/load-balancer.yaml
#
# It is for every node, and the service account of agent.yaml. To narrow it, put the users
# system:node:<name> in the place of the group in the binding. See docs/load-balancer.md.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vkubelet-load-balancer
rules:
  # Every agent may read Services and write events already.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  # The policy below confines this.
  - apiGroups: [""]
    resources: [services/status]
    verbs: [patch]
---
# An address in any Service's status diverts traffic, and a write to the status can change metadata too.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vkubelet-load-balancer
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: ["*"]
        resources: [services/status]
        operations: [UPDATE]
  matchConditions:
    # Name here every user that is given the role.
    - name: agent
      expression: >-
        'system:nodes' in request.userInfo.groups ||
        request.userInfo.username in ['system:serviceaccount:vkubelet:vkubelet-mock']
  variables:
    - name: ours
      expression: oldObject.spec.?loadBalancerClass.orValue('') == 'virtual-kubelet.io/vkubelet'
    - name: finalizers
      expression: >-
        [oldObject, object].map(o, o.metadata.?finalizers.orValue([]).filter(name, name != 'virtual-kubelet.io/load-balancer'))
    - name: conditions
      expression: >-
        [oldObject, object].map(o, o.?status.?conditions.orValue([]).filter(c, c.type != 'virtual-kubelet.io/LoadBalancer'))
    - name: annotations
      expression: "[oldObject, object].map(o, o.metadata.?annotations.orValue({}))"
  validations:
    - message: vkubelet writes only to Services of the class virtual-kubelet.io/vkubelet, but to take its marks off
      reason: Forbidden
      expression: >-
        variables.ours || (
        object.?status.?loadBalancer.?ingress.orValue([]) == oldObject.?status.?loadBalancer.?ingress.orValue([]) &&
        object.?status.?conditions.orValue([]) == variables.conditions[1] &&
        object.metadata.?finalizers.orValue([]) == variables.finalizers[1] &&
        !('virtual-kubelet.io/load-balancer-node' in variables.annotations[1]))
    - message: vkubelet changes only a Service's addresses, and its own condition, finalizer and annotation
      reason: Forbidden
      expression: >-
        variables.finalizers[0] == variables.finalizers[1] && variables.conditions[0] == variables.conditions[1] &&
        object.metadata.?labels.orValue({}) == oldObject.metadata.?labels.orValue({}) &&
        object.metadata.?ownerReferences.orValue([]) == oldObject.metadata.?ownerReferences.orValue([]) &&
        variables.annotations.all(some, some.all(key, key == 'virtual-kubelet.io/load-balancer-node' ||
        variables.annotations.all(other, key in other && other[key] == some[key])))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vkubelet-load-balancer
spec:
  policyName: vkubelet-load-balancer
  validationActions: [Deny]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vkubelet-load-balancer
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: vkubelet-load-balancer
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:nodes
  - kind: ServiceAccount
    name: vkubelet-mock
    namespace: vkubelet
