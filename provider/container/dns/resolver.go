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
)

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
		return host, []Warning{{"MissingClusterDNS", fmt.Sprintf(
			`pod: "%s_%s(%s)". kubelet does not have ClusterDNS IP configured and cannot create Pod using %q policy. Falling back to %q policy.`,
			pod.Name, pod.Namespace, pod.UID, v1.DNSClusterFirst, v1.DNSDefault)}}, nil
	}
	var searches []string
	if domain := o.ClusterDomain; domain != "" {
		searches = []string{pod.Namespace + ".svc." + domain, "svc." + domain, domain}
	}
	return resolvConf{servers: clusterServers, searches: append(searches, host.searches...), options: []string{"ndots:5"}}, nil, nil
}

func (o Options) hostResolvConf(system, upstream string) (resolvConf, error) {
	if o.ResolvConfPath != "" {
		return readResolvConf(string(o.ResolvConfPath))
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
