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
	"strings"
	"syscall"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/cdi"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
)

// prepareDevices asks the container's device plugins what it needs, and returns their variables.
func (b *specBuilder) prepareDevices(ctx context.Context) (vars []provider.EnvVar, err error) {
	if b.deviceEdits, err = b.runtime.devices.PrepareStart(ctx, b.request.Pod, b.request.Spec.Name); err != nil {
		return nil, supervisor.ConfigError(err)
	}
	for _, name := range slices.Sorted(maps.Keys(b.deviceEdits.Env)) {
		vars = append(vars, provider.EnvVar{Name: name, Value: b.deviceEdits.Env[name]})
	}
	return vars, nil
}

// withDeviceMounts adds the plugins' mounts, except where the pod has a volume. As under
// containerd, a source that does not exist is made as a folder.
func (b *specBuilder) withDeviceMounts(ctx context.Context, volumes []containerMount) ([]containerMount, error) {
	var mounts []containerMount
	for _, asked := range b.deviceEdits.Mounts {
		m := containerMount{Mount: bind("", asked.ContainerPath, asked.ReadOnly), origin: asked.HostPath}
		if slices.ContainsFunc(volumes, func(volume containerMount) bool { return volume.Destination == m.Destination }) {
			continue
		}
		if err := b.runtime.mountCalls.Run(ctx, asked.HostPath, mount.VolumeTimeout, func(ctx context.Context, _ func()) error {
			info, err := os.Stat(asked.HostPath)
			m.isFile = err == nil && !info.IsDir()
			if errors.Is(err, fs.ErrNotExist) && ctx.Err() == nil {
				err = os.MkdirAll(asked.HostPath, 0o755)
			}
			if err == nil {
				m.Source, err = filepath.EvalSymlinks(asked.HostPath)
			}
			return err
		}); err != nil {
			return nil, fmt.Errorf("the device plugin's mount at %s: %w", m.Destination, err)
		}
		mounts = append(mounts, m)
	}
	return append(mounts, volumes...), nil
}

// setDevices comes last, since CDI edits the user, the mounts and the rules of the cgroup.
func (b *specBuilder) setDevices(ctx context.Context) error {
	for _, asked := range b.deviceEdits.Nodes {
		if err := b.addDeviceNodes(ctx, asked); err != nil {
			return fmt.Errorf("the device plugin's device %s: %w", asked.HostPath, err)
		}
	}
	for key, value := range b.deviceEdits.Annotations {
		// A runtime that knows CDI itself would inject those devices a second time.
		if !cdi.IsAnnotation(key) {
			if b.spec.Annotations == nil {
				b.spec.Annotations = map[string]string{}
			}
			b.spec.Annotations[key] = value
		}
	}
	names, err := cdi.Names(b.deviceEdits.CDIDevices, b.deviceEdits.Annotations)
	if err != nil || len(names) == 0 {
		return err
	}
	// After an error the builder is dropped, so a call that ends late edits nothing that is in use.
	folders := b.runtime.settings.CDISpecDirs
	return b.runtime.mountCalls.Run(ctx, strings.Join(folders, ":"), mount.VolumeTimeout, func(context.Context, func()) error {
		return cdi.Inject(&b.spec, folders, names)
	})
}

// addDeviceNodes gives the container a device, or all those in a folder, and lets it open them.
func (b *specBuilder) addDeviceNodes(ctx context.Context, asked *pluginapi.DeviceSpec) error {
	var nodes []specs.LinuxDevice
	if err := b.runtime.mountCalls.Run(ctx, asked.HostPath, mount.VolumeTimeout, func(context.Context, func()) (err error) {
		nodes, err = findDeviceNodes(asked.HostPath, cmp.Or(asked.ContainerPath, asked.HostPath))
		return err
	}); err != nil {
		return err
	}
	if len(nodes) == 0 {
		return errors.New("it is not a device node, and holds none")
	}
	linux := b.spec.Linux
	for _, node := range nodes {
		// A privileged container has the host's already.
		linux.Devices = append(slices.DeleteFunc(linux.Devices, func(other specs.LinuxDevice) bool { return other.Path == node.Path }), node)
		linux.Resources.Devices = append(linux.Resources.Devices, specs.LinuxDeviceCgroup{
			Allow: true, Type: node.Type, Major: &node.Major, Minor: &node.Minor, Access: cmp.Or(asked.Permissions, "rwm"),
		})
	}
	return nil
}

func findDeviceNodes(hostPath, containerPath string) (nodes []specs.LinuxDevice, err error) {
	root, err := filepath.EvalSymlinks(hostPath)
	if err != nil {
		return nil, err
	}
	err = filepath.WalkDir(root, func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.Type()&fs.ModeDevice == 0 {
			return err
		}
		info, err := entry.Info()
		if err == nil {
			nodes = append(nodes, deviceNode(path.Join("/", containerPath, strings.TrimPrefix(name, root)), info))
		}
		return err
	})
	return nodes, err
}

// deviceNode describes a copy of the host's device, with its owner and mode.
func deviceNode(containerPath string, info fs.FileInfo) specs.LinuxDevice {
	stat, kind := info.Sys().(*syscall.Stat_t), "b"
	if info.Mode()&fs.ModeCharDevice != 0 {
		kind = "c"
	}
	return specs.LinuxDevice{
		Path: containerPath, Type: kind, Major: int64(unix.Major(stat.Rdev)), Minor: int64(unix.Minor(stat.Rdev)),
		FileMode: new(info.Mode().Perm()), UID: &stat.Uid, GID: &stat.Gid,
	}
}
