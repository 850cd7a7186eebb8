# Each alert fires for a sick instance, and stays quiet for one that only looks it.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: an agent that is down, but not one that restarts
    interval: 1m
    input_series:
      - series: 'up{job="vkubelet", instance="sick"}'
        values: 1 0x20
      - series: 'up{job="vkubelet", instance="restarts"}'
        values: 1 1 1 0 0 1x20
      - series: 'up{job="other", instance="other"}'
        values: 0x20
    alert_rule_test:
      - {alertname: VkubeletDown, eval_time: 3m}
      - alertname: VkubeletDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: vkubelet, instance: sick}
            exp_annotations:
              summary: sick does not answer.
              description: Its pods are evicted after about five minutes. On the host, run systemctl status vkubelet.
      - {alertname: VkubeletNotScraped, eval_time: 15m}

  - name: no targets
    interval: 1m
    input_series:
      - series: 'up{job="other", instance="other"}'
        values: 1x20
    alert_rule_test:
      - {alertname: VkubeletNotScraped, eval_time: 9m}
      - alertname: VkubeletNotScraped
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: vkubelet}
            exp_annotations:
              summary: The job vkubelet has no targets.
              description: Check the job's name and its service discovery.

  - name: a node that is not Ready, and an agent that never finishes starting
    interval: 1m
    input_series:
      - series: 'vkubelet_node_ready{job="vkubelet", instance="sick"}'
        values: 0x10
      - series: 'up{job="vkubelet", instance="waiting"}'
        values: 1x10
      - series: 'up{job="vkubelet", instance="well"}'
        values: 1x10
      - series: 'vkubelet_node_ready{job="vkubelet", instance="well"}'
        values: _ 0 1x10
      - series: 'up{job="vkubelet", instance="standby"}'
        values: 1x10
      - series: 'vkubelet_leader{job="vkubelet", instance="standby", node="burst"}'
        values: 0x10
    alert_rule_test:
      - {alertname: VkubeletNodeNotReady, eval_time: 2m}
      - alertname: VkubeletNodeNotReady
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: vkubelet, instance: sick}
            exp_annotations:
              summary: The node of sick is not Ready.
              description: /readyz?verbose names the failing check, and vkubelet doctor gives the fix.
          - exp_labels: {severity: critical, job: vkubelet, instance: waiting}
            exp_annotations:
              summary: The node of waiting is not Ready.
              description: /readyz?verbose names the failing check, and vkubelet doctor gives the fix.

  - name: an election that nobody wins
    interval: 1m
    input_series:
      - series: 'vkubelet_leader{instance="a", node="sick"}'
        values: 0x5
      - series: 'vkubelet_leader{instance="b", node="well"}'
        values: 0x5
      - series: 'vkubelet_leader{instance="c", node="well"}'
        values: 1x5
    alert_rule_test:
      - alertname: VkubeletNoLeader
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, node: sick}
            exp_annotations:
              summary: Every agent of sick is standing by.
              description: /readyz?verbose says why they cannot take the Lease.

  - name: a fault of the node's own, and one of a peer
    interval: 1m
    input_series:
      - series: 'vkubelet_network_available{instance="sick"}'
        values: 0x10
      - series: 'vkubelet_routes{instance="sick", state="unrouted"}'
        values: 2x10
      - series: 'vkubelet_network_available{instance="neighbour"}'
        values: 1x10
      - series: 'vkubelet_routes{instance="neighbour", state="unrouted"}'
        values: 1x10
      - series: 'vkubelet_network_available{instance="well"}'
        values: 1x10
      - series: 'vkubelet_routes{instance="well", state="unrouted"}'
        values: 0x10
      - series: 'vkubelet_routes{instance="well", state="routed"}'
        values: 2x10
    alert_rule_test:
      - alertname: VkubeletPodRoutesBroken
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: sick}
            exp_annotations:
              summary: The pods of sick are cut off from those of other nodes.
              description: The Node's NetworkUnavailable condition has the cause, and vkubelet doctor gives the fix.
          - exp_labels: {severity: warning, instance: neighbour}
            exp_annotations:
              summary: The pods of neighbour are cut off from those of other nodes.
              description: The Node's NetworkUnavailable condition has the cause, and vkubelet doctor gives the fix.

  - name: a stale heartbeat
    interval: 1m
    input_series:
      - series: 'vkubelet_heartbeat_age_seconds{instance="sick"}'
        values: 5+60x5
      - series: 'vkubelet_heartbeat_age_seconds{instance="blip"}'
        values: 5 9 45 5 9
    alert_rule_test:
      - {alertname: VkubeletHeartbeatStale, eval_time: 1m}
      - alertname: VkubeletHeartbeatStale
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, instance: sick}
            exp_annotations:
              summary: The heartbeats of sick do not reach the API server.
              description: Run vkubelet doctor on the host.

  - name: certificates of an hour, one renewed at the last moment
    interval: 1m
    input_series:
      - series: 'vkubelet_certificate_expiry_timestamp_seconds{instance="sick", certificate="client"}'
        values: 3600x70
      - series: 'vkubelet_certificate_expiry_timestamp_seconds{instance="renewed", certificate="client"}'
        values: 3600x54 6840x20
    alert_rule_test:
      - {alertname: VkubeletCertificateExpiring, eval_time: 54m}
      - alertname: VkubeletCertificateExpiring
        eval_time: 56m
        exp_alerts:
          - exp_labels: {severity: warning, instance: sick, certificate: client}
            exp_annotations:
              summary: The client certificate of sick expires in 4m 0s.
              description: Look for a pending request with kubectl get csr, or replace the certificate if you supplied it.
      - {alertname: VkubeletCertificateExpired, eval_time: 59m}
      - alertname: VkubeletCertificateExpired
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: critical, instance: sick, certificate: client}
            exp_annotations:
              summary: The client certificate of sick has expired.
              description: Run vkubelet doctor on the host.

  - name: certificates of a day
    interval: 5m
    input_series:
      - series: 'vkubelet_certificate_expiry_timestamp_seconds{instance="sick", certificate="client"}'
        values: 86400x300
      - series: 'vkubelet_certificate_expiry_timestamp_seconds{instance="renewed", certificate="client"}'
        values: 86400x259 164160x40
    alert_rule_test:
      - {alertname: VkubeletCertificateExpiring, eval_time: 21h35m}
      - alertname: VkubeletCertificateExpiring
        eval_time: 23h
        exp_alerts:
          - exp_labels: {severity: warning, instance: sick, certificate: client}
            exp_annotations:
              summary: The client certificate of sick expires in 1h 0m 0s.
              description: Look for a pending request with kubectl get csr, or replace the certificate if you supplied it.

  - name: certificates of a week
    interval: 5m
    input_series:
      - series: 'vkubelet_certificate_expiry_timestamp_seconds{instance="sick", certificate="client"}'
        values: 604800x2016
      - series: 'vkubelet_certificate_expiry_timestamp_seconds{instance="renewed", certificate="client"}'
        values: 604800x1814 1149120x200
    alert_rule_test:
      - {alertname: VkubeletCertificateExpiring, eval_time: 6d7h}
      - alertname: VkubeletCertificateExpiring
        eval_time: 6d13h
        exp_alerts:
          - exp_labels: {severity: warning, instance: sick, certificate: client}
            exp_annotations:
              summary: The client certificate of sick expires in 11h 0m 0s.
              description: Look for a pending request with kubectl get csr, or replace the certificate if you supplied it.

  - name: a long-lived certificate with 17 days left at first sight
    interval: 5m
    input_series:
      - series: 'vkubelet_certificate_expiry_timestamp_seconds{instance="sick", certificate="client"}'
        values: 1468800x4400
      - series: 'vkubelet_certificate_expiry_timestamp_seconds{instance="well", certificate="client"}'
        values: 31536000x4400
    alert_rule_test:
      - {alertname: VkubeletCertificateExpiring, eval_time: 14d}
      - alertname: VkubeletCertificateExpiring
        eval_time: 14d1h
        exp_alerts:
          - exp_labels: {severity: warning, instance: sick, certificate: client}
            exp_annotations:
              summary: The client certificate of sick expires in 2d 23h 0m 0s.
              description: Look for a pending request with kubectl get csr, or replace the certificate if you supplied it.

  - name: errors that go on, but not one burst
    interval: 1m
    input_series:
      - series: 'vkubelet_provider_errors_total{instance="sick", operation="sync"}'
        values: 0+1x30
      - series: 'vkubelet_provider_errors_total{instance="burst", operation="sync"}'
        values: 0 500x30
      - series: 'vkubelet_api_errors_total{instance="sick", code="403"}'
        values: 0+2x30
      - series: 'vkubelet_api_errors_total{instance="sick", code="500"}'
        values: 0+2x30
      - series: 'vkubelet_api_errors_total{instance="burst", code="500"}'
        values: 0 500x30
      - series: 'vkubelet_api_errors_total{instance="ordinary", code="404"}'
        values: 0+60x30
      - series: 'vkubelet_api_errors_total{instance="ordinary", code="409"}'
        values: 0+60x30
      - series: 'vkubelet_unhandled_errors_total{instance="sick"}'
        values: 0+1x30
      - series: 'vkubelet_unhandled_errors_total{instance="burst"}'
        values: 0 500x30
    alert_rule_test:
      - alertname: VkubeletProviderErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: sick, operation: sync}
            exp_annotations:
              summary: The provider of sick keeps failing to sync.
              description: The agent's log names the pods and the cause.
      - alertname: VkubeletAPIErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: sick}
            exp_annotations:
              summary: Requests of sick to the API server keep failing.
              description: vkubelet_api_errors_total has the status codes, and vkubelet doctor checks each permission.
      - alertname: VkubeletUnhandledErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: sick}
            exp_annotations:
              summary: The Kubernetes libraries in sick keep reporting errors.
              description: They are in the agent's log. A watch that keeps failing is the usual cause.

  - name: a backlog, but not one that drains
    interval: 1m
    input_series:
      - series: 'vkubelet_queue_depth{instance="sick", queue="status"}'
        values: 50x20
      - series: 'vkubelet_queue_depth{instance="drains", queue="status"}'
        values: 500-100x5 0x20
    alert_rule_test:
      - {alertname: VkubeletQueueBacklog, eval_time: 4m}
      - alertname: VkubeletQueueBacklog
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: sick, queue: status}
            exp_annotations:
              summary: The status queue of sick does not drain.
              description: Look for provider or API errors first, then at VKUBELET_POD_SYNC_WORKERS and VKUBELET_KUBE_QPS.

  - name: slow starts
    interval: 1m
    input_series:
      - series: 'vkubelet_pod_start_duration_seconds_bucket{instance="sick", le="30"}'
        values: 0+1x60
      - series: 'vkubelet_pod_start_duration_seconds_bucket{instance="sick", le="60"}'
        values: 0+2x60
      - series: 'vkubelet_pod_start_duration_seconds_bucket{instance="sick", le="+Inf"}'
        values: 0+2x60
      - series: 'vkubelet_pod_start_duration_seconds_count{instance="sick"}'
        values: 0+2x60
      - series: 'vkubelet_pod_start_duration_seconds_bucket{instance="well", le="30"}'
        values: 0+19x60
      - series: 'vkubelet_pod_start_duration_seconds_bucket{instance="well", le="60"}'
        values: 0+20x60
      - series: 'vkubelet_pod_start_duration_seconds_bucket{instance="well", le="+Inf"}'
        values: 0+20x60
      - series: 'vkubelet_pod_start_duration_seconds_count{instance="well"}'
        values: 0+20x60
      - series: 'vkubelet_pod_start_duration_seconds_bucket{instance="one-large-image", le="30"}'
        values: 0x60
      - series: 'vkubelet_pod_start_duration_seconds_bucket{instance="one-large-image", le="60"}'
        values: 0 1x60
      - series: 'vkubelet_pod_start_duration_seconds_bucket{instance="one-large-image", le="+Inf"}'
        values: 0 1x60
      - series: 'vkubelet_pod_start_duration_seconds_count{instance="one-large-image"}'
        values: 0 1x60
    alert_rule_test:
      - {alertname: VkubeletSlowPodStarts, eval_time: 10m}
      - alertname: VkubeletSlowPodStarts
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: sick}
            exp_annotations:
              summary: Over a tenth of the pods on sick take more than 30 seconds to start.
              description: A pod's events or its trace show which step takes the time.

  - name: agents that want a gateway that has never run
    interval: 1m
    input_series:
      - series: 'vkubelet_gateway_linked{instance="shop", node="shop"}'
        values: 0x10
    alert_rule_test:
      - {alertname: VkubeletGatewayAway, eval_time: 1m}
      - alertname: VkubeletGatewayAway
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No gateway is serving, and nodes need one.
              description: Their logs, exec and Services are down. Run kubectl -n vkubelet-gateway get pods, and read the log.
      - {alertname: VkubeletGatewayLinkDown, eval_time: 10m}

  - name: a gateway that restarts, and later is gone, with no agent scraped
    interval: 1m
    input_series:
      - series: 'vkubelet_gateway_leader{instance="gateway"}'
        values: 1 0 1 1 1 stale
      - series: 'vkubelet_gateway_nodes{instance="gateway", linked="true"}'
        values: 3 stale 3 3 3 stale
    alert_rule_test:
      - {alertname: VkubeletGatewayAway, eval_time: 3m}
      - alertname: VkubeletGatewayAway
        eval_time: 3h
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No gateway is serving, and nodes need one.
              description: Their logs, exec and Services are down. Run kubectl -n vkubelet-gateway get pods, and read the log.

  - name: a gateway that is removed, and that no node used
    interval: 1m
    input_series:
      - series: 'vkubelet_gateway_leader{instance="gateway"}'
        values: 1 1 stale
      - series: 'vkubelet_gateway_nodes{instance="gateway", linked="true"}'
        values: 0 0 stale
    alert_rule_test:
      - {alertname: VkubeletGatewayAway, eval_time: 10m}

  - name: one link that is down, with the gateway not scraped
    interval: 1m
    input_series:
      - series: 'vkubelet_gateway_linked{instance="sick", node="shop"}'
        values: 0x10
      - series: 'vkubelet_gateway_linked{instance="well", node="burst"}'
        values: 1x10
      - series: 'vkubelet_gateway_linked{instance="restarts", node="lab"}'
        values: 0 0 1x10
    alert_rule_test:
      - {alertname: VkubeletGatewayAway, eval_time: 10m}
      - {alertname: VkubeletGatewayLinkDown, eval_time: 4m}
      - alertname: VkubeletGatewayLinkDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: sick, node: shop}
            exp_annotations:
              summary: shop has no link to the gateway.
              description: The gateway's log names the nodes that it lost, and vkubelet doctor on each gives the fix.

  - name: links that are down, with no agent scraped
    interval: 1m
    input_series:
      - series: 'vkubelet_gateway_leader{instance="gateway"}'
        values: 1x20
      - series: 'vkubelet_gateway_nodes{instance="gateway", linked="false"}'
        values: 0x5 2x15
    alert_rule_test:
      - {alertname: VkubeletGatewayLinkDown, eval_time: 10m}
      - alertname: VkubeletGatewayLinkDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: gateway, linked: "false"}
            exp_annotations:
              summary: "Nodes with no link to the gateway: 2."
              description: The gateway's log names the nodes that it lost, and vkubelet doctor on each gives the fix.

  - name: a gateway at its limits, but not one burst
    interval: 1m
    input_series:
      - series: 'vkubelet_gateway_connections_total{target="pod", result="limit"}'
        values: 0+5x20
      - series: 'vkubelet_gateway_connections_total{target="service", result="limit"}'
        values: 0 500x20
      - series: 'vkubelet_gateway_connections_total{target="kubelet", result="ok"}'
        values: 0+5x20
      - series: 'vkubelet_gateway_free_ports{target="pod"}'
        values: 40x20
      - series: 'vkubelet_gateway_free_ports{target="kubelet"}'
        values: 8000x20
    alert_rule_test:
      - alertname: VkubeletGatewayRefusesConnections
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, target: pod, result: limit}
            exp_annotations:
              summary: The gateway keeps refusing pod connections at a limit.
              description: Look for a client that leaks connections, or raise VKUBELET_GATEWAY_MAX_CONNECTIONS and the gateway's memory.
      - alertname: VkubeletGatewayFewPorts
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, target: pod}
            exp_annotations:
              summary: The gateway has 40 free pod ports.
              description: A freed port rests for ten minutes. Widen VKUBELET_GATEWAY_KUBELET_PORTS or VKUBELET_GATEWAY_POD_PORTS.
