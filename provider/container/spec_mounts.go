//go:build linux

package container

import (
	"cmp"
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

	pathrs "github.com/cyphar/filepath-securejoin/pathrs-lite"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
)

// setMounts gives the container its volumes, and the usual file systems and files
// wherever no volume takes their place.
func (b *builder) setMounts() error {
	var mounts []specs.Mount
	for i, mount := range b.env.VolumeMounts {
		bound, err := b.volumeMount(i, mount)
		if err != nil {
			return fmt.Errorf("volumeMount %q: %w", mount.Name, err)
		}
		mounts = append(mounts, bound)
	}
	message := b.box.message(b.ID)
	if err := writeFile(message, nil, 0o666); err != nil {
		return err
	}
	fromImage, err := b.imageVolumes()
	if err != nil {
		return err
	}
	// The host's /dev brings its own pts and shm.
	hostDev := slices.ContainsFunc(mounts, func(m specs.Mount) bool { return m.Destination == "/dev" })
	usual := slices.Concat(b.systemMounts(), fromImage,
		[]specs.Mount{bind(message, cmp.Or(b.Spec.TerminationMessagePath, v1.TerminationMessagePathDefault), false)})
	usual = slices.DeleteFunc(usual, func(u specs.Mount) bool {
		return hostDev && u.Source != message && isWithin(u.Destination, "/dev") ||
			slices.ContainsFunc(mounts, func(m specs.Mount) bool { return m.Destination == u.Destination })
	})
	b.spec.Mounts = slices.Concat(usual, mounts)
	slices.SortStableFunc(b.spec.Mounts, func(a, b specs.Mount) int {
		return cmp.Compare(strings.Count(a.Destination, "/"), strings.Count(b.Destination, "/"))
	})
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

// imageVolumes keeps the folders that the image declares as volumes writable
// under a read-only root.
func (b *builder) imageVolumes() ([]specs.Mount, error) {
	if !b.spec.Root.Readonly {
		return nil, nil
	}
	var mounts []specs.Mount
	for i, name := range slices.Sorted(maps.Keys(b.rootfs.Config.Volumes)) {
		source, err := b.pin(b.rootfs.Path, name, "image-"+strconv.Itoa(i))
		if err != nil {
			return nil, fmt.Errorf("the image's volume %s: %w", name, err)
		}
		mounts = append(mounts, bind(source, name, false))
	}
	return mounts, nil
}

func (b *builder) volumeMount(index int, mount v1.VolumeMount) (specs.Mount, error) {
	i := slices.IndexFunc(b.Pod.Spec.Volumes, func(volume v1.Volume) bool { return volume.Name == mount.Name })
	if i < 0 {
		return specs.Mount{}, errors.New("the pod has no such volume")
	}
	volume := &b.Pod.Spec.Volumes[i]
	if volume.HostPath != nil {
		// It may have been deleted since the pod's start.
		if err := checkHostPath(volume.HostPath); err != nil {
			return specs.Mount{}, err
		}
	}
	source, err := filepath.EvalSymlinks(b.box.volume(mount.Name))
	if err != nil {
		return specs.Mount{}, err
	}
	propagation := "rprivate"
	switch ptr.Deref(mount.MountPropagation, v1.MountPropagationNone) {
	case v1.MountPropagationBidirectional:
		propagation, b.spec.Linux.RootfsPropagation = "rshared", "rshared"
		err = checkShared(source, false)
	case v1.MountPropagationHostToContainer:
		propagation, b.spec.Linux.RootfsPropagation = "rslave", cmp.Or(b.spec.Linux.RootfsPropagation, "rslave")
		err = checkShared(source, true)
	}
	if err == nil && mount.SubPath != "" {
		source, err = b.pin(source, mount.SubPath, "subpath-"+strconv.Itoa(index))
		if err != nil && b.env.SecretSubPath {
			err = fmt.Errorf("failed to prepare subPath: %w", provider.Withhold(err))
		}
	}
	if err != nil {
		return specs.Mount{}, err
	}
	readOnly := mount.ReadOnly || provider.HasFiles(volume) || volume.PersistentVolumeClaim != nil && volume.PersistentVolumeClaim.ReadOnly
	bound := bind(source, mount.MountPath, readOnly)
	bound.Options[0] = propagation
	if ptr.Deref(mount.RecursiveReadOnly, v1.RecursiveReadOnlyDisabled) == v1.RecursiveReadOnlyEnabled {
		bound.Options = append(bound.Options, "rro")
		b.recursiveReadOnly = append(b.recursiveReadOnly, mount.MountPath)
	}
	return bound, nil
}

// pin binds what a path inside root names now to a place in the bundle, making a
// folder of it if it is missing. Links in the path resolve as if root were "/", and
// a pod that swaps one in later is too late, so nothing outside root is ever mounted.
func (b *builder) pin(root, inside, name string) (string, error) {
	handle, err := openOrMake(root, inside)
	if err != nil {
		return "", fmt.Errorf("failed to prepare subPath %q: %w", inside, err)
	}
	defer handle.Close()
	info, err := handle.Stat()
	if err != nil {
		return "", err
	}
	// Pins go all at once with this mount. Unmounting one by itself could take along
	// a mount that the host has since made on the same folder.
	pins := filepath.Join(b.box.bundle(b.ID), "pins")
	if err := ensureTmpfs(pins, unix.MS_NOSUID|unix.MS_NODEV, "mode=700"); err != nil {
		return "", err
	}
	target := filepath.Join(pins, name)
	if info.IsDir() {
		err = os.Mkdir(target, 0o700)
	} else {
		err = os.WriteFile(target, nil, 0o600)
	}
	if err != nil {
		return "", err
	}
	return target, unix.Mount(descriptorPath(handle.Fd()), target, "", unix.MS_BIND|unix.MS_REC, "")
}

// openOrMake gives each folder that it makes root's own mode, as the kubelet does for a subPath.
func openOrMake(root, inside string) (*os.File, error) {
	if handle, err := pathrs.OpenInRoot(root, inside); !errors.Is(err, fs.ErrNotExist) {
		return handle, err
	}
	top, err := os.Open(root)
	if err != nil {
		return nil, err
	}
	defer top.Close()
	info, err := top.Stat()
	if err != nil {
		return nil, err
	}
	parent, err := openOrMake(root, filepath.Dir(filepath.Clean(inside)))
	if err != nil {
		return nil, err
	}
	defer parent.Close()
	dir, err := pathrs.MkdirAllHandle(top, inside, info.Mode().Perm())
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(descriptorPath(dir.Fd()), info.Mode()); err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	return dir, nil
}
