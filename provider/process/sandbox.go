package process

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

// ensureSandbox returns the pod's own UID; zero when the agent is not root and pods share its user.
func (r *hostRuntime) ensureSandbox(pod *v1.Pod) (uint32, error) {
	box := r.layout.sandbox(pod.UID)
	if err := makeDir(box.path(messagesDir), 0o755); err != nil {
		return 0, err
	}
	if err := r.layout.memory.add(pod.UID); err != nil {
		return 0, err
	}
	disk, memory, scratch := r.layout.onDisk(pod.UID), r.layout.inMemory(pod.UID), r.scratch(pod)
	if err := errors.Join(
		makeDir(filepath.Join(disk, volumesDir), 0o755), makeDir(filepath.Join(memory, volumesDir), 0o755),
		makeDir(scratch.tmp, 0o777|fs.ModeSticky), makeDir(scratch.shm, 0o777|fs.ModeSticky),
		makeDir(r.layout.ipcNotes(pod.UID), 0o700),
	); err != nil || r.users == nil {
		return 0, err
	}
	own, err := r.users.assign(pod.UID, box)
	if err != nil {
		return 0, err
	}
	for _, dir := range []string{box.path(), disk, memory} {
		if err := os.Chown(dir, 0, int(own)); err != nil {
			return 0, err
		}
		if err := os.Chmod(dir, 0o750); err != nil {
			return 0, err
		}
	}
	return own, nil
}

// makeDir gives the folder exactly this mode, whatever the umask.
func makeDir(path string, mode fs.FileMode) error {
	if err := os.MkdirAll(path, 0o700); err != nil {
		return err
	}
	return os.Chmod(path, mode)
}

func (r *hostRuntime) PrepareVolume(_ context.Context, pod *v1.Pod, spec *v1.Volume, _ provider.Inputs) (supervisor.FileTarget, error) {
	own, err := r.ensureSandbox(pod)
	if err != nil {
		return supervisor.FileTarget{}, err
	}
	if spec.HostPath != nil {
		return supervisor.FileTarget{}, r.prepareHostPath(pod, spec)
	}
	target := supervisor.FileTarget{Dir: r.volumeDir(pod, spec.Name), Owner: volume.Owner{FSGroup: supervisor.PodSecurity(pod).FSGroup}}
	if r.users != nil {
		// The pod's user owns the files, as root does in a container.
		target.Owner.UID = new(int64(containerUser(pod, &pod.Spec.Containers[0], own).UID))
	}
	if podspec.HasFiles(spec) {
		return target, nil
	}
	return target, supervisor.MakeEmptyDir(pod, target.Dir)
}

// StartSandbox makes the folder of the task files. Nothing else does, so HasSandbox can look for it.
func (r *hostRuntime) StartSandbox(_ context.Context, pod *v1.Pod, _ provider.Inputs) ([]string, error) {
	if _, err := r.ensureSandbox(pod); err != nil {
		return nil, err
	}
	return r.host.NodeIPs(), makeDir(r.layout.tasks(pod.UID), 0o700)
}

func (r *hostRuntime) HasSandbox(pod *v1.Pod) bool {
	_, err := os.Stat(r.layout.tasks(pod.UID))
	return !errors.Is(err, fs.ErrNotExist)
}

func (r *hostRuntime) Addresses(*v1.Pod) []string { return r.host.NodeIPs() }

// SandboxProblem implements supervisor.SandboxChecker.
func (r *hostRuntime) SandboxProblem(pod *v1.Pod, _ []string) string {
	if r.HasSandbox(pod) {
		return ""
	}
	return "The host removed the pod's files in memory, as logind does when the agent's user logs out"
}

// ResetSandbox has nothing to undo, as the host has removed it all.
func (r *hostRuntime) ResetSandbox(context.Context, *v1.Pod) error { return nil }

func (r *hostRuntime) Sandboxes() ([]types.UID, error) { return supervisor.ListSandboxes(r.sandboxes) }

func (r *hostRuntime) StopSandbox(ctx context.Context, pod types.UID) error {
	if err := errors.Join(r.limits.cgroups.RemovePod(pod), r.limits.memory.kills.removePod(pod)); err != nil {
		return err
	}
	owner, hasUser := r.podUser(pod)
	if hasUser {
		// This also ends the processes that have escaped from their containers.
		if err := proc.KillUser(owner); err != nil {
			return err
		}
	}
	r.removeLeftovers(pod)
	if err := errors.Join(r.layout.memory.remove(pod), supervisor.RemoveTree(r.layout.onDisk(pod))); err != nil {
		return err
	}
	// This comes after the Secrets have gone, as a cache may be large, or its server slow.
	if hasUser {
		r.shareCaches(ctx, pod, owner)
	}
	if err := supervisor.RemoveTree(r.layout.sandbox(pod).path()); err != nil {
		return err
	}
	if hasUser {
		r.users.release(pod)
	}
	return nil
}
