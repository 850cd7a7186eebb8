package process

import (
	"os"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/supervisor/hostpath"
)

// findHostPath does not touch the path. Any error but hostpath.ErrUnresolved is a reason to refuse the pod.
func (r *hostRuntime) findHostPath(spec *v1.HostPathVolumeSource) (hostpath.Path, error) {
	found, err := r.allowed.Find(spec, r.ownFolders())
	if err == nil && r.users != nil {
		found.Created = func(made *os.File) error { return share(made, r.users.cacheGroup()) }
	}
	return found, err
}

func (r *hostRuntime) prepareHostPath(pod *v1.Pod, spec *v1.Volume) error {
	place, err := r.findHostPath(spec.HostPath)
	if err != nil {
		return err
	}
	if err := place.Ensure(); err != nil || r.users == nil {
		return err
	}
	return r.recordCache(pod, spec.Name, place.String())
}
