//go:build linux

package container

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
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
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

// mount is a mount of the container, with what is known of its source.
type mount struct {
	specs.Mount
	// isFile says that the source is no folder.
	isFile bool
	// updated says that the source is a volume whose files volume.Write replaces.
	updated bool
	// recursiveReadOnly says that the mounts below the source must be read-only too.
	recursiveReadOnly bool
	// origin is the source's path before any pin, by which calls on it take turns.
	origin string
}

// setMounts gives the container its volumes, and the usual file systems and files
// wherever no volume takes their place.
func (b *builder) setMounts(ctx context.Context) error {
	volumes, err := b.volumeMounts(ctx)
	if err != nil {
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
	message := bind(b.box.message(b.ID), cmp.Or(b.Spec.TerminationMessagePath, v1.TerminationMessagePathDefault), false)
	if err := writeFile(message.Source, nil, 0o666); err != nil {
		return err
	}
	var mounts []mount
	for _, m := range b.systemMounts() {
		if !taken.Has(m.Destination) && (!hostDev || !volume.Within(m.Destination, "/dev")) {
			mounts = append(mounts, mount{Mount: m, isFile: volume.Within(m.Source, b.box.etc(""))})
		}
	}
	if !taken.Has(message.Destination) {
		mounts = append(mounts, mount{Mount: message, isFile: true})
	}
	mounts = slices.Concat(mounts, fromImage, volumes)
	slices.SortStableFunc(mounts, func(a, b mount) int {
		return cmp.Compare(strings.Count(a.Destination, "/"), strings.Count(b.Destination, "/"))
	})
	if err := b.makeMountPoints(ctx, mounts); err != nil {
		return err
	}
	for i, m := range mounts {
		if m.recursiveReadOnly {
			if m.Source, _, err = b.pin(ctx, "/", m.Source, "read-only-"+strconv.Itoa(i), bindTreeReadOnly); err != nil {
				return fmt.Errorf("making %s recursively read-only: %w", m.Destination, err)
			}
		}
		b.spec.Mounts = append(b.spec.Mounts, m.Mount)
	}
	return nil
}

func access(readOnly bool) string {
	if readOnly {
		return "ro"
	}
	return "rw"
}

func bind(source, destination string, readOnly bool) specs.Mount {
	return specs.Mount{
		Type: "bind", Source: source, Destination: path.Join("/", destination),
		Options: []string{"rprivate", "rbind", access(readOnly)},
	}
}

func (b *builder) systemMounts() []specs.Mount {
	special := func(kind, destination string, options ...string) specs.Mount {
		return specs.Mount{Type: kind, Source: kind, Destination: destination, Options: append([]string{"nosuid"}, options...)}
	}
	shm := b.box.shm()
	if b.Pod.Spec.HostIPC {
		shm = "/dev/shm"
	}
	mounts := []specs.Mount{
		special("proc", "/proc", "noexec", "nodev"),
		special("tmpfs", "/dev", "strictatime", "mode=755", "size=65536k"),
		special("devpts", "/dev/pts", "noexec", "newinstance", "ptmxmode=0666", "mode=0620", "gid=5"),
		special("mqueue", "/dev/mqueue", "noexec", "nodev"),
		special("sysfs", "/sys", "noexec", "nodev", access(!b.privileged())),
		special("cgroup", "/sys/fs/cgroup", "noexec", "nodev", "relatime", access(!b.privileged())),
		bind(shm, "/dev/shm", false),
		bind(b.box.etc("hosts"), "/etc/hosts", false),
	}
	for _, name := range []string{"hostname", "resolv.conf"} {
		mounts = append(mounts, bind(b.box.etc(name), "/etc/"+name, b.spec.Root.Readonly))
	}
	return mounts
}

// inImage is where a path of the container leads, through the image's links.
func (b *builder) inImage(name string) string {
	resolved, err := securejoin.SecureJoin(b.rootfs.Path, name)
	if err != nil {
		return name
	}
	return path.Join("/", strings.TrimPrefix(resolved, b.rootfs.Path))
}

func (b *builder) volumeMounts(ctx context.Context) ([]mount, error) {
	volumes := make(map[string]*v1.Volume, len(b.Pod.Spec.Volumes))
	for i := range b.Pod.Spec.Volumes {
		volumes[b.Pod.Spec.Volumes[i].Name] = &b.Pod.Spec.Volumes[i]
	}
	mounts := make([]mount, len(b.env.VolumeMounts))
	for i, asked := range b.env.VolumeMounts {
		var err error
		if mounts[i], err = b.volumeMount(ctx, volumes[asked.Name], asked, "subpath-"+strconv.Itoa(i)); err != nil {
			return nil, fmt.Errorf("volumeMount %q: %w", asked.Name, err)
		}
	}
	return mounts, nil
}

// volumeMount gives a subPath's pin or copy the name.
func (b *builder) volumeMount(ctx context.Context, spec *v1.Volume, asked v1.VolumeMount, name string) (mount, error) {
	if spec == nil {
		return mount{}, errors.New("the pod has no such volume")
	}
	m := mount{Mount: bind("", asked.MountPath, asked.ReadOnly || podspec.HasFiles(spec) || isReadOnlyClaim(spec))}
	var err error
	if m.Source, m.isFile, err = b.findVolume(ctx, spec); err != nil {
		return mount{}, err
	}
	if err := errors.Join(b.setPropagation(&m, asked), b.setRecursiveReadOnly(&m, asked)); err != nil {
		return mount{}, err
	}
	m.origin = filepath.Join(m.Source, asked.SubPath)
	switch {
	case m.origin == m.Source:
		m.updated = podspec.HasFiles(spec)
	case spec.ConfigMap != nil:
		m.Source, m.isFile, err = snapshot(ctx, m.Source, asked.SubPath, filepath.Join(b.box.copies(b.ID), name))
	case podspec.HasFiles(spec):
		m.Source, m.isFile, err = snapshot(ctx, m.Source, asked.SubPath, filepath.Join(b.box.bundle(b.ID), name))
		err = volume.ExplainFull(b.box.run, err)
	default:
		m.Source, m.isFile, err = b.pin(ctx, m.Source, asked.SubPath, name, bindTree)
	}
	switch {
	case err == nil:
		return m, nil
	case b.env.SecretSubPath:
		return mount{}, fmt.Errorf("failed to prepare subPath: %w", provider.Withhold(err))
	default:
		return mount{}, fmt.Errorf("failed to prepare subPath %q: %w", asked.SubPath, err)
	}
}

// findVolume returns the volume's real path. It also keeps a hung one from the runtime.
func (b *builder) findVolume(ctx context.Context, spec *v1.Volume) (source string, isFile bool, err error) {
	linked, err := os.Readlink(b.box.volume(spec.Name))
	if err != nil {
		linked = b.box.volume(spec.Name)
	}
	var resolved string
	var info fs.FileInfo
	if err := b.mountCalls.run(ctx, linked, volumeTimeout, func(ctx context.Context, _ func()) (err error) {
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

func (b *builder) setPropagation(m *mount, asked v1.VolumeMount) (err error) {
	mode := ptr.Deref(asked.MountPropagation, v1.MountPropagationNone)
	switch mode {
	case v1.MountPropagationBidirectional:
		m.Options[0], b.spec.Linux.RootfsPropagation = "rshared", "rshared"
	case v1.MountPropagationHostToContainer:
		m.Options[0], b.spec.Linux.RootfsPropagation = "rslave", cmp.Or(b.spec.Linux.RootfsPropagation, "rslave")
	default:
		return nil
	}
	if b.hostMounts == nil {
		if b.hostMounts, err = readMountTable(); err != nil {
			return err
		}
	}
	return b.hostMounts.checkShared(m.Source, mode == v1.MountPropagationHostToContainer)
}

func (b *builder) setRecursiveReadOnly(m *mount, asked v1.VolumeMount) error {
	switch mode := ptr.Deref(asked.RecursiveReadOnly, v1.RecursiveReadOnlyDisabled); {
	case mode == v1.RecursiveReadOnlyDisabled:
	case b.facts.recursiveReadOnly:
		m.recursiveReadOnly = true
		b.recursiveReadOnly = append(b.recursiveReadOnly, asked.MountPath)
	case mode == v1.RecursiveReadOnlyEnabled:
		return fmt.Errorf("volume %q requested recursive read-only mode, but it is not supported by the runtime: it needs Linux 5.12", asked.Name)
	}
	return nil
}
