package cluster

import (
	"cmp"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

// hasDottedHostname reports whether the pod takes its hostname from a name that spec.hostname cannot hold.
func hasDottedHostname(home *v1.Pod) bool {
	return home.Spec.HostnameOverride == nil && !home.Spec.HostNetwork && strings.Contains(podspec.Hostname(home), ".")
}

func setHostname(spec *v1.PodSpec, home *v1.Pod) {
	spec.Hostname = cmp.Or(spec.Hostname, dnsLabel(podspec.Hostname(home), validation.DNS1123LabelMaxLength))
	// A cluster that lacks the override drops it. setHostnameAsFQDN would forbid it, and means nothing without a subdomain.
	if hasDottedHostname(home) {
		spec.HostnameOverride, spec.SetHostnameAsFQDN = new(podspec.Hostname(home)), nil
	}
}
