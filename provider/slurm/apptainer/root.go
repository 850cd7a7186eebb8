//go:build linux

package apptainer

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/vkubelet/vkubelet/provider/supervisor/containerspec"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
	"github.com/vkubelet/vkubelet/provider/supervisor/volume"
)

// arrangeRoot turns the root that Apptainer made into the container's.
func arrangeRoot(p *plan) error {
	// No mount of the container's may show in Apptainer's namespace, where it would hold up the end.
	if err := mountAt("", "/", "", unix.MS_PRIVATE|unix.MS_REC); err != nil {
		return err
	}
	if err := unmountExtras(p.GPU); err != nil {
		return err
	}
	if err := maskKernelPaths(); err != nil {
		return err
	}
	if p.ReadOnlyRoot {
		for _, path := range p.ImageVolumes {
			if err := keepWritable(path); err != nil {
				return fmt.Errorf("the image's volume %q: %w", path, err)
			}
		}
	}
	for i, path := range p.MountPaths {
		if err := placeMount(filepath.Join(stagedMounts, strconv.Itoa(i)), path); err != nil {
			return fmt.Errorf("mounting %q: %w", path, err)
		}
	}
	if err := unix.Unmount(stagedMounts, unix.MNT_DETACH); err != nil {
		return &fs.PathError{Op: "unmount", Path: stagedMounts, Err: err}
	}
	// Some programs take Apptainer's folder for a sign that they run as under plain Apptainer. What is in use stays.
	for _, dir := range []string{stagedMounts, gpuLibraries, filepath.Dir(stagedMounts)} {
		_ = unix.Rmdir(dir)
	}
	if err := makeWorkingDir(p.Command.Dir); err != nil {
		return fmt.Errorf("working directory %q: %w", p.Command.Dir, err)
	}
	if p.ReadOnlyRoot {
		return remountReadOnly("/")
	}
	return nil
}

// keepWritable makes a part of the root a mount of its own, which does not turn read-only with the root's.
func keepWritable(path string) error {
	resolved, err := securejoin.SecureJoin("/", path)
	if err != nil || resolved == "/" {
		return err
	}
	if _, err := os.Stat(resolved); errors.Is(err, fs.ErrNotExist) {
		if err := os.MkdirAll(resolved, 0o755); err != nil {
			return err
		}
	}
	return bind(resolved, resolved, false)
}

func makeWorkingDir(dir string) error {
	resolved, err := securejoin.SecureJoin("/", dir)
	if err != nil {
		return err
	}
	return os.MkdirAll(resolved, 0o755)
}

// unmountExtras removes whatever Apptainer has bound beside the kernel's file systems. No option
// turns off all that it can be made to add, by its configuration, a plugin or a site's wrapper script.
func unmountExtras(gpu bool) error {
	list := func() ([]*mountinfo.Info, error) {
		return mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) {
			return isStandardMount(m.Mountpoint) || gpu && isGPUMount(m.Mountpoint), false
		})
	}
	extras, err := list()
	if err != nil {
		return err
	}
	for _, m := range slices.Backward(extras) {
		// One that is locked to another goes with that.
		_ = unix.Unmount(m.Mountpoint, unix.MNT_DETACH)
	}
	if extras, err = list(); err == nil && len(extras) > 0 {
		err = fmt.Errorf("cannot unmount %s, which Apptainer added", extras[0].Mountpoint)
	}
	return err
}

func isStandardMount(path string) bool {
	return volume.Within(path, "/sys") || volume.Within(path, stagedMounts) || slices.Contains([]string{
		"/", "/proc", "/dev", "/dev/pts", "/dev/tty", "/dev/null", "/dev/zero", "/dev/random", "/dev/urandom",
	}, path)
}

// isGPUMount knows what --nv adds: libraries, and devices, programs and settings that are named after the vendor.
func isGPUMount(path string) bool {
	return volume.Within(path, gpuLibraries) || strings.Contains(path, "nvidia")
}

func maskKernelPaths() error {
	for _, path := range containerspec.ReadOnlyPaths() {
		if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err := bind(path, path, true); err != nil {
			return err
		}
	}
	for _, path := range containerspec.MaskedPaths() {
		info, err := os.Stat(path)
		switch {
		case err != nil:
			continue
		case info.IsDir():
			err = mountAt("tmpfs", path, "tmpfs", unix.MS_RDONLY)
		default:
			err = mountAt(os.DevNull, path, "", unix.MS_BIND)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// placeMount follows the image's links, even to what does not exist yet.
func placeMount(source, target string) error {
	resolved, err := securejoin.SecureJoin("/", target)
	if err != nil {
		return err
	}
	if err := makeMountPoint(source, resolved); err != nil {
		return err
	}
	// Another container may change a shared volume's links meanwhile, so what is checked is held open.
	point, err := os.OpenFile(resolved, unix.O_PATH, 0)
	if err != nil {
		return err
	}
	defer point.Close()
	held := mount.DescriptorPath(point.Fd())
	if resolved, err = os.Readlink(held); err != nil {
		return err
	}
	// An exec finds this program through /proc, before it gives up its privileges.
	if resolved == "/" || volume.Within(resolved, "/proc") {
		return errors.New("nothing can be mounted on / or in /proc")
	}
	return unix.Mount(source, held, "", unix.MS_BIND|unix.MS_REC, "")
}
