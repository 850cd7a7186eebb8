package cluster

import (
	"cmp"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"
)

// homeHostname is the name that a kubelet at home would give the pod.
func homeHostname(home *v1.Pod) string {
	name := cmp.Or(ptr.Deref(home.Spec.HostnameOverride, ""), home.Spec.Hostname, home.Name)
	return strings.TrimRight(name[:min(len(name), validation.DNS1123LabelMaxLength)], "-.")
}

// hasDottedHostname reports whether the pod takes its hostname from a name that spec.hostname cannot hold.
func hasDottedHostname(home *v1.Pod) bool {
	return home.Spec.HostnameOverride == nil && !home.Spec.HostNetwork && strings.Contains(homeHostname(home), ".")
}

func setHostname(spec *v1.PodSpec, home *v1.Pod) {
	spec.Hostname = cmp.Or(spec.Hostname, dnsLabel(homeHostname(home), validation.DNS1123LabelMaxLength))
	// A cluster that lacks the override drops it. setHostnameAsFQDN would forbid it, and means nothing without a subdomain.
	if hasDottedHostname(home) {
		spec.HostnameOverride, spec.SetHostnameAsFQDN = new(homeHostname(home)), nil
	}
}
