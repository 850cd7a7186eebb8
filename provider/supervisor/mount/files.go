//go:build linux

package mount

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

// FileOwner says who owns the files of a ConfigMap, Secret, downward API or projected volume, as the kubelet does.
func FileOwner(pod *v1.Pod, spec *v1.Volume) volume.Owner {
	owner := volume.Owner{FSGroup: supervisor.PodSecurity(pod).FSGroup}
	if spec.Projected != nil && slices.ContainsFunc(spec.Projected.Sources, func(p v1.VolumeProjection) bool { return p.ServiceAccountToken != nil }) {
		owner.TokenUID = soleUser(pod)
	}
	return owner
}

// soleUser is the runAsUser of all the pod's init and main containers, if they have the same.
func soleUser(pod *v1.Pod) *int64 {
	user := supervisor.Security(pod, &pod.Spec.Containers[0]).RunAsUser
	for _, containers := range [][]v1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range containers {
			if user == nil || !ptr.Equal(user, supervisor.Security(pod, &containers[i]).RunAsUser) {
				return nil
			}
		}
	}
	return user
}

// WriteFile gives the file exactly this mode, whatever the umask.
func WriteFile(path string, data []byte, mode fs.FileMode) error {
	if err := os.WriteFile(path, data, mode); err != nil {
		return err
	}
	return os.Chmod(path, mode)
}

// MakeFile creates an empty file without opening it. Every child process closes its
// inherited descriptors at exec, and on a hung file system that close would block.
func MakeFile(dir int, name string) error {
	if err := unix.Mknodat(dir, name, unix.S_IFREG|0o644, 0); err != nil && !errors.Is(err, fs.ErrExist) {
		return &fs.PathError{Op: "create", Path: name, Err: err}
	}
	return nil
}

// Enclosing returns the nearest mount above a path, if any, and the path inside it.
func Enclosing[M any](mounts map[string]*M, name string) (*M, string) {
	for dir := path.Dir(name); dir != "/"; dir = path.Dir(dir) {
		if outer := mounts[dir]; outer != nil {
			return outer, strings.TrimPrefix(name, dir+"/")
		}
	}
	return nil, ""
}

// MakeMountPoint makes a folder or a file in dir. It leaves a path that leads out of the volume to the runtime, which
// knows where it ends in the container.
func MakeMountPoint(ctx context.Context, dir, name string, isFile bool) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	if _, err := root.Lstat(name); !errors.Is(err, fs.ErrNotExist) || ctx.Err() != nil {
		return ctx.Err()
	}
	if err := volume.MakeFolders(root, path.Dir(name), 0o755); err != nil {
		return err
	}
	if !isFile {
		return volume.MakeFolders(root, name, 0o755)
	}
	parent, err := root.OpenFile(path.Dir(name), unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer parent.Close()
	return MakeFile(int(parent.Fd()), path.Base(name))
}
