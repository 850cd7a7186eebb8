//go:build linux

package container

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider/container/userns"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
)

// enterUserNamespace adapts a finished configuration to a pod with hostUsers: false.
// All before it works with the IDs that files have on the host.
func (b *specBuilder) enterUserNamespace(ctx context.Context) error {
	if !hasUserNamespace(b.request.Pod) {
		return nil
	}
	run, err := b.runtime.newUserRun(b.request.Pod, b.request.ID)
	if err != nil {
		return err
	}
	if err := checkMapped(b.spec.Process.User); err != nil {
		return supervisor.ConfigError(err)
	}
	if err := b.mapMounts(ctx, run); err != nil {
		return supervisor.ConfigError(err)
	}
	if err := b.mapDevices(run); err != nil {
		return err
	}
	if err := b.runtime.images.MapIDs(b.request.ID, run.users); err != nil {
		return err
	}
	return errors.Join(run.join(ctx, &b.spec), b.shareBundle(ctx, run))
}

// shareBundle lets the hooks that run inside the user namespace, such as those of CDI devices, read the configuration.
func (b *specBuilder) shareBundle(ctx context.Context, run userRun) error {
	b.sharedBundle = b.dirs.bundle(b.request.ID)
	// The file keeps this mode when it is written. The folders above both of its paths keep others out.
	if err := errors.Join(os.Chmod(b.sharedBundle, 0o711), mount.WriteFile(filepath.Join(b.sharedBundle, specFile), nil, 0o644)); err != nil {
		return err
	}
	return run.pin(ctx, &b.sharedBundle, "bundle", func(source, target string) error { return unix.Mount(source, target, "", unix.MS_BIND, "") })
}

func checkMapped(who specs.User) error {
	const outside = "hostUsers is false, so the pod has only the IDs up to %d, and not the %s %d"
	if who.UID >= userns.Size {
		return fmt.Errorf(outside+" (from runAsUser or the image)", userns.Size-1, "user", who.UID)
	}
	if gid := slices.Max(append([]uint32{who.GID}, who.AdditionalGids...)); gid >= userns.Size {
		return fmt.Errorf(outside+" (from runAsGroup, fsGroup, supplementalGroups, a volume or the image)", userns.Size-1, "group", gid)
	}
	return nil
}

// mapMounts replaces the source of each bind mount with an ID-mapped mount of it. A runtime
// could be asked to, but an old one would ignore that, and a new one not say which mount failed.
func (b *specBuilder) mapMounts(ctx context.Context, run userRun) error {
	run.pins.Dir = b.dirs.mappedPins(b.request.ID)
	if err := run.makePinsDir(); err != nil {
		return err
	}
	for i := range b.spec.Mounts {
		m := &b.spec.Mounts[i]
		// CDI may say so in the options alone.
		if m.Type != "bind" && !slices.Contains(m.Options, "bind") && !slices.Contains(m.Options, "rbind") {
			continue
		}
		m.Type = "bind" // In a user namespace, crun crashes on a mount with no type.
		if err := b.mapMount(ctx, run, m, "mount-"+strconv.Itoa(i)); err != nil {
			return fmt.Errorf("hostUsers is false, but the volume at %s cannot be mounted with the pod's IDs: %w", m.Destination, err)
		}
	}
	return nil
}

func (b *specBuilder) mapMount(ctx context.Context, run userRun, m *specs.Mount, name string) error {
	// The pod could undo what the runtime does inside the user namespace, but not a flag that is set out here.
	options := userns.BindOptions{ReadOnly: slices.Contains(m.Options, "ro"), Follow: slices.Contains(m.Options, "rslave")}
	attach := func(source, target string) error { return run.users.Bind(source, target, options) }
	if b.imageSources[m.Destination] != "" {
		attach = mount.BindTreeReadOnly // An overlay's layers are mapped already.
	}
	var system unix.Statfs_t
	if err := run.pin(ctx, &m.Source, name, func(source, target string) error {
		return errors.Join(unix.Statfs(source, &system), attach(source, target))
	}); err != nil {
		return err
	}
	// A user namespace may not clear these, and runc would try to.
	for option, flag := range map[string]int{"ro": unix.ST_RDONLY, "nosuid": unix.ST_NOSUID, "nodev": unix.ST_NODEV, "noexec": unix.ST_NOEXEC} {
		if int(system.Flags)&flag != 0 {
			m.Options = append(m.Options, option)
		}
	}
	return nil
}

// mapDevices makes the container's devices and turns them into mounts, as nothing in a user namespace
// can make one. A runtime would mount the host's node of the same path, whose owner the pod lacks.
func (b *specBuilder) mapDevices(run userRun) error {
	// An owner that the pod lacks is replaced with the host's root, whom it lacks too.
	onHost := func(id *uint32) int {
		if id := ptr.Deref(id, 0); id < userns.Size {
			return run.users.IDs.Host(id)
		}
		return 0
	}
	for i, device := range b.spec.Linux.Devices {
		// Each runtime mounts these by itself, and runc would open one that is there already.
		if slices.Contains([]string{"/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"}, device.Path) {
			continue
		}
		node := filepath.Join(run.pins.Dir, "device-"+strconv.Itoa(i))
		if err := makeDevice(node, device); err != nil {
			return fmt.Errorf("making the device %s: %w", device.Path, err)
		}
		if err := errors.Join(os.Chown(node, onHost(device.UID), onHost(device.GID)), os.Chmod(node, ptr.Deref(device.FileMode, 0o666)&fs.ModePerm)); err != nil {
			return err
		}
		m := bind(node, device.Path, false)
		m.Options = append(m.Options, "nosuid")
		b.spec.Mounts = append(b.spec.Mounts, m)
	}
	b.spec.Linux.Devices = nil
	return nil
}

func makeDevice(path string, device specs.LinuxDevice) error {
	kind := uint32(unix.S_IFCHR)
	switch device.Type {
	case "b":
		kind = unix.S_IFBLK
	case "p":
		kind = unix.S_IFIFO
	}
	return os.NewSyscallError("mknod", unix.Mknod(path, kind, int(unix.Mkdev(uint32(device.Major), uint32(device.Minor)))))
}
