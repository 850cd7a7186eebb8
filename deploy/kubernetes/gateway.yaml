# The gateway, in the agents' own cluster (Kubernetes 1.30 or later):
#
#   kubectl apply -f deploy/kubernetes/gateway.yaml
#
# Then set VKUBELET_GATEWAY=true on the agents. See docs/gateway.md.
#
# Nodes may port-forward to every pod in this namespace, so put nothing else in it.
apiVersion: v1
kind: Namespace
metadata:
  name: vkubelet-gateway
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: vkubelet-gateway
  namespace: vkubelet-gateway
---
# Whoever writes EndpointSlices can divert any Service, and RBAC cannot tell one slice
# from another. So the policies come before the rights.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vkubelet-gateway-slices
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [discovery.k8s.io]
        apiVersions: ["*"]
        resources: [endpointslices]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: gateway
      expression: request.userInfo.username == 'system:serviceaccount:vkubelet-gateway:vkubelet-gateway'
  variables:
    - name: slices
      expression: "[oldObject, object].filter(slice, slice != null)"
  validations:
    - message: the gateway writes only EndpointSlices that are labelled as managed by gateway.virtual-kubelet.io
      reason: Forbidden
      expression: >-
        variables.slices.all(slice,
        slice.metadata.?labels[?'endpointslice.kubernetes.io/managed-by'].orValue('') == 'gateway.virtual-kubelet.io')
    - message: the gateway writes no EndpointSlice for the Service default/kubernetes
      reason: Forbidden
      expression: >-
        request.namespace != 'default' || variables.slices.all(slice,
        slice.metadata.?name.orValue('') != 'kubernetes' &&
        slice.metadata.?labels[?'kubernetes.io/service-name'].orValue('') != 'kubernetes')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vkubelet-gateway-slices
spec:
  policyName: vkubelet-gateway-slices
  validationActions: [Deny]
---
# A gateway that starts learns from its slices where each port leads, so nobody else may write
# them. They may be deleted, and the garbage collector may change their owners and finalizers.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vkubelet-gateway-slices-reserved
spec:
  failurePolicy: Fail
  matchConstraints:
    # It matches the label on the old object or on the new.
    objectSelector:
      matchLabels:
        endpointslice.kubernetes.io/managed-by: gateway.virtual-kubelet.io
    resourceRules:
      - apiGroups: [discovery.k8s.io]
        apiVersions: ["*"]
        resources: [endpointslices]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: others
      expression: request.userInfo.username != 'system:serviceaccount:vkubelet-gateway:vkubelet-gateway'
  validations:
    - message: only the gateway writes EndpointSlices that are labelled as managed by gateway.virtual-kubelet.io
      reason: Forbidden
      expression: >-
        request.operation == 'UPDATE' &&
        object.?endpoints == oldObject.?endpoints && object.?ports == oldObject.?ports &&
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?annotations == oldObject.metadata.?annotations
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vkubelet-gateway-slices-reserved
spec:
  policyName: vkubelet-gateway-slices-reserved
  validationActions: [Deny]
---
# With externalIPs or another type, even its own Service could divert traffic or open the cluster.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: vkubelet-gateway-service
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: ["*"]
        resources: [services]
        operations: [UPDATE]
  matchConditions:
    - name: gateway
      expression: request.userInfo.username == 'system:serviceaccount:vkubelet-gateway:vkubelet-gateway'
  variables:
    - name: specs
      expression: "[dyn(oldObject.spec), dyn(object.spec)]"
    - name: annotations
      expression: "[oldObject, object].map(o, o.metadata.?annotations.orValue({}))"
  validations:
    - message: the gateway changes only its Service's ports, and the annotation virtual-kubelet.io/gateway
      reason: Forbidden
      expression: >-
        variables.specs.all(some, some.all(key, key == 'ports' ||
        variables.specs.all(other, key in other && other[key] == some[key]))) &&
        variables.annotations.all(some, some.all(key, key == 'virtual-kubelet.io/gateway' ||
        variables.annotations.all(other, key in other && other[key] == some[key]))) &&
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: vkubelet-gateway-service
spec:
  policyName: vkubelet-gateway-service
  validationActions: [Deny]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vkubelet-gateway
