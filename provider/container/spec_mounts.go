//go:build linux

package container

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"github.com/opencontainers/runtime-spec/specs-go"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/image"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

// containerMount is a mount of the container, with what is known of its source.
type containerMount struct {
	specs.Mount
	// isFile is set if the source is not a folder.
	isFile bool
	// updated says that the source is a volume whose files volume.Write replaces.
	updated bool
	// recursiveReadOnly says that the mounts below the source must be read-only too.
	recursiveReadOnly bool
	// origin is the source's path before it was pinned or copied. It is the key for mountCalls.
	origin string
}

// setMounts gives the container its volumes, and the usual file systems and files
// wherever no volume takes their place.
func (b *specBuilder) setMounts(ctx context.Context) error {
	volumes, err := b.volumeMounts(ctx)
	if err != nil {
		return err
	}
	if volumes, err = b.withDeviceMounts(ctx, volumes); err != nil {
		return err
	}
	taken := sets.New[string]()
	for _, m := range volumes {
		taken.Insert(m.Destination)
	}
	// The host's /dev brings its own pts and shm.
	hostDev := taken.Has("/dev")
	fromImage, err := b.imageVolumes(ctx, volumes)
	if err != nil {
		return err
	}
	for _, m := range fromImage {
		taken.Insert(m.Destination)
	}
	message := bind(b.dirs.message(b.request.ID), cmp.Or(b.request.Spec.TerminationMessagePath, v1.TerminationMessagePathDefault), false)
	if err := mount.WriteFile(message.Source, nil, 0o666); err != nil {
		return err
	}
	var mounts []containerMount
	for _, m := range b.systemMounts() {
		if !taken.Has(m.Destination) && (!hostDev || !volume.Within(m.Destination, "/dev")) {
			mounts = append(mounts, containerMount{Mount: m, isFile: volume.Within(m.Source, b.dirs.etc(""))})
		}
	}
	if !taken.Has(message.Destination) {
		mounts = append(mounts, containerMount{Mount: message, isFile: true})
	}
	mounts = slices.Concat(mounts, fromImage, volumes)
	slices.SortStableFunc(mounts, func(a, b containerMount) int {
		return cmp.Compare(strings.Count(a.Destination, "/"), strings.Count(b.Destination, "/"))
	})
	if err := b.makeMountPoints(ctx, mounts); err != nil {
		return err
	}
	for i, m := range mounts {
		if m.recursiveReadOnly {
			if m.Source, _, err = b.pin(ctx, "/", m.Source, "read-only-"+strconv.Itoa(i), mount.BindTreeReadOnly); err != nil {
				return fmt.Errorf("making %s recursively read-only: %w", m.Destination, err)
			}
		}
		b.spec.Mounts = append(b.spec.Mounts, m.Mount)
	}
	return nil
}

func accessOption(readOnly bool) string {
	if readOnly {
		return "ro"
	}
	return "rw"
}

func bind(source, destination string, readOnly bool) specs.Mount {
	return specs.Mount{
		Type: "bind", Source: source, Destination: path.Join("/", destination),
		Options: []string{"rprivate", "rbind", accessOption(readOnly)},
	}
}

func (b *specBuilder) systemMounts() []specs.Mount {
	special := func(kind, destination string, options ...string) specs.Mount {
		return specs.Mount{Type: kind, Source: kind, Destination: destination, Options: append([]string{"nosuid"}, options...)}
	}
	shm := b.dirs.shm()
	if b.request.Pod.Spec.HostIPC {
		shm = "/dev/shm"
	}
	mounts := []specs.Mount{
		special("proc", "/proc", "noexec", "nodev"),
		special("tmpfs", "/dev", "strictatime", "mode=755", "size=65536k"),
		special("devpts", "/dev/pts", "noexec", "newinstance", "ptmxmode=0666", "mode=0620", "gid=5"),
		special("mqueue", "/dev/mqueue", "noexec", "nodev"),
		special("sysfs", "/sys", "noexec", "nodev", accessOption(!b.privileged())),
		special("cgroup", "/sys/fs/cgroup", "noexec", "nodev", "relatime", accessOption(!b.privileged())),
		bind(shm, "/dev/shm", false),
		bind(b.dirs.etc("hosts"), "/etc/hosts", false),
	}
	for _, name := range []string{"hostname", "resolv.conf"} {
		mounts = append(mounts, bind(b.dirs.etc(name), "/etc/"+name, b.spec.Root.Readonly))
	}
	return mounts
}

