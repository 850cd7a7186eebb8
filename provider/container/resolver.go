//go:build linux

package container

import (
	"errors"
	"io/fs"
	"os"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/dns"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// A host whose uplink is down may have no name servers. A pod's resolv.conf from that time is
// provisional, and is written again once the host has some. The mark is a modification time
// of zero, so that a pod which edits the file takes the mark off, and keeps its edit.

func (r *ociRuntime) isOffline() bool { return r.host.Offline != nil && r.host.Offline() }

// startResolver gives a new sandbox its resolv.conf.
func (r *ociRuntime) startResolver(pod *v1.Pod, in provider.Inputs) error {
	options := r.settings.DNS
	if pod.Spec.DNSPolicy == v1.DNSNone || options.HostHasServers() {
		return r.writeResolver(options, pod, in)
	}
	path := r.podDirs(pod.UID).etc("resolv.conf")
	// A static pod starts before the agent knows whether it is offline.
	offline := in.LastKnown() || r.isOffline() || podspec.IsStatic(pod)
	// The file from before the reboot has the host's last known settings.
	if earlier, err := os.Stat(path); !offline || err != nil || earlier.Size() == 0 {
		options.HostFileOptional = offline
		if err := r.writeResolver(options, pod, in); err != nil {
			return err
		}
	}
	return os.Chtimes(path, time.Time{}, time.Unix(0, 0))
}

// RefreshSandbox implements supervisor.SandboxRefresher.
func (r *ociRuntime) RefreshSandbox(pod *v1.Pod, in provider.Inputs) error {
	info, err := os.Stat(r.podDirs(pod.UID).etc("resolv.conf"))
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil || info.ModTime().Unix() != 0 || !r.settings.DNS.HostHasServers():
		return err
	}
	return r.writeResolver(r.settings.DNS, pod, in)
}

// writeResolver writes the file in place, since containers may have it mounted.
func (r *ociRuntime) writeResolver(options dns.Options, pod *v1.Pod, in provider.Inputs) error {
	resolver, warnings, err := options.ResolvConf(pod, in.ClusterDNS())
	if err != nil {
		return err
	}
	for _, warning := range warnings {
		r.host.Observer.Event(provider.Event{Pod: pod, Warning: true, Reason: warning.Reason, Message: warning.Message})
	}
	return writeFile(r.podDirs(pod.UID).etc("resolv.conf"), resolver, 0o644)
}
