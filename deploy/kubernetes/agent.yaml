# One mock node, served from inside the cluster by an agent and its standby:
#
#   kubectl apply -f deploy/kubernetes/agent.yaml
#
# The rights are those that the mock provider uses, which reads no Secret and
# asks for no token; pod-inputs.yaml adds those of cluster and plugin.
# To rename the node, replace every vkubelet-mock in this file.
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
  name: vkubelet-mock
  namespace: vkubelet
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: vkubelet-mock
rules:
  # RBAC cannot limit a create to one name.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [create]
  - apiGroups: [""]
    resources: [nodes]
    resourceNames: [vkubelet-mock]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [nodes/status]
    resourceNames: [vkubelet-mock]
    verbs: [patch]
  # Nor can it limit these to one node's pods: see docs/security.md.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, delete]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  # To tell whether a refused pod's DaemonSet names this node: see daemonsets.yaml.
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [get]
  # To check the callers of the kubelet API.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vkubelet-mock
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: vkubelet-mock
subjects:
  - kind: ServiceAccount
    name: vkubelet-mock
    namespace: vkubelet
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: vkubelet-mock
  namespace: kube-node-lease
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [vkubelet-mock]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: vkubelet-mock
  namespace: kube-node-lease
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: vkubelet-mock
subjects:
  - kind: ServiceAccount
    name: vkubelet-mock
    namespace: vkubelet
---
# The agents' election.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: vkubelet-mock
  namespace: vkubelet
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [vkubelet-vkubelet-mock]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: vkubelet-mock
  namespace: vkubelet
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: vkubelet-mock
subjects:
  - kind: ServiceAccount
    name: vkubelet-mock
    namespace: vkubelet
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vkubelet-mock
  namespace: vkubelet
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: vkubelet
      app.kubernetes.io/instance: vkubelet-mock
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vkubelet
        app.kubernetes.io/instance: vkubelet-mock
    spec:
      serviceAccountName: vkubelet-mock
      # A Service named vkubelet or kubelet would set variables that the agent reads.
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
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
                    app.kubernetes.io/instance: vkubelet-mock
      # Leave a dead host well before the mock node's own pods are evicted, at 300 seconds.
      tolerations:
        - key: node.kubernetes.io/unreachable
          operator: Exists
          effect: NoExecute
          tolerationSeconds: 60
        - key: node.kubernetes.io/not-ready
          operator: Exists
          effect: NoExecute
          tolerationSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: vkubelet
          # Pin a release's tag in production.
          image: ghcr.io/vkubelet/vkubelet:latest
          env:
            - name: VKUBELET_PROVIDER
              value: mock
            - name: VKUBELET_NODE_NAME
              value: vkubelet-mock
            - name: VKUBELET_LEADER_ELECT
              value: "true"
            - name: VKUBELET_LEADER_NAMESPACE
              value: vkubelet
            - name: VKUBELET_POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            # A folder inside the volume: the agent must own it, and root owns the volume.
            - name: VKUBELET_STATE_DIR
              value: /var/lib/vkubelet/state
            # Probes come to the pod's address, and the default is loopback.
            - name: VKUBELET_METRICS_ADDR
              value: ":10255"
          ports:
            - name: kubelet
              containerPort: 10250
            - name: health
              containerPort: 10255
          # /healthz stays good while the agent waits for the API server or the Node, and a standby is ready.
          # A check may take 5 seconds.
          livenessProbe:
            httpGet:
              path: /healthz
              port: health
            timeoutSeconds: 6
          readinessProbe:
            httpGet:
              path: /readyz
              port: health
            timeoutSeconds: 6
          # Memory grows with the node's pods: raise it for thousands.
          resources:
            requests:
              cpu: 20m
              memory: 64Mi
            limits:
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: state
              mountPath: /var/lib/vkubelet
      volumes:
        - name: state
          emptyDir:
            sizeLimit: 16Mi
