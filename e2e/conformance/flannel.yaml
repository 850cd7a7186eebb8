# flannel, with the privileges, paths and init containers that its own manifest has.
apiVersion: v1
kind: Namespace
metadata: {name: kube-flannel}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: flannel, namespace: kube-flannel}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flannel}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: flannel}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flannel}
subjects: [{kind: ServiceAccount, name: flannel, namespace: kube-flannel}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: flannel, namespace: kube-flannel}
data:
  net-conf.json: '{"Network": "${CLUSTER_CIDR}", "Backend": {"Type": "vxlan"}}'
  cni-conf.json: |
    {"name": "cbr0", "cniVersion": "0.3.1", "plugins": [
      {"type": "flannel", "delegate": {"hairpinMode": true, "isDefaultGateway": true}},
      {"type": "portmap", "capabilities": {"portMappings": true}}
    ]}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: flannel, namespace: kube-flannel}
spec:
  selector: {matchLabels: {app: flannel}}
  template:
    metadata: {labels: {app: flannel}}
    spec:
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: [{operator: Exists, effect: NoSchedule}]
      priorityClassName: system-node-critical
      serviceAccountName: flannel
      hostNetwork: true
      initContainers:
        - name: install-plugin
          image: ${REGISTRY}/flannel-cni-plugin:local
          command: [cp, -f, /flannel, /opt/cni/bin/flannel]
          volumeMounts: [{name: plugins, mountPath: /opt/cni/bin}]
        - name: install-config
          image: ${REGISTRY}/flannel:local
          command: [cp, -f, /etc/kube-flannel/cni-conf.json, /etc/cni/net.d/10-flannel.conflist]
          volumeMounts:
            - {name: networks, mountPath: /etc/cni/net.d}
            - {name: config, mountPath: /etc/kube-flannel/}
      containers:
        - name: flannel
          image: ${REGISTRY}/flannel:local
          command: [/opt/bin/flanneld, --ip-masq, --kube-subnet-mgr, --healthz-port=8081]
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          ports: [{name: health, containerPort: 8081}]
          readinessProbe: {httpGet: {path: /readyz, port: health}, periodSeconds: 2}
          resources: {requests: {cpu: 100m, memory: 50Mi}}
          securityContext: {capabilities: {add: [NET_ADMIN, NET_RAW]}}
          volumeMounts:
            - {name: run, mountPath: /run/flannel}
            - {name: config, mountPath: /etc/kube-flannel/}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
      volumes:
        - {name: config, configMap: {name: flannel}}
        - {name: plugins, hostPath: {path: /opt/cni/bin}}
        - {name: networks, hostPath: {path: /etc/cni/net.d}}
        - {name: run, hostPath: {path: /run/flannel}}
        - {name: xtables-lock, hostPath: {path: /run/xtables.lock, type: FileOrCreate}}