// inImage resolves a path in the container through the image's symlinks.
func (b *specBuilder) inImage(name string) string {
	resolved, err := securejoin.SecureJoin(b.rootfs.Path, name)
	if err != nil {
		return name
	}
	return path.Join("/", strings.TrimPrefix(resolved, b.rootfs.Path))
}

func (b *specBuilder) volumeMounts(ctx context.Context) ([]containerMount, error) {
	volumes := make(map[string]*v1.Volume, len(b.request.Pod.Spec.Volumes))
	for i := range b.request.Pod.Spec.Volumes {
		volumes[b.request.Pod.Spec.Volumes[i].Name] = &b.request.Pod.Spec.Volumes[i]
	}
	mounts := make([]containerMount, len(b.env.VolumeMounts))
	for i, asked := range b.env.VolumeMounts {
		var err error
		if mounts[i], err = b.volumeMount(ctx, volumes[asked.Name], asked, "subpath-"+strconv.Itoa(i)); err != nil {
			return nil, fmt.Errorf("volumeMount %q: %w", asked.Name, err)
		}
	}
	return mounts, nil
}

// volumeMount prepares one mount. A subPath is pinned or copied under the given name.
func (b *specBuilder) volumeMount(ctx context.Context, spec *v1.Volume, asked v1.VolumeMount, name string) (containerMount, error) {
	if spec == nil {
		return containerMount{}, errors.New("the pod has no such volume")
	}
	if isImageVolume(*spec) {
		return b.imageVolumeMount(asked)
	}
	m := containerMount{Mount: bind("", asked.MountPath, asked.ReadOnly || podspec.HasFiles(spec) || isReadOnlyClaim(spec))}
	var err error
	if m.Source, m.isFile, err = b.findVolume(ctx, spec); err != nil {
		return containerMount{}, err
	}
	if err := errors.Join(b.setPropagation(&m, asked), b.setRecursiveReadOnly(&m, asked)); err != nil {
		return containerMount{}, err
	}
	m.origin = filepath.Join(m.Source, asked.SubPath)
	switch {
	case m.origin == m.Source:
		m.updated = podspec.HasFiles(spec)
	case spec.ConfigMap != nil:
		m.Source, m.isFile, err = mount.CopySubPath(ctx, m.Source, asked.SubPath, filepath.Join(b.dirs.copies(b.request.ID), name))
	case podspec.HasFiles(spec):
		m.Source, m.isFile, err = mount.CopySubPath(ctx, m.Source, asked.SubPath, filepath.Join(b.dirs.bundle(b.request.ID), name))
		err = volume.ExplainFull(b.dirs.run, err)
	default:
		m.Source, m.isFile, err = b.pin(ctx, m.Source, asked.SubPath, name, mount.BindTree)
	}
	switch {
	case err == nil:
		return m, nil
	case b.env.SecretSubPath:
		return containerMount{}, fmt.Errorf("failed to prepare subPath: %w", provider.Withhold(err))
	default:
		return containerMount{}, fmt.Errorf("failed to prepare subPath %q: %w", asked.SubPath, err)
	}
}

// findVolume returns the volume's real path. It fails for a hung file system, which would block the OCI runtime.
func (b *specBuilder) findVolume(ctx context.Context, spec *v1.Volume) (source string, isFile bool, err error) {
	linked, err := os.Readlink(b.dirs.volume(spec.Name))
	if err != nil {
		linked = b.dirs.volume(spec.Name)
	}
	var resolved string
	var info fs.FileInfo
	if err := b.runtime.mountCalls.Run(ctx, linked, mount.VolumeTimeout, func(ctx context.Context, _ func()) (err error) {
		if spec.HostPath != nil {
			// It may have been deleted since the pod's start.
			if err := checkHostPath(ctx, spec.HostPath); err != nil {
				return err
			}
		}
		if resolved, err = filepath.EvalSymlinks(linked); err == nil {
			info, err = os.Stat(resolved)
		}
		return err
	}); err != nil {
		return "", false, err
	}
	return resolved, !info.IsDir(), nil
}

