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
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

func (d podDirs) namespaces() namespace.Set { return namespace.Set(filepath.Join(d.run, "ns")) }

// StartSandbox pins the pod's namespaces with mounts, so that no process has to hold them.
func (r *ociRuntime) StartSandbox(ctx context.Context, pod *v1.Pod, in provider.Inputs) ([]string, error) {
	if err := r.checkNetwork(pod); err != nil {
		return nil, &supervisor.WaitError{Reason: supervisor.ReasonNetworkNotReady, Err: fmt.Errorf("network is not ready: %w", err)}
	}
	dirs := r.podDirs(pod.UID)
	if err := r.makeSandbox(pod); err != nil {
		return nil, err
	}
	if err := r.chooseHandler(ctx, pod, in); err != nil {
		return nil, err
	}
	if err := r.devices.Allocate(ctx, pod); err != nil {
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
		if err := mount.EnsureSharedMemory(dirs.shm()); err != nil {
			return nil, err
		}
	}
	ids, err := r.assignIDs(ctx, pod)
	if err != nil {
		return nil, err
	}
	namespaces := dirs.namespaces()
	if err := namespaces.Create(namespace.Spec{Network: !pod.Spec.HostNetwork, IPC: !pod.Spec.HostIPC, Hostname: hostname, IDs: ids}); err != nil {
		return nil, err
	}
	ips := r.host.NodeIPs()
	if !pod.Spec.HostNetwork {
		if ips, err = r.network.Attach(ctx, pod, namespaces.Network()); err != nil {
			return nil, err
		}
		ips = r.nodeFamilyFirst(ips)
	}
	if err := namespaces.SetSysctls(podSysctls(pod)); err != nil {
		return nil, err
	}
	if err := r.writeEtc(dirs, pod, hostname, ips, in); err != nil {
		return nil, err
	}
	return ips, os.WriteFile(dirs.started(), nil, 0o600)
}

// checkNetwork says why the pod cannot be attached yet.
func (r *ociRuntime) checkNetwork(pod *v1.Pod) error {
	problem := r.network.Problem()
	switch {
	case problem == nil || pod.Spec.HostNetwork:
		return nil
	case podspec.IsStatic(pod) && bool(r.settings.Network.Bridge) && len(r.host.PodCIDRs()) == 0:
		// The usual advice takes a cluster, and there may be none.
		return errors.New("the bridge has no addresses until a cluster has given the Node a pod CIDR: " +
			"to run this static pod before then, set hostNetwork: true in its file")
	}
	return errors.New(problem.Message)
}

// nodeFamilyFirst orders the network's addresses, which come with IPv4 first.
func (r *ociRuntime) nodeFamilyFirst(ips []string) []string {
	if node := r.host.NodeIPs(); len(node) > 0 && strings.Contains(node[0], ":") {
		slices.Reverse(ips)
	}
	return ips
}

func (r *ociRuntime) writeEtc(dirs podDirs, pod *v1.Pod, hostname string, ips []string, in provider.Inputs) error {
	hosts, err := r.settings.DNS.Hosts(pod, ips)
	if err != nil {
		return err
	}
	return errors.Join(
		mount.WriteFile(dirs.etc("hosts"), hosts, 0o644),
		r.startResolver(pod, in),
		mount.WriteFile(dirs.etc("hostname"), fmt.Appendln(nil, hostname), 0o644),
	)
}

func (r *ociRuntime) HasSandbox(pod *v1.Pod) bool { return exists(r.podDirs(pod.UID).started()) }

func (r *ociRuntime) Sandboxes() ([]types.UID, error) {
	uids, err := supervisor.ListSandboxes(r.diskDir)
	return append(uids, r.csi.Pods()...), err
}

// StopSandbox removes whatever it finds on the host, so that it also undoes a start that was cut short.
func (r *ociRuntime) StopSandbox(ctx context.Context, uid types.UID) error {
	dirs := r.podDirs(uid)
	bundles, err := os.ReadDir(dirs.bundles())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, bundle := range bundles {
		if err := r.removeFromEngine(ctx, dirs.bundle(bundle.Name())); err != nil {
			return err
		}
	}
	if err := r.cgroups.RemovePod(uid); err != nil {
		return err
	}
	if err := r.tearDownNetwork(ctx, uid); err != nil {
		return err
	}
	// A device may be a network card, which a CNI plugin has only now taken out of the pod.
	if err := r.devices.Release(uid); err != nil {
		return err
	}
	if err := r.images.UnmountAll(supervisor.RunPrefix(uid)); err != nil {
		return err
	}
	// The sandbox holds the mounts of subPaths, which would keep a CSI volume busy.
	if err := r.removeSandbox(ctx, uid); err != nil {
		return err
	}
	return r.csi.Unmount(ctx, uid)
}

// tearDownNetwork releases the pod's addresses, and then removes its namespaces.
func (r *ociRuntime) tearDownNetwork(ctx context.Context, uid types.UID) error {
	namespaces := r.podDirs(uid).namespaces()
	if err := r.network.Detach(ctx, uid, namespaces.Network()); err != nil {
		return err
	}
	return namespaces.Remove()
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
	dirs := r.podDirs(pod.UID)
	// The pause container is in the old network namespace.
	if id := pauseID(pod); exists(dirs.bundle(id)) {
		if err := r.engine.remove(ctx, id); err != nil {
			return err
		}
	}
	if err := r.tearDownNetwork(ctx, pod.UID); err != nil {
		return err
	}
	return mount.Remove(dirs.started(), dirs.shm())
}

