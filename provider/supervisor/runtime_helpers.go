package supervisor

import (
	"errors"
	"io/fs"
	"os"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// MakeEmptyDir makes a folder that any user of the pod can write to, and applies fsGroup.
func MakeEmptyDir(pod *v1.Pod, dir string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	group := PodSecurity(pod).FSGroup
	if group == nil {
		return os.Chmod(dir, 0o777)
	}
	return errors.Join(os.Chown(dir, -1, int(*group)), os.Chmod(dir, 0o777|fs.ModeSetgid))
}

// ListSandboxes is Sandboxer.Sandboxes for a folder that has one entry for each pod, named by its UID.
func ListSandboxes(dir string) ([]types.UID, error) {
	entries, err := os.ReadDir(dir)
	uids := make([]types.UID, len(entries))
	for i, entry := range entries {
		uids[i] = types.UID(entry.Name())
	}
	return uids, err
}
