# What a cluster node with VKUBELET_GATEWAY=true needs in the REMOTE cluster, besides remote.yaml:
#
#   kubectl --context remote apply -f deploy/kubernetes/remote-gateway.yaml
#
# The agent can keep a relay and ClusterIP Services in a namespace that it made for them.
# If the cluster has an older remote-load-balancer.yaml, apply that again too: it refuses those Services.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vkubelet-remote-gateway
rules:
  # The policies of remote.yaml and of this file confine where it binds the role below.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [vkubelet-remote-gateway-namespace]
    verbs: [get, bind]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vkubelet-remote-gateway-namespace
rules:
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, update, delete]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vkubelet-remote-gateway
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: ["*"]
        resources: [services]
        operations: [CREATE, UPDATE]
      - apiGroups: [apps]
        apiVersions: ["*"]
        resources: [deployments]
        operations: [CREATE, UPDATE]
      - apiGroups: [rbac.authorization.k8s.io]
        apiVersions: ["*"]
        resources: [rolebindings]
        operations: [CREATE]
  matchConditions:
    # Name here every user that is given the role vkubelet-remote-gateway.
    - name: agent
      expression: request.userInfo.username in ['system:serviceaccount:vkubelet:vkubelet']
  variables:
    - name: inRelayNamespace
      expression: >-
        has(namespaceObject.metadata.annotations) && 'virtual-kubelet.io/home-namespace' in namespaceObject.metadata.annotations &&
        namespaceObject.metadata.annotations['virtual-kubelet.io/home-namespace'] == '_relay'
    - name: pod
      expression: object.spec.template.spec
  validations:
    - message: vkubelet binds the relay's role only in a relay's namespace
      reason: Forbidden
      expression: >-
        request.resource.resource != 'rolebindings' || object.roleRef.name != 'vkubelet-remote-gateway-namespace' ||
        variables.inRelayNamespace
    # From any namespace, externalIPs can divert the whole cluster's traffic to an address.
    - message: the Services of vkubelet's relay are of type ClusterIP, and have no externalIPs
      reason: Forbidden
      expression: >-
        request.resource.resource != 'services' || !variables.inRelayNamespace ||
        (object.spec.type == 'ClusterIP' && !has(object.spec.externalIPs))
    # A controller makes a Deployment's pods, so rules that name the agent's account do not see them.
    - message: vkubelet's only Deployment is the relay, one unprivileged container with no token, volume or host access
      reason: Forbidden
      expression: >-
        request.resource.resource != 'deployments' || (
        object.metadata.name == 'relay' && object.spec.replicas <= 2 &&
        !has(variables.pod.serviceAccountName) && !variables.pod.?automountServiceAccountToken.orValue(true) &&
        !has(variables.pod.volumes) && !has(variables.pod.initContainers) && !has(variables.pod.resourceClaims) &&
        !has(variables.pod.nodeName) && !has(variables.pod.priorityClassName) && !has(variables.pod.runtimeClassName) &&
        !has(variables.pod.hostNetwork) && !has(variables.pod.hostPID) && !has(variables.pod.hostIPC) &&
        variables.pod.?securityContext.?runAsNonRoot.orValue(false) &&
        variables.pod.?securityContext.?seccompProfile.?type.orValue('') == 'RuntimeDefault' &&
        variables.pod.securityContext.all(field, field in ['runAsNonRoot', 'runAsUser', 'runAsGroup', 'seccompProfile']) &&
        size(variables.pod.containers) == 1 && variables.pod.containers.all(c,
        !has(c.ports) && has(c.securityContext) && !c.securityContext.?allowPrivilegeEscalation.orValue(true) &&
        c.securityContext.all(field, field in ['allowPrivilegeEscalation', 'readOnlyRootFilesystem', 'capabilities']) &&
        c.securityContext.?capabilities.?drop.orValue([]) == ['ALL'] && !has(c.securityContext.capabilities.add)))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vkubelet-remote-gateway
spec:
  policyName: vkubelet-remote-gateway
  validationActions: [Deny]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vkubelet-remote-gateway
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: vkubelet-remote-gateway
subjects:
  - kind: ServiceAccount
    name: vkubelet
    namespace: vkubelet
