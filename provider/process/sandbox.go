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
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/volume"
)

// sandbox is a pod's folder. Only the agent may write to it and to the folders
// named below, so a pod cannot redirect a path that a root agent goes on to use.
type sandbox string

const (
	volumesDir    = "volumes"    // one folder a volume
	containersDir = "containers" // each container's mount point, made anew for each run
	messagesDir   = "messages"   // each container's termination message
	tasksDir      = "tasks"      // how each container was launched, for exec
)

func (s sandbox) path(parts ...string) string {
	return filepath.Join(append([]string{string(s)}, parts...)...)
}

func (r *hostRuntime) sandbox(pod *v1.Pod) sandbox {
	return sandbox(filepath.Join(r.sandboxes, string(pod.UID)))
}

// ensureSandbox returns the pod's own UID; zero when the agent is not root and pods share its user.
func (r *hostRuntime) ensureSandbox(pod *v1.Pod) (uint32, error) {
	box := r.sandbox(pod)
	if err := os.MkdirAll(box.path(tasksDir), 0o700); err != nil {
		return 0, err
	}
	for _, name := range []string{volumesDir, containersDir, messagesDir} {
		if err := makeDir(box.path(name), 0o755); err != nil {
			return 0, err
		}
	}
	if r.users == nil {
		return 0, nil
	}
	own, err := r.users.assign(pod.UID, box)
	if err != nil {
		return 0, err
	}
	if err := os.Chown(box.path(), 0, int(own)); err != nil {
		return 0, err
	}
	return own, os.Chmod(box.path(), 0o750)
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
	fsGroup := supervisor.PodSecurity(pod).FSGroup
	target := supervisor.FileTarget{Dir: r.sandbox(pod).path(volumesDir, spec.Name), Owner: volume.Owner{FSGroup: fsGroup}}
	if r.users != nil {
		// The pod's user stands where root does in a container, and owns its files.
		target.Owner.UID = new(int64(containerUser(pod, &pod.Spec.Containers[0], own).UID))
	}
	if provider.HasFiles(spec) {
		return target, nil
	}
	return target, supervisor.MakeEmptyDir(pod, target.Dir)
}

func (r *hostRuntime) StartSandbox(_ context.Context, pod *v1.Pod, _ provider.Inputs) ([]string, error) {
	_, err := r.ensureSandbox(pod)
	return r.host.NodeIPs(), err
}

func (r *hostRuntime) HasSandbox(pod *v1.Pod) bool {
	_, err := os.Stat(r.sandbox(pod).path())
	return !errors.Is(err, fs.ErrNotExist)
}

func (r *hostRuntime) Sandboxes() ([]types.UID, error) { return supervisor.ListSandboxes(r.sandboxes) }

func (r *hostRuntime) StopSandbox(ctx context.Context, pod types.UID) error {
	if err := r.limits.removePod(ctx, pod); err != nil {
		return err
	}
	dir := filepath.Join(r.sandboxes, string(pod))
	if r.users == nil {
		return removeTree(dir)
	}
	if err := r.users.killAll(pod); err != nil {
		return err
	}
	if err := removeTree(dir); err != nil {
		return err
	}
	r.users.release(pod)
	return nil
}

// removeTree also removes the read-only folders that a pod made, as Go's module
// cache is. Root needs no such help, so it never changes a mode here.
func removeTree(path string) error {
	err := os.RemoveAll(path)
	if !errors.Is(err, fs.ErrPermission) || os.Geteuid() == 0 {
		return err
	}
	err = filepath.WalkDir(path, func(name string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return err
		}
		return os.Chmod(name, 0o700)
	})
	if err != nil {
		return err
	}
	return os.RemoveAll(path)
}
