package supervisor

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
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

// RemoveTree also removes the read-only folders that a pod made, as Go's module
// cache is. Root needs no such help, so it never changes a mode here.
func RemoveTree(path string) error {
	err := os.RemoveAll(path)
	if !errors.Is(err, fs.ErrPermission) || os.Geteuid() == 0 {
		return err
	}
	// Through os.Root, as a process that escaped may swap a folder for a link.
	root, err := os.OpenRoot(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer root.Close()
	err = fs.WalkDir(root.FS(), filepath.Base(path), func(name string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return err
		}
		return root.Chmod(name, 0o700)
	})
	if err != nil {
		return err
	}
	return os.RemoveAll(path)
}

// ListSandboxes is Sandboxer.Sandboxes for a folder that has one entry for each pod, named by its UID.
// The folder need not exist yet.
func ListSandboxes(dir string) ([]types.UID, error) {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	uids := make([]types.UID, len(entries))
	for i, entry := range entries {
		uids[i] = types.UID(entry.Name())
	}
	return uids, err
}

// checkNames refuses names that no API server gives, and that cannot be part of a run's ID or of a path.
func checkNames(pod *v1.Pod) error {
	names := []string{string(pod.UID)}
	for _, ctr := range PodContainers(pod) {
		names = append(names, ctr.Name)
	}
	for _, name := range names {
		if name == "" || name[0] == '.' || strings.ContainsAny(name, "_/") {
			return fmt.Errorf("%q cannot be a pod's UID or a container's name: use letters, digits and hyphens", name)
		}
	}
	return nil
}

// PodSecurity is the pod's security context, empty if it has none.
func PodSecurity(pod *v1.Pod) v1.PodSecurityContext {
	return ptr.Deref(pod.Spec.SecurityContext, v1.PodSecurityContext{})
}

// Security is the container's security context, with the pod's filling its gaps.
func Security(pod *v1.Pod, container *v1.Container) v1.SecurityContext {
	own, shared := ptr.Deref(container.SecurityContext, v1.SecurityContext{}), PodSecurity(pod)
	own.RunAsUser = cmp.Or(own.RunAsUser, shared.RunAsUser)
	own.RunAsGroup = cmp.Or(own.RunAsGroup, shared.RunAsGroup)
	own.RunAsNonRoot = cmp.Or(own.RunAsNonRoot, shared.RunAsNonRoot)
	own.SELinuxOptions = cmp.Or(own.SELinuxOptions, shared.SELinuxOptions)
	own.SeccompProfile = cmp.Or(own.SeccompProfile, shared.SeccompProfile)
	own.AppArmorProfile = cmp.Or(own.AppArmorProfile, shared.AppArmorProfile)
	return own
}

// ExtraGroups are the pod's fsGroup and supplemental groups.
func ExtraGroups(pod *v1.Pod) []uint32 {
	var groups []uint32
	security := PodSecurity(pod)
	if security.FSGroup != nil {
		groups = append(groups, uint32(*security.FSGroup))
	}
	for _, group := range security.SupplementalGroups {
		groups = append(groups, uint32(group))
	}
	return groups
}
