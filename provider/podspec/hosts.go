package podspec

import (
	"fmt"
	"strings"

	v1 "k8s.io/api/core/v1"
)

// FQDN is the full name of a pod that has a subdomain.
func FQDN(pod *v1.Pod, clusterDomain string) string {
	return strings.TrimSuffix(fmt.Sprintf("%s.%s.%s.svc.%s", Hostname(pod), pod.Spec.Subdomain, pod.Namespace, clusterDomain), ".")
}

// HostsFile is the /etc/hosts of a pod with a network of its own, in which each of its addresses has the names.
func HostsFile(pod *v1.Pod, addresses, names []string) []byte {
	file := []byte("# Kubernetes-managed hosts file.\n127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n" +
		"fe00::0\tip6-localnet\nfe00::0\tip6-mcastprefix\nfe00::1\tip6-allnodes\nfe00::2\tip6-allrouters\n")
	for _, address := range addresses {
		file = fmt.Appendf(file, "%s\t%s\n", address, strings.Join(names, "\t"))
	}
	return AppendHostAliases(file, pod)
}

// AppendHostAliases adds the pod's hostAliases to a hosts file.
func AppendHostAliases(file []byte, pod *v1.Pod) []byte {
	if len(pod.Spec.HostAliases) > 0 {
		file = append(file, "\n# Entries added by HostAliases.\n"...)
	}
	for _, alias := range pod.Spec.HostAliases {
		file = fmt.Appendf(file, "%s\t%s\n", alias.IP, strings.Join(alias.Hostnames, "\t"))
	}
	return file
}
