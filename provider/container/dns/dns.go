// Package dns gives pods their host name, hosts file and resolver configuration.
package dns

import (
	"fmt"
	"os"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/setting"
)

// Options say how pods are named and how they resolve names.
type Options struct {
	ClusterDNS     setting.Addresses `env:"VKUBELET_CLUSTER_DNS" default:"the addresses of the Service kube-dns in kube-system, or else of the one there with the label k8s-app=kube-dns" allowed:"IPv4 or IPv6 addresses joined by commas" doc:"The name servers of pods with the ClusterFirst DNS policy."`
	ResolvConfPath setting.Path      `env:"VKUBELET_RESOLV_CONF" default:"/etc/resolv.conf, or systemd-resolved's list of servers where that names only its stub" allowed:"the path of a file" doc:"The host's resolver settings, which pods inherit."`

	ClusterDomain string
}

// Warning is an event for the pod.
type Warning struct{ Reason, Message string }

const maxKernelHostname = 64

// Hostname is the name that the kernel reports inside the pod.
func (o Options) Hostname(pod *v1.Pod) (string, error) {
	if pod.Spec.HostNetwork {
		return os.Hostname()
	}
	short, full, err := o.names(pod)
	if full == "" || !ptr.Deref(pod.Spec.SetHostnameAsFQDN, false) {
		return short, err
	}
	if len(full) > maxKernelHostname {
		return "", fmt.Errorf("failed to construct FQDN from pod hostname and cluster domain, "+
			"FQDN %s is too long (%d characters is the max, %d characters requested)", full, maxKernelHostname, len(full))
	}
	return full, nil
}

// names returns the pod's short name and, if it has a subdomain, its full one.
func (o Options) names(pod *v1.Pod) (short, full string, err error) {
	short, subdomain := pod.Name, pod.Spec.Subdomain
	field, check := "metadata.name", validation.IsDNS1123Subdomain
	switch {
	case pod.Spec.HostnameOverride != nil:
		short, field = *pod.Spec.HostnameOverride, "spec.hostnameOverride"
		subdomain = ""
	case pod.Spec.Hostname != "":
		short, field = pod.Spec.Hostname, "spec.hostname"
		check = validation.IsDNS1123Label
	}
	if problems := check(short); len(problems) > 0 {
		return "", "", fmt.Errorf("%s %q is not a valid host name: %s", field, short, strings.Join(problems, "; "))
	}
	short = podspec.Hostname(pod)
	if subdomain == "" {
		return short, "", nil
	}
	if problems := validation.IsDNS1123Label(subdomain); len(problems) > 0 {
		return "", "", fmt.Errorf("spec.subdomain %q is not a valid DNS label: %s", subdomain, strings.Join(problems, "; "))
	}
	return short, podspec.FQDN(pod, o.ClusterDomain), nil
}

// Hosts is the pod's /etc/hosts.
func (o Options) Hosts(pod *v1.Pod, ips []string) ([]byte, error) {
	if pod.Spec.HostNetwork {
		ofHost, err := os.ReadFile("/etc/hosts")
		file := append([]byte("# Kubernetes-managed hosts file (host network).\n"), ofHost...)
		return podspec.AppendHostAliases(file, pod), err
	}
	short, full, err := o.names(pod)
	names := []string{short}
	if full != "" {
		names = []string{full, short}
	}
	return podspec.HostsFile(pod, ips, names), err
}
