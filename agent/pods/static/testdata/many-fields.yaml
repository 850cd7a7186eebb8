# Sets most fields that a node acts on, and leaves out their defaults.
apiVersion: v1
kind: Pod
metadata:
  name: many-fields
  labels: {app: web}
  annotations: {Example.com/Note: text}
spec:
  restartPolicy: OnFailure
  activeDeadlineSeconds: 600
  hostname: web
  subdomain: edge
  hostPID: false
  shareProcessNamespace: true
  os: {name: linux}
  nodeSelector: {kubernetes.io/os: linux}
  priorityClassName: system-cluster-critical
  readinessGates: [{conditionType: example.com/ready}]
  hostAliases: [{ip: 192.0.2.7, hostnames: [db.example.com]}]
  dnsPolicy: None
  dnsConfig:
    nameservers: [192.0.2.53, 192.0.2.54, "2001:db8::53"]
    searches: [example.com., _tcp.example.com]
    options: [{name: ndots, value: "2"}]
  securityContext:
    runAsUser: 1000
    runAsGroup: 1000
    fsGroup: 2000
    fsGroupChangePolicy: OnRootMismatch
    supplementalGroups: [3000]
    supplementalGroupsPolicy: Strict
    sysctls: [{name: net/ipv4.ip_local_port_range, value: 1024 65535}]
    seccompProfile: {type: Localhost, localhostProfile: profiles/web.json}
    appArmorProfile: {type: Localhost, localhostProfile: web}
  initContainers:
  - name: prepare
    image: example.com:5000/tools
    resources: {limits: {cpu: 100u}}
  - name: sidecar
    image: proxy:latest@sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
    restartPolicy: Always
    startupProbe: {grpc: {port: 9000}}
    lifecycle: {postStart: {exec: {command: ["true"]}}}
  containers:
  - name: web
    image: web:1.2
    terminationMessagePolicy: FallbackToLogsOnError
    ports:
    - {name: http, containerPort: 80, hostPort: 8080}
    - {containerPort: 53, hostPort: 8080, protocol: UDP}
    env:
    - {name: PLAIN, value: text}
    - {name: IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
    - {name: APP, valueFrom: {fieldRef: {fieldPath: "metadata.labels['app']"}}}
    - {name: CPU, valueFrom: {resourceFieldRef: {resource: limits.cpu, divisor: 1m}}}
    resources:
      requests: {cpu: 0.25}
      limits: {cpu: 1, memory: 64Mi, example.com/widget: 1}
    resizePolicy: [{resourceName: memory, restartPolicy: RestartContainer}]
    livenessProbe:
      httpGet: {port: http, httpHeaders: [{name: Accept, value: text/plain}]}
      initialDelaySeconds: 5
      successThreshold: 1
      terminationGracePeriodSeconds: 3
    readinessProbe: {tcpSocket: {port: 80}, periodSeconds: 2, timeoutSeconds: 2, successThreshold: 2, failureThreshold: 5}
    lifecycle:
      postStart: {httpGet: {port: 80, scheme: HTTPS}}
      preStop: {sleep: {seconds: 5}}
    securityContext:
      runAsUser: 1001
      runAsGroup: 1001
      privileged: false
      allowPrivilegeEscalation: false
      procMount: Default
      seccompProfile: {type: RuntimeDefault}
      appArmorProfile: {type: Unconfined}
    volumeMounts:
    - {name: scratch, mountPath: /tmp, subPath: web}
    - {name: scratch, mountPath: /cache, subPathExpr: $(APP)}
    - {name: host, mountPath: /host, readOnly: true, recursiveReadOnly: IfPossible}
  - name: mounter
    image: tools@sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
    imagePullPolicy: Never
    securityContext: {privileged: true}
    volumeMounts: [{name: host, mountPath: /host, mountPropagation: Bidirectional}]
  volumes:
  - name: scratch
  - {name: memory, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
  - {name: host, hostPath: {path: /srv}}
  - {name: socket, hostPath: {path: /run/web.sock, type: Socket}}
  - name: about
    downwardAPI:
      items:
      - {path: pod/labels, mode: 0400, fieldRef: {apiVersion: v1, fieldPath: metadata.labels}}
      - {path: memory, resourceFieldRef: {containerName: web, resource: requests.memory, divisor: 1Mi}}
  - name: projected
    projected:
      defaultMode: 0440
      sources:
      - downwardAPI: {items: [{path: note, fieldRef: {fieldPath: "metadata.annotations['Example.com/Note']"}}]}
