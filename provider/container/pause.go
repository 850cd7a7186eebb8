//go:build linux

package container

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/opencontainers/runtime-spec/specs-go"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
)

// pauseUser is the user of Kubernetes' own pause image.
const pauseUser = 65535

func pauseID(pod *v1.Pod) string { return supervisor.RunPrefix(pod.UID) + "pause" }

// ensurePause returns the PID of the pause container of a pod with shareProcessNamespace.
// Unlike the other namespaces, a PID namespace needs a process to keep it alive. The pause
// container runs this binary in an empty root, so a pod that can ptrace it gains nothing.
func (r *ociRuntime) ensurePause(ctx context.Context, pod *v1.Pod) (int, error) {
	pid, err, _ := r.pauseStarter.Do(string(pod.UID), func() (any, error) { return r.findOrStartPause(ctx, pod) })
	return pid.(int), err
}

func (r *ociRuntime) findOrStartPause(ctx context.Context, pod *v1.Pod) (int, error) {
	id := pauseID(pod)
	bundle := r.podDirs(pod.UID).bundle(id)
	pidFile := filepath.Join(bundle, "pid")
	// Replacing a live pause container would kill the whole pod. So a failed state command
	// means that it is gone only if it was never started, or its cgroup is empty.
	pid, err := r.runningPID(ctx, id)
	if _, refused := errors.AsType[*exec.ExitError](err); refused {
		if used, _ := r.cgroups.Usage(pod, id); used.Processes == 0 || !exists(pidFile) {
			err = nil
		}
	}
	if pid != 0 || err != nil {
		return pid, err
	}
	if err := errors.Join(os.RemoveAll(pidFile), r.engine.remove(ctx, id)); err != nil {
		return 0, err
	}
	spec, err := r.pauseSpec(pod, id)
	if err != nil {
		return 0, err
	}
	if err := os.MkdirAll(spec.Root.Path, 0o700); err != nil {
		return 0, err
	}
	if err := errors.Join(os.Chmod(spec.Root.Path, 0o755), r.putPauseInUserNamespace(ctx, pod, spec)); err != nil {
		return 0, err
	}
	if err := writeSpec(bundle, spec); err != nil {
		return 0, err
	}
	// It has no output to keep and no exit to record, so the keeper is not asked.
	log := filepath.Join(bundle, "log")
	if err := r.engine.call(ctx, nil, nil, "--log", log, "--log-format", "json", "run", "--detach", "--pid-file", pidFile, "--bundle", bundle, id); err != nil {
		return 0, fmt.Errorf("%w: %s", err, keeper.RuntimeError(log))
	}
	if pid, err := r.runningPID(ctx, id); pid != 0 || err != nil {
		return pid, err
	}
	return 0, errors.New("its first process ended at once; is this binary statically linked, and executable by all users?")
}

// putPauseInUserNamespace makes the pod's user namespace, if it has one, the owner of its PID namespace.
func (r *ociRuntime) putPauseInUserNamespace(ctx context.Context, pod *v1.Pod, spec *specs.Spec) error {
	if !hasUserNamespace(pod) {
		return nil
	}
	run, err := r.newUserRun(pod, pauseID(pod))
	if err != nil {
		return err
	}
	// The runtime makes the mount points as the pod's root.
	root, binary := run.users.IDs.Root(), &spec.Mounts[len(spec.Mounts)-1]
	return errors.Join(os.Chown(spec.Root.Path, root, root), run.pin(ctx, &binary.Source, pauseCommand, mount.BindTree), run.join(ctx, spec))
}

// runningPID is zero for a container that does not run.
func (r *ociRuntime) runningPID(ctx context.Context, id string) (int, error) {
	out, err := r.engine.run(ctx, "state", id)
	if err != nil {
		return 0, err
	}
	var state specs.State
	if err := json.Unmarshal(out, &state); err != nil || state.Status != specs.StateRunning {
		return 0, err
	}
	return state.Pid, nil
}

func (r *ociRuntime) pauseSpec(pod *v1.Pod, id string) (*specs.Spec, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	dirs := r.podDirs(pod.UID)
	linux := &specs.Linux{
		CgroupsPath: r.cgroups.ContainerPath(pod, id),
		Resources:   &specs.LinuxResources{Devices: []specs.LinuxDeviceCgroup{{Access: "rwm"}}},
		Namespaces: []specs.LinuxNamespace{
			{Type: specs.PIDNamespace}, {Type: specs.MountNamespace}, {Type: specs.IPCNamespace}, {Type: specs.UTSNamespace},
		},
	}
	if !pod.Spec.HostNetwork {
		// Programs read their network's state from /proc/1/net.
		linux.Namespaces = append(linux.Namespaces, specs.LinuxNamespace{Type: specs.NetworkNamespace, Path: dirs.namespaces().Network()})
	}
	maskKernelPaths(linux)
	return &specs.Spec{
		Version: ociVersion,
		Root:    &specs.Root{Path: filepath.Join(dirs.bundle(id), "rootfs"), Readonly: true},
		Process: &specs.Process{
			Args: []string{"/pause", pauseCommand}, Env: []string{"GOMAXPROCS=1"}, Cwd: "/",
			User: specs.User{UID: pauseUser, GID: pauseUser}, Capabilities: &specs.LinuxCapabilities{}, NoNewPrivileges: true,
		},
		Mounts: []specs.Mount{
			{Type: "proc", Source: "proc", Destination: "/proc", Options: []string{"nosuid", "noexec", "nodev"}},
			{Type: "tmpfs", Source: "tmpfs", Destination: "/dev", Options: []string{"nosuid", "mode=755", "size=64k"}},
			bind(self, "/pause", true),
		},
		Linux: linux,
	}, nil
}
