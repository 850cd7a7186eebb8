# What the LoadBalancer gate of a cluster node needs in the REMOTE cluster, besides remote.yaml:
#
#   kubectl --context remote apply -f deploy/kubernetes/remote-load-balancer.yaml
#
# The agent can read all Services, and write those in the namespaces that it made. A load
# balancer may cost money: a ResourceQuota on services.loadbalancers there bounds them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vkubelet-remote-load-balancer
rules:
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch]
  # The policy of remote.yaml confines where it binds the role below.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [vkubelet-remote-load-balancer-namespace]
    verbs: [get, bind]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vkubelet-remote-load-balancer-namespace
rules:
  - apiGroups: [""]
    resources: [services]
    verbs: [create, update, delete]
---
# From any namespace, externalIPs can divert the whole cluster's traffic to an address.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vkubelet-remote-load-balancer
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: ["*"]
        resources: [services]
        operations: [CREATE, UPDATE]
  matchConditions:
    # Name here every user that is given the role vkubelet-remote-load-balancer.
    - name: agent
      expression: request.userInfo.username in ['system:serviceaccount:vkubelet:vkubelet']
  validations:
    - message: vkubelet's Services are of type LoadBalancer, and have no externalIPs
      reason: Forbidden
      # The exception is for the relay of remote-gateway.yaml.
      expression: >-
        !has(object.spec.externalIPs) && (object.spec.type == 'LoadBalancer' ||
        object.spec.type == 'ClusterIP' && has(namespaceObject.metadata.annotations) &&
        namespaceObject.metadata.annotations.exists(key, key == 'virtual-kubelet.io/home-namespace' && namespaceObject.metadata.annotations[key] == '_relay'))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vkubelet-remote-load-balancer
spec:
  policyName: vkubelet-remote-load-balancer
  validationActions: [Deny]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vkubelet-remote-load-balancer
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: vkubelet-remote-load-balancer
subjects:
  - kind: ServiceAccount
    name: vkubelet
    namespace: vkubelet
