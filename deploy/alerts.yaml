# Prometheus alert rules. They expect VKUBELET_METRICS_ADDR to be scraped by a job
# named vkubelet, at least once a minute, and the gateway's by a job with another name.
# After a change, run:
#
#   promtool test rules deploy/alerts_test.yaml
groups:
  - name: vkubelet
    rules:
      - alert: VkubeletDown
        expr: up{job="vkubelet"} == 0
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} does not answer."
          description: Its pods are evicted after about five minutes. On the host, run systemctl status vkubelet.

      - alert: VkubeletNotScraped
        expr: absent(up{job="vkubelet"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The job vkubelet has no targets.
          description: Check the job's name and its service discovery.

      - alert: VkubeletNodeNotReady
        # An agent that is still starting has no Node to report on, nor has a standby.
        expr: |
          vkubelet_node_ready == 0
          or (up{job="vkubelet"} == 1 unless on (job, instance) (vkubelet_node_ready or vkubelet_leader == 0))
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "The node of {{ $labels.instance }} is not Ready."
          description: /readyz?verbose names the failing check, and vkubelet doctor gives the fix.

      - alert: VkubeletNoLeader
        expr: max by (node) (vkubelet_leader) == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Every agent of {{ $labels.node }} is standing by."
          description: /readyz?verbose says why they cannot take the Lease.

      - alert: VkubeletPodRoutesBroken
        # Only an agent with the Routes gate has these metrics.
        expr: vkubelet_network_available == 0 or max without (state) (vkubelet_routes{state="unrouted"}) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The pods of {{ $labels.instance }} are cut off from those of other nodes."
          description: The Node's NetworkUnavailable condition has the cause, and vkubelet doctor gives the fix.

      - alert: VkubeletHeartbeatStale
        # A heartbeat is due every 10 seconds, and vouches for the node for 40.
        expr: vkubelet_heartbeat_age_seconds > 40
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "The heartbeats of {{ $labels.instance }} do not reach the API server."
          description: Run vkubelet doctor on the host.

      - alert: VkubeletCertificateExpiring
        # Renewal comes with at least a tenth of the lifetime left, so no one threshold
        # suits every lifetime. Each line pairs the time left with how long the same
        # certificate has been in use: they suit an hour, a day, a week, and a month
        # or more. The last looks back no further than Prometheus keeps by default,
        # and may fire early for lifetimes of 17 to 30 days.
        expr: |
          (vkubelet_certificate_expiry_timestamp_seconds == vkubelet_certificate_expiry_timestamp_seconds offset 50m) - time() < 5 * 60
          or (vkubelet_certificate_expiry_timestamp_seconds == vkubelet_certificate_expiry_timestamp_seconds offset 20h) - time() < 2 * 3600
          or (vkubelet_certificate_expiry_timestamp_seconds == vkubelet_certificate_expiry_timestamp_seconds offset 5d) - time() < 12 * 3600
          or (vkubelet_certificate_expiry_timestamp_seconds == vkubelet_certificate_expiry_timestamp_seconds offset 14d) - time() < 3 * 86400
        labels:
          severity: warning
        annotations:
          summary: "The {{ $labels.certificate }} certificate of {{ $labels.instance }} expires in {{ $value | humanizeDuration }}."
          description: Look for a pending request with kubectl get csr, or replace the certificate if you supplied it.

      - alert: VkubeletCertificateExpired
        expr: vkubelet_certificate_expiry_timestamp_seconds - time() <= 0
        labels:
          severity: critical
        annotations:
          summary: "The {{ $labels.certificate }} certificate of {{ $labels.instance }} has expired."
          description: Run vkubelet doctor on the host.

      # The three error alerts wait longer than their window, so one burst never fires them.
      - alert: VkubeletProviderErrors
        expr: rate(vkubelet_provider_errors_total[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The provider of {{ $labels.instance }} keeps failing to {{ $labels.operation }}."
          description: The agent's log names the pods and the cause.

      - alert: VkubeletAPIErrors
        # Not found, conflict and gone are ordinary answers.
        expr: sum without (code) (rate(vkubelet_api_errors_total{code!~"404|409|410"}[5m])) > 0.05
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Requests of {{ $labels.instance }} to the API server keep failing."
          description: vkubelet_api_errors_total has the status codes, and vkubelet doctor checks each permission.

      - alert: VkubeletUnhandledErrors
        expr: rate(vkubelet_unhandled_errors_total[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The Kubernetes libraries in {{ $labels.instance }} keep reporting errors."
          description: They are in the agent's log. A watch that keeps failing is the usual cause.

      - alert: VkubeletQueueBacklog
        expr: vkubelet_queue_depth > 20
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The {{ $labels.queue }} queue of {{ $labels.instance }} does not drain."
          description: Look for provider or API errors first, then at VKUBELET_POD_SYNC_WORKERS and VKUBELET_KUBE_QPS.

      - alert: VkubeletSlowPodStarts
        # A few slow starts are only large images.
        expr: |
          histogram_quantile(0.9, rate(vkubelet_pod_start_duration_seconds_bucket[30m])) > 30
          and increase(vkubelet_pod_start_duration_seconds_count[30m]) >= 5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Over a tenth of the pods on {{ $labels.instance }} take more than 30 seconds to start."
          description: A pod's events or its trace show which step takes the time.

  - name: vkubelet-gateway
    rules:
      - alert: VkubeletGatewayAway
        # Nodes behind NAT often cannot be scraped, so the gateway's last counts also show that it is needed.
        expr: |
          (max(vkubelet_gateway_linked) == 0 or max(max_over_time(vkubelet_gateway_nodes[1d])) > 0)
          unless on () (vkubelet_gateway_leader == 1 or vkubelet_gateway_linked == 1)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No gateway is serving, and nodes need one.
          description: Their logs, exec and Services are down. Run kubectl -n vkubelet-gateway get pods, and read the log.

      - alert: VkubeletGatewayLinkDown
        # It is quiet while the gateway is away. The gateway's count stands in for agents that cannot be scraped.
        expr: |
          (vkubelet_gateway_linked == 0 and on () (vkubelet_gateway_leader == 1 or vkubelet_gateway_linked == 1))
          or on () vkubelet_gateway_nodes{linked="false"} > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ if $labels.linked }}Nodes with no link to the gateway: {{ $value }}.{{ else }}{{ $labels.node }} has no link to the gateway.{{ end }}"
          description: The gateway's log names the nodes that it lost, and vkubelet doctor on each gives the fix.

      - alert: VkubeletGatewayRefusesConnections
        expr: rate(vkubelet_gateway_connections_total{result="limit"}[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The gateway keeps refusing {{ $labels.target }} connections at a limit."
          description: Look for a client that leaks connections, or raise VKUBELET_GATEWAY_MAX_CONNECTIONS and the gateway's memory.

      - alert: VkubeletGatewayFewPorts
        expr: vkubelet_gateway_free_ports < 100
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The gateway has {{ $value }} free {{ $labels.target }} ports."
          description: A freed port rests for ten minutes. Widen VKUBELET_GATEWAY_KUBELET_PORTS or VKUBELET_GATEWAY_POD_PORTS.
