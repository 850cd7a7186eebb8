// Package dns gives pods their host name, hosts file and resolver configuration.
package dns

// Options say how pods are named and how they resolve names.
type Options struct {
	ClusterDomain string
	// ResolvConfPath is the host's resolver file. Empty means /etc/resolv.conf, or
	// systemd-resolved's list of upstream servers when that only names the stub.
	ResolvConfPath string
	// ClusterDNS overrides the addresses discovered from the cluster.
	ClusterDNS []string
}

// Warning is an event for the pod.
type Warning struct{ Reason, Message string }
