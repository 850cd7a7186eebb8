//go:build linux

package container

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/namespace"
	"github.com/vkubelet/vkubelet/provider/container/network"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

func (r *ociRuntime) openNetwork(dir string) (*network.Network, error) {
	return network.Open(r.settings.Network, network.Host{
		StateDir: dir, PodCIDRs: r.host.PodCIDRs, Changed: r.host.Observer.NodeChanged, Log: r.host.Log,
	})
}

func (s sandbox) namespaces() namespace.Set { return namespace.Set(filepath.Join(s.run, "ns")) }

// StartSandbox pins the pod's namespaces with mounts, so that no process has to hold them.
func (r *ociRuntime) StartSandbox(ctx context.Context, pod *v1.Pod, in provider.Inputs) ([]string, error) {
	if problem := r.network.Problem(); problem != nil && !pod.Spec.HostNetwork {
		return nil, &supervisor.WaitError{Reason: supervisor.ReasonNetworkNotReady, Err: errors.New("network is not ready: " + problem.Message)}
	}
	box := r.sandbox(pod.UID)
	if err := r.makeSandbox(pod); err != nil {
		return nil, err
	}
	hostname, err := r.settings.DNS.Hostname(pod)
	if err != nil {
		return nil, err
	}
	if err := r.cgroups.EnsurePod(pod); err != nil {
		return nil, err
	}
	if !pod.Spec.HostIPC {
		if err := ensureTmpfs(box.shm(), unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "mode=1777,size=64m"); err != nil {
			return nil, err
		}
	}
	spaces := box.namespaces()
	if err := spaces.Create(namespace.Spec{Network: !pod.Spec.HostNetwork, IPC: !pod.Spec.HostIPC, Hostname: hostname}); err != nil {
		return nil, err
	}
	ips := r.host.NodeIPs()
	if !pod.Spec.HostNetwork {
		if ips, err = r.network.Attach(ctx, pod, spaces.Network()); err != nil {
			return nil, err
		}
		ips = r.nodeFamilyFirst(ips)
	}
	if err := spaces.SetSysctls(podSysctls(pod)); err != nil {
		return nil, err
	}
	if err := r.writeEtc(box, pod, hostname, ips, in); err != nil {
		return nil, err
	}
	return ips, os.WriteFile(box.started(), nil, 0o600)
}

// nodeFamilyFirst orders the network's addresses, which come with IPv4 first.
func (r *ociRuntime) nodeFamilyFirst(ips []string) []string {
	if node := r.host.NodeIPs(); len(node) > 0 && strings.Contains(node[0], ":") {
		slices.Reverse(ips)
	}
	return ips
}

func (r *ociRuntime) writeEtc(box sandbox, pod *v1.Pod, hostname string, ips []string, in provider.Inputs) error {
	hosts, err := r.settings.DNS.Hosts(pod, ips)
	if err != nil {
		return err
	}
	resolver, warnings, err := r.settings.DNS.ResolvConf(pod, in.ClusterDNS())
	if err != nil {
		return err
	}
	for _, warning := range warnings {
		r.host.Observer.Event(provider.Event{Pod: pod, Warning: true, Reason: warning.Reason, Message: warning.Message})
	}
	return errors.Join(
		writeFile(box.etc("hosts"), hosts, 0o644),
		writeFile(box.etc("resolv.conf"), resolver, 0o644),
		writeFile(box.etc("hostname"), fmt.Appendln(nil, hostname), 0o644),
	)
}

// writeFile gives the file exactly this mode, whatever the umask.
func writeFile(path string, data []byte, mode fs.FileMode) error {
	if err := os.WriteFile(path, data, mode); err != nil {
		return err
	}
	return os.Chmod(path, mode)
}

func (r *ociRuntime) HasSandbox(pod *v1.Pod) bool { return exists(r.sandbox(pod.UID).started()) }

func (r *ociRuntime) Sandboxes() ([]types.UID, error) { return supervisor.ListSandboxes(r.diskDir) }

// StopSandbox goes by what is on the host, so that it also undoes a start that was cut short.
func (r *ociRuntime) StopSandbox(ctx context.Context, uid types.UID) error {
	box := r.sandbox(uid)
	bundles, err := os.ReadDir(box.bundles())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, bundle := range bundles {
		if err := r.engine.remove(ctx, bundle.Name()); err != nil {
			return err
		}
	}
	if err := r.cgroups.RemovePod(uid); err != nil {
		return err
	}
	if err := r.leaveNetwork(ctx, uid); err != nil {
		return err
	}
	if err := r.images.UnmountAll(supervisor.RunPrefix(uid)); err != nil {
		return err
	}
	return r.removeSandbox(ctx, uid)
}

// leaveNetwork gives up the pod's addresses, and then its namespaces.
func (r *ociRuntime) leaveNetwork(ctx context.Context, uid types.UID) error {
	spaces := r.sandbox(uid).namespaces()
	if err := r.network.Detach(ctx, uid, spaces.Network()); err != nil {
		return err
	}
	return spaces.Remove()
}

func (r *ociRuntime) Addresses(pod *v1.Pod) []string {
	if pod.Spec.HostNetwork {
		return r.host.NodeIPs()
	}
	return r.nodeFamilyFirst(r.network.Addresses(pod.UID))
}

// SandboxProblem implements supervisor.SandboxChecker.
func (r *ociRuntime) SandboxProblem(pod *v1.Pod, ips []string) string {
	if !pod.Spec.HostNetwork && r.network.Lost(ips) {
		return "The pod's address is no longer in the node's range"
	}
	return ""
}

// ResetSandbox implements supervisor.SandboxChecker.
func (r *ociRuntime) ResetSandbox(ctx context.Context, pod *v1.Pod) error {
	box := r.sandbox(pod.UID)
	// The first process of a shared PID namespace is in the old network namespace.
	if id := pauseID(pod); exists(box.bundle(id)) {
		if err := r.engine.remove(ctx, id); err != nil {
			return err
		}
	}
	if err := r.leaveNetwork(ctx, pod.UID); err != nil {
		return err
	}
	return removeMounted(box.started(), box.shm())
}

func (r *ociRuntime) Dial(ctx context.Context, pod *v1.Pod, port int32) (io.ReadWriteCloser, error) {
	return r.sandbox(pod.UID).namespaces().Dial(ctx, port)
}
