// Package dns gives pods their host name, hosts file and resolver configuration.
package dns

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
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
	// HostFileOptional takes a missing ResolvConfPath for an empty file.
	HostFileOptional bool
}

// Warning is an event for the pod.
type Warning struct{ Reason, Message string }

// ReasonMissingClusterDNS is that of the Warning for a pod which gets the host's name servers in place of the cluster's.
const ReasonMissingClusterDNS = "MissingClusterDNS"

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

const (
	maxNameservers = 3
	maxSearches    = 32
	maxSearchLine  = 2048

	systemResolvConf = "/etc/resolv.conf"
	// upstreamResolvConf lists the servers behind systemd-resolved's stub, which a pod cannot reach.
	upstreamResolvConf = "/run/systemd/resolve/resolv.conf"
)

// resolvConf is the content of a resolv.conf.
type resolvConf struct{ servers, searches, options []string }

// ResolvConf is the pod's /etc/resolv.conf, given the addresses of the cluster's DNS Service.
func (o Options) ResolvConf(pod *v1.Pod, discovered []string) ([]byte, []Warning, error) {
	conf, warnings, err := o.byPolicy(pod, discovered)
	if err != nil {
		return nil, nil, err
	}
	if extra := pod.Spec.DNSConfig; extra != nil {
		conf.servers = slices.Concat(conf.servers, extra.Nameservers)
		conf.searches = slices.Concat(conf.searches, extra.Searches)
		for _, option := range extra.Options {
			conf.setOption(strings.TrimSuffix(option.Name+":"+ptr.Deref(option.Value, ""), ":"))
		}
	}
	warnings = append(warnings, conf.fitLimits()...)
	return conf.format(), warnings, nil
}

func (o Options) byPolicy(pod *v1.Pod, clusterServers []string) (resolvConf, []Warning, error) {
	policy := pod.Spec.DNSPolicy
	if policy == v1.DNSNone {
		return resolvConf{}, nil, nil
	}
	host, err := o.hostResolvConf(systemResolvConf, upstreamResolvConf)
	if err != nil {
		return resolvConf{}, nil, fmt.Errorf("read the host's DNS configuration: %w", err)
	}
	if policy == v1.DNSDefault || pod.Spec.HostNetwork && policy != v1.DNSClusterFirstWithHostNet {
		return host, nil, nil
	}
	if len(o.ClusterDNS) > 0 {
		clusterServers = o.ClusterDNS
	}
	if len(clusterServers) == 0 {
		return host, []Warning{{ReasonMissingClusterDNS, fmt.Sprintf(
			`pod: "%s_%s(%s)". kubelet does not have ClusterDNS IP configured and cannot create Pod using %q policy. Falling back to %q policy.`,
			pod.Name, pod.Namespace, pod.UID, v1.DNSClusterFirst, v1.DNSDefault)}}, nil
	}
	var searches []string
	if domain := o.ClusterDomain; domain != "" {
		searches = []string{pod.Namespace + ".svc." + domain, "svc." + domain, domain}
	}
	return resolvConf{servers: clusterServers, searches: append(searches, host.searches...), options: []string{"ndots:5"}}, nil, nil
}

// HostHasServers reports whether the host's settings name any, which they may not while its uplink is down.
func (o Options) HostHasServers() bool { return len(o.HostServers()) > 0 }

// HostServers are the name servers in the host's settings, or none if those cannot be read.
func (o Options) HostServers() []string {
	host, _ := o.hostResolvConf(systemResolvConf, upstreamResolvConf)
	return host.servers
}

func (o Options) hostResolvConf(system, upstream string) (resolvConf, error) {
	if o.ResolvConfPath != "" {
		conf, err := readResolvConf(string(o.ResolvConfPath))
		if o.HostFileOptional && errors.Is(err, fs.ErrNotExist) {
			return resolvConf{}, nil
		}
		return conf, err
	}
	conf, err := readResolvConf(system)
	if slices.Equal(conf.servers, []string{"127.0.0.53"}) {
		if behindStub, err := readResolvConf(upstream); !errors.Is(err, fs.ErrNotExist) {
			return behindStub, err
		}
	}
	if errors.Is(err, fs.ErrNotExist) {
		// A host without DNS can still run pods.
		return resolvConf{}, nil
	}
	return conf, err
}

func readResolvConf(path string) (resolvConf, error) {
	var conf resolvConf
	data, err := os.ReadFile(path)
	for line := range strings.Lines(string(data)) {
		if comment := strings.IndexAny(line, "#;"); comment >= 0 {
			line = line[:comment]
		}
		words := strings.Fields(line)
		if len(words) < 2 {
			continue
		}
		switch words[0] {
		case "nameserver":
			conf.servers = append(conf.servers, words[1])
		case "search":
			conf.searches = nil
			for _, domain := range words[1:] {
				if domain = strings.TrimRight(domain, "."); domain != "" {
					conf.searches = append(conf.searches, domain)
				}
			}
		case "options":
			for _, option := range words[1:] {
				conf.setOption(option)
			}
		}
	}
	return conf, err
}

// setOption takes "name" or "name:value", which replaces an earlier one of that name.
func (r *resolvConf) setOption(option string) {
	name, _, _ := strings.Cut(option, ":")
	r.options = slices.DeleteFunc(r.options, func(old string) bool { return old == name || strings.HasPrefix(old, name+":") })
	r.options = append(r.options, option)
}

// fitLimits drops repeats, and then what the C libraries would not read.
func (r *resolvConf) fitLimits() []Warning {
	var warnings []Warning
	if r.servers = unique(r.servers); len(r.servers) > maxNameservers {
		r.servers = r.servers[:maxNameservers]
		warnings = append(warnings, Warning{"DNSConfigForming",
			"Nameserver limits were exceeded, some nameservers have been omitted, the applied nameserver line is: " + strings.Join(r.servers, " ")})
	}
	r.searches = unique(r.searches)
	asked := len(r.searches)
	r.searches = slices.DeleteFunc(r.searches[:min(asked, maxSearches)], func(domain string) bool {
		return len(domain) > validation.DNS1123SubdomainMaxLength
	})
	for len(strings.Join(r.searches, " ")) > maxSearchLine {
		r.searches = r.searches[:len(r.searches)-1]
	}
	if len(r.searches) < asked {
		warnings = append(warnings, Warning{"DNSConfigForming",
			"Search Line limits were exceeded, some search paths have been omitted, the applied search line is: " + strings.Join(r.searches, " ")})
	}
	return warnings
}

func (r *resolvConf) format() []byte {
	var file []byte
	if len(r.searches) > 0 {
		file = fmt.Appendf(file, "search %s\n", strings.Join(r.searches, " "))
	}
	for _, server := range r.servers {
		file = fmt.Appendf(file, "nameserver %s\n", server)
	}
	if len(r.options) > 0 {
		file = fmt.Appendf(file, "options %s\n", strings.Join(r.options, " "))
	}
	return file
}

func unique(all []string) []string {
	var kept []string
	for _, one := range all {
		if !slices.Contains(kept, one) {
			kept = append(kept, one)
		}
	}
	return kept
}
