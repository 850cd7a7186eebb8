package process

import (
	"context"
	"errors"
	"os"
	"slices"
	"syscall"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor/envfile"
)

// envFileReader follows only relative links that stay in the volume. A pod's user can make no device node.
func (r *hostRuntime) envFileReader(pod *v1.Pod) envfile.Read {
	return func(_ context.Context, volume, path string) ([]byte, error) {
		root, err := os.OpenRoot(r.volumeDir(pod, volume))
		if err != nil {
			return nil, err
		}
		defer root.Close()
		file, err := root.OpenFile("./"+path, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		info, err := file.Stat()
		if err != nil {
			return nil, err
		}
		if err := envfile.CheckRegular(info); err != nil {
			return nil, err
		}
		// Some hosts let a user make a hard link to a file that it cannot read, and that a root agent can.
		if r.users != nil && !r.runsAs(pod, info.Sys().(*syscall.Stat_t).Uid) {
			return nil, errors.New("it belongs to none of the pod's users")
		}
		return envfile.ReadAll(file)
	}
}

// runsAs reports whether any container of a root agent's pod has the user.
func (r *hostRuntime) runsAs(pod *v1.Pod, uid uint32) bool {
	own, hasUser := r.podUser(pod.UID)
	return hasUser && slices.ContainsFunc(podspec.Containers(pod), func(c podspec.Container) bool {
		return containerUser(pod, c.Container, own).UID == uid
	})
}
