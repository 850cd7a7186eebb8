//go:build linux

package container

import (
	"bytes"
	"io"
	"os"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor/dns"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
)

// A pod's resolv.conf is provisional if the host has no name servers, as with its uplink down, or if the pod
// is static and the cluster's DNS address is not known yet. It is written again as those arrive. The mark
// is a modification time of zero, so that a pod which edits the file takes the mark off, and keeps its edit.

func (r *ociRuntime) isOffline() bool { return r.host.Offline != nil && r.host.Offline() }

// startResolver gives a new sandbox its resolv.conf.
func (r *ociRuntime) startResolver(pod *v1.Pod, in provider.Inputs) error {
	path := r.podDirs(pod.UID).etc("resolv.conf")
	options := r.settings.DNS
	// A static pod starts before the agent knows whether it is offline.
	offline := in.LastKnown() || r.isOffline() || podspec.IsStatic(pod)
	options.HostFileOptional = offline
	wanted, err := resolverFor(options, pod, in)
	if err != nil {
		return err
	}
	// The file from before the reboot has the host's last known settings.
	if earlier, _ := readResolver(path); offline && wanted.hostLacksServers && namesServers(earlier) {
		return markProvisional(path)
	}
	return r.writeResolver(pod, wanted)
}

// RefreshSandbox implements supervisor.SandboxRefresher.
func (r *ociRuntime) RefreshSandbox(pod *v1.Pod, in provider.Inputs) (complete bool, err error) {
	current, provisional := readResolver(r.podDirs(pod.UID).etc("resolv.conf"))
	if !provisional {
		return true, nil
	}
	options := r.settings.DNS
	options.HostFileOptional = true
	wanted, err := resolverFor(options, pod, in)
	switch {
	case err != nil:
		return false, err
	case wanted.hostLacksServers && namesServers(current), wanted.provisional() && bytes.Equal(current, wanted.content):
		return false, nil
	}
	err = r.writeResolver(pod, wanted)
	return err == nil && !wanted.provisional(), err
}

// resolver is the resolv.conf that a pod would get now.
type resolver struct {
	content  []byte
	warnings []dns.Warning

	hostLacksServers, awaitsClusterDNS bool
}

func (r resolver) provisional() bool { return r.hostLacksServers || r.awaitsClusterDNS }

func resolverFor(options dns.Options, pod *v1.Pod, in provider.Inputs) (resolver, error) {
	// This is asked first, so that servers which arrive in between do not make a file without them final.
	hostLacksServers := pod.Spec.DNSPolicy != v1.DNSNone && !options.HostHasServers()
	content, warnings, err := options.ResolvConf(pod, in.ClusterDNS())
	lacksClusterDNS := slices.ContainsFunc(warnings, func(w dns.Warning) bool { return w.Reason == dns.ReasonMissingClusterDNS })
	return resolver{
		content: content, warnings: warnings,
		hostLacksServers: hostLacksServers, awaitsClusterDNS: lacksClusterDNS && podspec.IsStatic(pod),
	}, err
}

// writeResolver writes the file in place, since containers may have it mounted.
func (r *ociRuntime) writeResolver(pod *v1.Pod, wanted resolver) error {
	for _, warning := range wanted.warnings {
		r.host.Observer.Event(provider.Event{Pod: pod, Warning: true, Reason: warning.Reason, Message: warning.Message})
	}
	path := r.podDirs(pod.UID).etc("resolv.conf")
	if err := mount.WriteFile(path, wanted.content, 0o644); err != nil || !wanted.provisional() {
		return err
	}
	return markProvisional(path)
}

func markProvisional(path string) error { return os.Chtimes(path, time.Time{}, time.Unix(0, 0)) }

// maxResolverSize bounds what is read of a file that the pod can write.
const maxResolverSize = 64 << 10

// readResolver returns nothing for a file that cannot be read.
func readResolver(path string) (content []byte, provisional bool) {
	file, err := os.Open(path)
	if err != nil {
		return nil, false
	}
	defer file.Close()
	content, _ = io.ReadAll(io.LimitReader(file, maxResolverSize))
	info, err := file.Stat()
	return content, err == nil && info.ModTime().Unix() == 0
}

func namesServers(resolvConf []byte) bool { return bytes.Contains(resolvConf, []byte("nameserver")) }
