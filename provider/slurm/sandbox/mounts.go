//go:build linux

package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

// Mount is a bind mount of a container.
type Mount struct {
	// Source lies in one of the job's two folders, under a name of letters, digits and "-_.". No container can redirect it.
	Source string
	// Target is clean and absolute, and otherwise the pod's own text.
	Target   string
	ReadOnly bool

	// isFile is set if the source is not a folder.
	isFile bool
	// updated says that the source is a volume whose files volume.Write replaces.
	updated bool
}

// WritableDir is a folder on the scratch disk for what the run writes outside its volumes. Mounts makes it.
func (s *Sandbox) WritableDir(c supervisor.Container) string {
	return filepath.Join(s.runOnDisk(c), "writable")
}

// MessageFile is the run's termination log.
func (s *Sandbox) MessageFile(c supervisor.Container) string {
	return filepath.Join(s.runOnDisk(c), "termination-log")
}

// Release removes all that was made for the run.
func (s *Sandbox) Release(c supervisor.Container) error {
	return mount.Remove(s.runInMemory(c), s.runOnDisk(c))
}

func (s *Sandbox) runOnDisk(c supervisor.Container) string {
	return filepath.Join(s.disk, "runs", c.ID)
}

// runInMemory holds the run's pins, and its copies of subPaths.
func (s *Sandbox) runInMemory(c supervisor.Container) string {
	return filepath.Join(s.memory, "runs", c.ID)
}

// Mounts prepares the run's volumes, and the usual files wherever no volume takes their place. They are in
// the order in which to mount them, and each mount point that lies inside a read-only mount exists.
func (s *Sandbox) Mounts(ctx context.Context, c supervisor.Container, asked []v1.VolumeMount) ([]Mount, error) {
	// An earlier attempt may have left pins.
	if err := errors.Join(mount.Remove(s.runInMemory(c)), os.MkdirAll(s.WritableDir(c), 0o700)); err != nil {
		return nil, err
	}
	if err := mount.WriteFile(s.MessageFile(c), nil, 0o666); err != nil {
		return nil, err
	}
	var mounts []Mount
	for i, one := range asked {
		m, err := s.volumeMount(ctx, c, one, strconv.Itoa(i))
		if err != nil {
			return nil, fmt.Errorf("volumeMount %q: %w", one.Name, err)
		}
		mounts = append(mounts, m)
	}
	for _, usual := range s.usualMounts(c) {
		if !slices.ContainsFunc(mounts, func(m Mount) bool { return m.Target == usual.Target }) {
			mounts = append(mounts, usual)
		}
	}
	slices.SortStableFunc(mounts, func(a, b Mount) int { return cmp.Compare(strings.Count(a.place(), "/"), strings.Count(b.place(), "/")) })
	if err := s.makeMountPoints(ctx, mounts); err != nil {
		return nil, err
	}
	return mounts, nil
}

func (s *Sandbox) usualMounts(c supervisor.Container) []Mount {
	readOnlyRoot := ptr.Deref(supervisor.Security(c.Pod, c.Spec).ReadOnlyRootFilesystem, false)
	message := path.Join("/", cmp.Or(c.Spec.TerminationMessagePath, v1.TerminationMessagePathDefault))
	return []Mount{
		{Source: s.shm(), Target: "/dev/shm"},
		{Source: s.etc("hosts"), Target: "/etc/hosts", isFile: true},
		{Source: s.etc("hostname"), Target: "/etc/hostname", isFile: true, ReadOnly: readOnlyRoot},
		{Source: s.etc("resolv.conf"), Target: "/etc/resolv.conf", isFile: true, ReadOnly: readOnlyRoot},
		{Source: s.MessageFile(c), Target: message, isFile: true},
	}
}

// volumeMount prepares one mount. What it pins or copies has the suffix in its name.
func (s *Sandbox) volumeMount(ctx context.Context, c supervisor.Container, asked v1.VolumeMount, suffix string) (Mount, error) {
	spec := podspec.Volume(c.Pod, asked.Name)
	pins := mount.Pins{Dir: filepath.Join(s.runInMemory(c), "pins"), Calls: &s.calls}
	m := Mount{Source: s.volumeDir(spec), Target: path.Join("/", asked.MountPath), ReadOnly: asked.ReadOnly || podspec.HasFiles(spec)}
	var err error
	if spec.HostPath != nil {
		if m.Source, m.isFile, err = s.pinHostPath(ctx, pins, spec.HostPath, "hostpath-"+suffix); err != nil {
			return Mount{}, err
		}
	}
	switch name := "subpath-" + suffix; {
	case path.Clean(asked.SubPath) == ".":
		m.updated = podspec.HasFiles(spec)
	case podspec.HasFiles(spec):
		m.Source, m.isFile, err = mount.CopySubPath(ctx, m.Source, asked.SubPath, filepath.Join(s.runInMemory(c), name))
		err = volume.ExplainFull(s.memory, err)
	default:
		m.Source, m.isFile, err = pins.SubPath(ctx, m.Source, asked.SubPath, name, mount.BindTree)
	}
	if err != nil {
		return Mount{}, fmt.Errorf("failed to prepare subPath %q: %w", asked.SubPath, err)
	}
	return m, nil
}

// makeMountPoints makes those that lie inside read-only mounts, which the container's start cannot do.
func (s *Sandbox) makeMountPoints(ctx context.Context, mounts []Mount) error {
	earlier := make(map[string]*Mount, len(mounts))
	for i, inner := range mounts {
		outer, inside := mount.Enclosing(earlier, inner.place())
		earlier[inner.place()] = &mounts[i]
		if outer == nil || !outer.ReadOnly || outer.isFile {
			continue
		}
		err := s.calls.Run(ctx, outer.Source, mount.VolumeTimeout, func(ctx context.Context, _ func()) error {
			if outer.updated {
				return volume.MakeMountPoint(ctx, outer.Source, inside, inner.isFile)
			}
			return mount.MakeMountPoint(ctx, outer.Source, inside, inner.isFile)
		})
		if err != nil {
			return fmt.Errorf("making the mount point %s inside the read-only %s: %w", inner.Target, outer.Target, err)
		}
	}
	return nil
}

// place is where the mount ends up. The image's links are not known yet, but nearly all have this
// one, by which a Secret at /run/secrets holds the service-account token's mount point.
func (m Mount) place() string {
	if volume.Within(m.Target, "/var/run") {
		return strings.TrimPrefix(m.Target, "/var")
	}
	return m.Target
}
