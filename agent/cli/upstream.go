package cli

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// upstreamSetting is one or more of virtual-kubelet's settings, and what replaces them.
type upstreamSetting struct {
	names []string
	// variable is empty if there is none, and note then says why.
	variable, note string
}

// upstreamFlags are those of virtual-kubelet v1.14, of node-cli, and of the klog that both include.
// docs/upstream-flags.md is made from them.
func upstreamFlags() []upstreamSetting {
	names := strings.Fields
	return []upstreamSetting{
		{names("provider"), "VKUBELET_PROVIDER", "the providers command lists the values"},
		{names("provider-config"), "", "a provider's settings are variables too, which the config command lists"},
		{names("kubeconfig"), "KUBECONFIG", ""},
		{names("nodename"), "VKUBELET_NODE_NAME", ""},
		{names("os"), "VKUBELET_OS", ""},
		{names("namespace"), "VKUBELET_NAMESPACE", "it takes effect, whereas virtual-kubelet v1.14 ignores the flag"},
		{names("cluster-domain"), "VKUBELET_CLUSTER_DOMAIN", ""},
		{names("taint"), "VKUBELET_TAINT_KEY", ""},
		{names("disable-taint"), "VKUBELET_DISABLE_TAINT", "true registers the Node without the taint"},
		{names("enable-node-lease"), "VKUBELET_NODE_LEASE", "it is true by default"},
		{names("metrics-addr"), "VKUBELET_METRICS_ADDR", "it serves the agent's own metrics; pods' statistics are on the kubelet API"},
		{names("pod-sync-workers"), "VKUBELET_POD_SYNC_WORKERS", ""},
		{names("full-resync-period"), "VKUBELET_RESYNC_PERIOD", ""},
		{names("startup-timeout"), "VKUBELET_STARTUP_TIMEOUT", ""},
		{names("kube-api-qps"), "VKUBELET_KUBE_QPS", ""},
		{names("kube-api-burst"), "VKUBELET_KUBE_BURST", ""},
		{names("stream-idle-timeout"), "", "an idle exec, attach or port-forward ends after four hours"},
		{names("stream-creation-timeout"), "", "a client has 30 seconds to open its streams"},
		{names("client-verify-ca"), "APISERVER_CA_CERT_LOCATION", ""},
		{names("no-verify-clients"), "", "the kubelet API always authenticates its clients"},
		{names("authentication-token-webhook"), "", "the API server always reviews tokens and authorizes requests"},
		{
			names("authentication-token-webhook-cache-ttl authorization-webhook-cache-authorized-ttl authorization-webhook-cache-unauthorized-ttl"),
			"", "reviews are cached for fixed times",
		},
		{names("trace-exporter"), "OTEL_EXPORTER_OTLP_ENDPOINT", "traces are exported over OTLP only"},
		{names("trace-service-name"), "OTEL_SERVICE_NAME", ""},
		{names("trace-tag"), "OTEL_RESOURCE_ATTRIBUTES", "it takes key=value pairs joined by commas"},
		{names("trace-sample-rate"), "OTEL_TRACES_SAMPLER_ARG", "it is a ratio from 0 to 1, not a percentage, and needs OTEL_TRACES_SAMPLER=parentbased_traceidratio"},
		{names("trace-zpages-addr"), "", "there are no zPages; traces are exported over OTLP only"},
		{names("log-level"), "VKUBELET_LOG_LEVEL", ""},
		{names("klog.v klog.vmodule"), "VKUBELET_LOG_LEVEL", "it covers client-go too, and trace logs each request to the API server"},
		{
			names("klog.logtostderr klog.alsologtostderr klog.stderrthreshold klog.alsologtostderrthreshold klog.legacy_stderr_threshold_behavior " +
				"klog.log_dir klog.log_file klog.log_file_max_size klog.one_output klog.skip_log_headers"),
			"", "the log always goes to standard error",
		},
		{names("klog.add_dir_header klog.skip_headers"), "VKUBELET_LOG_FORMAT", "lines are text or JSON, with no klog header"},
		{names("klog.log_backtrace_at"), "", "log lines carry no stack traces"},
	}
}

// adviseOnUpstreamFlags returns a line for each flag of virtual-kubelet's in args. The
// lines hold nothing of args but those flags' names, since a value may be a secret.
func adviseOnUpstreamFlags(args []string) []string {
	var lines []string
	for i, arg := range args {
		flag, _, hasValue := strings.Cut(arg, "=")
		name := strings.TrimLeft(flag, "-")
		// With no level, -v asks for the version.
		if name == flag || name == "v" && !hasValue && !startsWithNumber(args[i+1:]) {
			continue
		}
		for _, known := range upstreamFlags() {
			// Some providers' programs take klog's flags without the prefix.
			if !slices.Contains(known.names, name) && !slices.Contains(known.names, "klog."+name) {
				continue
			}
			if line := "--" + name + ": " + known.advice(); !slices.Contains(lines, line) {
				lines = append(lines, line)
			}
		}
	}
	return lines
}

func startsWithNumber(args []string) bool {
	if len(args) == 0 {
		return false
	}
	_, err := strconv.Atoi(args[0])
	return err == nil
}

func (s upstreamSetting) advice() string {
	switch {
	case s.variable == "":
		return "leave it out: " + s.note
	case s.note == "":
		return "set " + s.variable
	}
	return fmt.Sprintf("set %s (%s)", s.variable, s.note)
}
