# Has resources as a whole, and the host's network.
apiVersion: v1
kind: Pod
metadata:
  name: pod-resources
  namespace: kube-system
spec:
  hostNetwork: true
  priorityClassName: system-node-critical
  terminationGracePeriodSeconds: -5
  resources:
    requests: {memory: 128Mi}
    limits: {cpu: 1, memory: 128Mi}
  containers:
  - name: web
    image: web
    ports: [{containerPort: 80}, {containerPort: 443, hostPort: 443}]
    resources: {limits: {cpu: 1, hugepages-2Mi: 4Mi}}