rules:
  - apiGroups: [""]
    resources: [namespaces, nodes, pods, services]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vkubelet-gateway
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: vkubelet-gateway
subjects:
  - kind: ServiceAccount
    name: vkubelet-gateway
    namespace: vkubelet-gateway
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: vkubelet-gateway
  namespace: vkubelet-gateway
rules:
  - apiGroups: [""]
    resources: [services]
    resourceNames: [vkubelet-gateway]
    verbs: [get, patch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [vkubelet-gateway]
    verbs: [get, update]
  # RBAC cannot limit a create to one name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: vkubelet-gateway
  namespace: vkubelet-gateway
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: vkubelet-gateway
subjects:
  - kind: ServiceAccount
    name: vkubelet-gateway
    namespace: vkubelet-gateway
---
# How an agent reaches the gateway. A WebSocket needs get, and SPDY needs create.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: vkubelet-gateway-link
  namespace: vkubelet-gateway
rules:
  - apiGroups: [""]
    resources: [pods/portforward]
    verbs: [get, create]
---
# For every node, and the service account of agent.yaml. To narrow it, put the
# users system:node:<name> in the place of the group.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: vkubelet-gateway-link
  namespace: vkubelet-gateway
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: vkubelet-gateway-link
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:nodes
  - kind: ServiceAccount
    name: vkubelet-mock
    namespace: vkubelet
---
# It has no selector: the leading gateway writes its endpoints, and adds a port for each node.
apiVersion: v1
kind: Service
metadata:
  name: vkubelet-gateway
  namespace: vkubelet-gateway
spec:
  ports:
    - name: link
      port: 10270
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vkubelet-gateway
  namespace: vkubelet-gateway
spec:
  # One leads. A second would stand by, and take over within seconds when a host dies.
  replicas: 1
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: vkubelet-gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vkubelet-gateway
    spec:
      serviceAccountName: vkubelet-gateway
      # The Service above would set VKUBELET_GATEWAY_PORT, and several variables for each node.
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        # Never on a node that needs the gateway.
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: virtual-kubelet.io/gateway
                    operator: DoesNotExist
                  - key: type
                    operator: NotIn
                    values: [virtual-kubelet]
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: vkubelet-gateway
      # It keeps nothing on its host, so it leaves a dead one soon.
      tolerations:
        - key: node.kubernetes.io/unreachable
          operator: Exists
          effect: NoExecute
          tolerationSeconds: 10
        - key: node.kubernetes.io/not-ready
          operator: Exists
          effect: NoExecute
          tolerationSeconds: 10
      terminationGracePeriodSeconds: 10
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: gateway
          # Pin a release's tag in production.
          image: ghcr.io/vkubelet/vkubelet:latest
          args: [gateway]
          env:
            - name: VKUBELET_GATEWAY_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: VKUBELET_GATEWAY_POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: VKUBELET_GATEWAY_POD_IPS
              valueFrom:
                fieldRef:
                  fieldPath: status.podIPs
            - name: VKUBELET_GATEWAY_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: GOMEMLIMIT
              value: 1800MiB
          ports:
            - name: link
              containerPort: 10270
            - name: health
              containerPort: 10255
          # /healthz stays good while the API server is away, and a standby is ready.
          livenessProbe:
            httpGet:
              path: /healthz
              port: health
            timeoutSeconds: 6
          readinessProbe:
            httpGet:
              path: /readyz
              port: health
            periodSeconds: 2
            timeoutSeconds: 6
          # The request is for 200 nodes and 2,000 connections. The limit and GOMEMLIMIT are for the worst case, when
          # all 4,000 of VKUBELET_GATEWAY_MAX_CONNECTIONS stall both ways: each then holds 400 KiB in the process, and
          # 512 KiB in its socket. Change the three together.
          resources:
            requests:
              cpu: 50m
              memory: 150Mi
            limits:
              memory: 4Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