func (b *specBuilder) setPropagation(m *containerMount, asked v1.VolumeMount) (err error) {
	mode := ptr.Deref(asked.MountPropagation, v1.MountPropagationNone)
	switch mode {
	case v1.MountPropagationBidirectional:
		m.Options[0] = "rshared"
		b.spec.Linux.RootfsPropagation = "rshared"
	case v1.MountPropagationHostToContainer:
		m.Options[0] = "rslave"
		b.spec.Linux.RootfsPropagation = cmp.Or(b.spec.Linux.RootfsPropagation, "rslave")
	default:
		return nil
	}
	if b.hostMounts == nil {
		if b.hostMounts, err = mount.ReadTable(); err != nil {
			return err
		}
	}
	return b.hostMounts.CheckShared(m.Source, mode == v1.MountPropagationHostToContainer)
}

func (b *specBuilder) setRecursiveReadOnly(m *containerMount, asked v1.VolumeMount) error {
	switch mode := ptr.Deref(asked.RecursiveReadOnly, v1.RecursiveReadOnlyDisabled); {
	case mode == v1.RecursiveReadOnlyDisabled:
	case b.runtime.facts.recursiveReadOnly:
		m.recursiveReadOnly = true
		b.recursiveReadOnly = append(b.recursiveReadOnly, asked.MountPath)
	case mode == v1.RecursiveReadOnlyEnabled:
		return fmt.Errorf("volume %q requested recursive read-only mode, but it is not supported by the runtime: it needs Linux 5.12", asked.Name)
	}
	return nil
}

// imageVolumes gives each VOLUME of the image a folder on disk for this run, which
// starts as a copy of what the image has there. As under containerd, only a
// volumeMount at the very same path takes its place.
func (b *specBuilder) imageVolumes(ctx context.Context, volumes []containerMount) ([]containerMount, error) {
	if len(b.rootfs.Config.Volumes) == 0 {
		return nil, nil
	}
	dir := b.dirs.copies(b.request.ID)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	taken := sets.New("/")
	for _, m := range volumes {
		taken.Insert(b.inImage(m.Destination))
	}
	var mounts []containerMount
	for i, name := range slices.Sorted(maps.Keys(b.rootfs.Config.Volumes)) {
		resolved := b.inImage(path.Join("/", name))
		if taken.Has(resolved) {
			continue
		}
		taken.Insert(resolved)
		source := filepath.Join(dir, "image-"+strconv.Itoa(i))
		isFile, err := mount.CopyOut(ctx, b.rootfs.Path, resolved, source, 0o755, image.CopyAttributes)
		if err != nil {
			return nil, fmt.Errorf("the image's volume %s: %w", name, err)
		}
		mounts = append(mounts, containerMount{Mount: bind(source, name, false), isFile: isFile})
	}
	return mounts, nil
}

// makeMountPoints makes the mount points that lie inside read-only volumes, which
// runc cannot do. The mounts are in the order in which the runtime makes them.
func (b *specBuilder) makeMountPoints(ctx context.Context, mounts []containerMount) error {
	// One folder may have two names, as /run and /var/run.
	earlier := make(map[string]*containerMount, len(mounts))
	for i := range mounts {
		inner := &mounts[i]
		if inner.Type != "bind" {
			earlier[inner.Destination] = inner
			continue
		}
		resolved := b.inImage(inner.Destination)
		outer, inside := mount.Enclosing(earlier, inner.Destination)
		if outer == nil {
			outer, inside = mount.Enclosing(earlier, resolved)
		}
		earlier[inner.Destination], earlier[resolved] = inner, inner
		if outer == nil || outer.origin == "" || outer.isFile || !slices.Contains(outer.Options, accessOption(true)) {
			continue
		}
		err := b.runtime.mountCalls.Run(ctx, outer.origin, mount.VolumeTimeout, func(ctx context.Context, _ func()) error {
			if outer.updated {
				return volume.MakeMountPoint(ctx, outer.Source, inside, inner.isFile)
			}
			return mount.MakeMountPoint(ctx, outer.Source, inside, inner.isFile)
		})
		if err != nil {
			if b.env.SecretSubPath {
				err = provider.Withhold(err)
			}
			return fmt.Errorf("making the mount point %s inside the read-only %s: %w", inner.Destination, outer.Destination, err)
		}
	}
	return nil
}

// pin mounts a path inside root in the bundle, where the pod cannot redirect it.
func (b *specBuilder) pin(ctx context.Context, root, inside, name string, attach mount.Attach) (source string, isFile bool, err error) {
	pins := mount.Pins{Dir: b.dirs.pins(b.request.ID), Calls: &b.runtime.mountCalls}
	return pins.SubPath(ctx, root, inside, name, attach)
}