func (r *ociRuntime) Dial(ctx context.Context, pod *v1.Pod, port int32) (io.ReadWriteCloser, error) {
	return r.podDirs(pod.UID).namespaces().Dial(ctx, port)
}

// podDirs are a pod's two folders. Containers see only what is mounted from them.
type podDirs struct {
	// run is a tmpfs of the pod's own. For a pod that an older agent started, it is
	// a folder on the node's.
	run string
	// disk counts as the pod's ephemeral storage.
	disk string
}

func (r *ociRuntime) podDirs(uid types.UID) podDirs {
	return podDirs{run: filepath.Join(r.runDir, "pods", string(uid)), disk: filepath.Join(r.diskDir, string(uid))}
}

func (d podDirs) shm() string             { return filepath.Join(d.run, "shm") }
func (d podDirs) bundles() string         { return filepath.Join(d.run, "containers") }
func (d podDirs) bundle(id string) string { return filepath.Join(d.bundles(), id) }
func (d podDirs) started() string         { return filepath.Join(d.run, "started") }

// lastSpec is the configuration of the container's last run that has ended. It holds the values of Secrets.
func (d podDirs) lastSpec(container string) string {
	return filepath.Join(d.run, container+".last.json")
}

// volume is the volume's folder, or a link to where it really is.
func (d podDirs) volume(name string) string { return filepath.Join(d.run, "volumes", name) }

// groups has a file for each group that a volume adds to the pod, named by its ID.
func (d podDirs) groups() string { return filepath.Join(d.run, "groups") }

// copies holds a run's image volumes and its subPaths of ConfigMaps.
func (d podDirs) copies(id string) string { return filepath.Join(d.disk, "copies", id) }

func (d podDirs) configMap(name string) string { return filepath.Join(d.disk, "configmaps", name) }

// Containers can write to these, so they are not on the tmpfs.
func (d podDirs) emptyDirs() string        { return filepath.Join(d.disk, "volumes") }
func (d podDirs) etc(name string) string   { return filepath.Join(d.disk, "etc", name) }
func (d podDirs) message(id string) string { return filepath.Join(d.disk, "messages", id) }

// makeSandbox makes the pod's folders and mounts its tmpfs. It is called concurrently for each volume.
func (r *ociRuntime) makeSandbox(pod *v1.Pod) error {
	dirs := r.podDirs(pod.UID)
	_, err, _ := r.sandboxMaker.Do(string(pod.UID), func() (any, error) {
		// A mount would hide what an older agent put there.
		if exists(dirs.volume("")) {
			return nil, nil
		}
		// The folder on disk comes first, as Sandboxes finds a pod by it.
		if err := os.MkdirAll(dirs.disk, 0o700); err != nil {
			return nil, err
		}
		if err := mount.EnsurePodTmpfs(dirs.run, pod, r.facts.node.Capacity.Memory().Value()); err != nil {
			return nil, err
		}
		for _, dir := range []string{dirs.etc(""), dirs.message(""), dirs.volume("")} {
			if err := os.MkdirAll(dir, 0o700); err != nil {
				return nil, err
			}
		}
		return nil, nil
	})
	return err
}

// checkTmpfsSpace returns an error unless the pod's tmpfs can hold these bytes and the OCI runtime's
// own files. The container then waits with a clear message, instead of failing inside the runtime.
func (d podDirs) checkTmpfsSpace(bytes int) error {
	const spareBytes, spareFiles = 1 << 20, 64
	var stat unix.Statfs_t
	if err := unix.Statfs(d.run, &stat); err != nil {
		return err
	}
	if stat.Bavail*uint64(stat.Bsize) < uint64(bytes)+spareBytes || stat.Files > 0 && stat.Ffree < spareFiles {
		return volume.ExplainFull(d.run, fmt.Errorf("the container's command and variables take %d bytes: %w", bytes, unix.ENOSPC))
	}
	return nil
}

// removeRunFolders deletes what was made for one run of a container.
func (r *ociRuntime) removeRunFolders(ctx context.Context, c supervisor.Container) error {
	dirs := r.podDirs(c.Pod.UID)
	return r.mountCalls.Run(ctx, dirs.bundle(c.ID), mount.RemovalTimeout, func(context.Context, func()) error {
		return mount.Remove(dirs.root(c.ID), dirs.bundle(c.ID), dirs.copies(c.ID), dirs.message(c.ID))
	})
}

// removeSandbox undoes makeSandbox, with all that has been put there since.
func (r *ociRuntime) removeSandbox(ctx context.Context, uid types.UID) error {
	dirs := r.podDirs(uid)
	return r.mountCalls.Run(ctx, dirs.disk, mount.RemovalTimeout, func(context.Context, func()) error {
		// The mounts inside go first. If the state directory is a bind mount, their
		// copies at its other path would otherwise stay, and keep the folder busy.
		if err := mount.EmptyFolder(unix.AT_FDCWD, dirs.run); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return mount.Remove(dirs.namespaces().Roots(), dirs.run, dirs.disk)
	})
}
