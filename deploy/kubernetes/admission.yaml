# The rights of the Admission gate:
#
#   kubectl apply -f deploy/kubernetes/admission.yaml
#
# Whoever writes webhook configurations could read every Secret and block every
# request, and RBAC cannot limit a create to one name. So the policy comes first, and
# confines each subject to a webhook of its own for what is pinned to it.
#
# The group system:nodes holds kubelets too. To narrow the grant, put a User
# system:node:<name> in its place for each node with the gate. A service account must
# be in the namespace vkubelet, and named as its node, for the policy to confine it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vkubelet-admission
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [admissionregistration.k8s.io]
        apiVersions: ["*"]
        resources: [validatingwebhookconfigurations]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: agents
      expression: >-
        "system:nodes" in request.userInfo.groups ||
        request.userInfo.username.startsWith("system:serviceaccount:vkubelet:")
  variables:
    - name: node
      expression: request.userInfo.username.substring(request.userInfo.username.lastIndexOf(":") + 1)
    - name: hooks
      expression: 'request.operation == "DELETE" ? [] : object.?webhooks.orValue([])'
    # Only a service account serves several nodes. Their configuration is named after the first.
    - name: several
      expression: '!("system:nodes" in request.userInfo.groups)'
    - name: suffixes
      expression: 'variables.several ? ["$", "-[0-9]+$"] : ["$"]'
    # The agent's own condition, to the letter.
    - name: pinned
      expression: |-
        '''[request.resource.resource == "pods" ? object.spec :
        object.spec.?jobTemplate.orValue(object).spec.template.spec].exists(pod,
        has(pod.nodeName) ? pod.nodeName.matches("NODES") :
        pod.?nodeSelector[?"kubernetes.io/hostname"].hasValue() ? pod.nodeSelector["kubernetes.io/hostname"].matches("NODES") :
        pod.?nodeSelector[?"virtual-kubelet.io/provider"].hasValue() ? pod.nodeSelector["virtual-kubelet.io/provider"] == "PROVIDER" :
        pod.?affinity.?nodeAffinity.?requiredDuringSchedulingIgnoredDuringExecution.?nodeSelectorTerms.orValue([{}]).all(term,
        term.?matchFields.orValue([]).exists(r, r.operator == "In" && r.values.all(v, v.matches("NODES"))) ||
        term.?matchExpressions.orValue([]).exists(r, r.operator == "In" && r.values.all(v,
        r.key == "kubernetes.io/hostname" && v.matches("NODES") || r.key == "virtual-kubelet.io/provider" && v == "PROVIDER"))))'''
  validations:
    - message: an agent may write only the configuration vkubelet-<its node>
      reason: Forbidden
      expression: >-
        (variables.several ? ["", "-0"] : [""]).exists(suffix,
        (request.operation == "DELETE" ? oldObject : object).metadata.name == "vkubelet-" + variables.node + suffix)
    - message: an agent may have one webhook, at a URL, with failurePolicy Ignore and a timeout of 2 seconds at most
      reason: Forbidden
      expression: >-
        size(variables.hooks) <= 1 && variables.hooks.all(hook,
        has(hook.clientConfig.url) && hook.failurePolicy == "Ignore" && hook.timeoutSeconds <= 2)
    - message: an agent's webhook may see only pods and workloads as they are created or updated
      reason: Forbidden
      expression: >-
        variables.hooks.all(hook, hook.?rules.orValue([]).all(rule,
        rule.operations.all(operation, operation in ["CREATE", "UPDATE"]) &&
        rule.apiGroups.all(group, rule.resources.all(resource, group + "/" + resource in [
        "/pods", "/pods/ephemeralcontainers", "/replicationcontrollers", "batch/cronjobs", "batch/jobs",
        "apps/daemonsets", "apps/deployments", "apps/replicasets", "apps/statefulsets"]))))
    - message: an agent's webhook may see only what is pinned to its node or to one provider; apply the admission.yaml of the agent's release
      reason: Forbidden
      expression: >-
        variables.hooks.all(hook, hook.?matchConditions.orValue([]).exists(condition,
        ["container", "process", "cluster", "slurm", "plugin", "mock"].exists(provider, variables.suffixes.exists(suffix,
        condition.expression == variables.pinned.replace("PROVIDER", provider)
        .replace("NODES", "^" + variables.node.replace(".", "[.]") + suffix)))))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vkubelet-admission
spec:
  policyName: vkubelet-admission
  validationActions: [Deny]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vkubelet-admission
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations]
    verbs: [get, list, watch, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vkubelet-admission
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: vkubelet-admission
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:nodes
  - kind: ServiceAccount
    name: vkubelet-mock
    namespace: vkubelet
