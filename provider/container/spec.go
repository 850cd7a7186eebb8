//go:build linux

package container

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"
	"unicode/utf8"

	pathrs "github.com/cyphar/filepath-securejoin/pathrs-lite"
	"github.com/opencontainers/runtime-spec/specs-go"
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/devices"
	"github.com/vkubelet/vkubelet/provider/container/image"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/containerspec"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
)

// ociVersion is the oldest that has all that we use, for distributions' older runtimes.
const ociVersion = "1.0.2"

// specBuilder makes the OCI runtime's configuration for one run of a container.
type specBuilder struct {
	runtime  *ociRuntime
	request  supervisor.Request
	dirs     podDirs
	rootfs   *image.Rootfs
	env      provider.Env
	security v1.SecurityContext
	spec     specs.Spec
	// recursiveReadOnly holds the mount paths that are read-only with all below them.
	recursiveReadOnly []string
	// imageSources has the source of each mount of an image volume, by its destination.
	imageSources map[string]string
	// sharedBundle is a second path of the bundle, for a pod with a user namespace.
	sharedBundle string
	// hostMounts is read when the first volumeMount needs it.
	hostMounts mount.Table
	// deviceEdits are what the container's device plugins ask for.
	deviceEdits devices.Edits
}

func (b *specBuilder) privileged() bool { return ptr.Deref(b.security.Privileged, false) }

func (b *specBuilder) build(ctx context.Context) error {
	b.spec = specs.Spec{
		Version: ociVersion,
		Root:    &specs.Root{Path: b.rootfs.Path, Readonly: ptr.Deref(b.security.ReadOnlyRootFilesystem, false)},
		Linux: &specs.Linux{
			CgroupsPath: b.runtime.cgroups.ContainerPath(b.request.Pod, b.request.ContainerID),
			Resources:   b.runtime.cgroups.Resources(b.request.Pod, b.request.Spec),
		},
	}
	if err := b.setProcess(); err != nil {
		return err
	}
	if err := b.setUser(); err != nil {
		return supervisor.ConfigError(err)
	}
	if err := b.checkCSIMounts(ctx); err != nil {
		return supervisor.ConfigError(err)
	}
	if err := b.setMounts(ctx); err != nil {
		return supervisor.ConfigError(err)
	}
	if err := b.dirs.checkTmpfsSpace(textSize(b.spec.Process.Args) + textSize(b.spec.Process.Env)); err != nil {
		return supervisor.ConfigError(err)
	}
	if err := b.setNamespaces(ctx); err != nil {
		return err
	}
	if err := b.setSecurity(); err != nil {
		return err
	}
	return b.setDevices(ctx)
}

func textSize(texts []string) (size int) {
	for _, text := range texts {
		size += len(text)
	}
	return size
}

func (b *specBuilder) setProcess() error {
	hostname, err := b.runtime.settings.DNS.Hostname(b.request.Pod)
	if err != nil {
		return err
	}
	config := b.rootfs.Config
	process, err := containerspec.NewProcess(b.request.Spec, b.env, containerspec.Image{
		Entrypoint: config.Entrypoint, Cmd: config.Cmd, Env: config.Env, WorkingDir: config.WorkingDir,
	}, hostname)
	if err != nil {
		return err
	}
	// The runtime's JSON would mangle them.
	if i := slices.IndexFunc(process.Env, func(entry string) bool { return !utf8.ValidString(entry) }); i >= 0 {
		name, _, _ := strings.Cut(process.Env[i], "=")
		return supervisor.ConfigError(fmt.Errorf("the value of variable %s is not valid UTF-8; mount it as a file instead", name))
	}
	b.spec.Process = &specs.Process{
		Args:        process.Args,
		Env:         process.Env,
		Cwd:         process.Dir,
		Terminal:    b.request.Spec.TTY,
		OOMScoreAdj: new(b.runtime.cgroups.OOMScoreAdj(b.request.Pod, b.request.Spec)),
	}
	return nil
}

func (b *specBuilder) setNamespaces(ctx context.Context) error {
	namespaces, pod := b.dirs.namespaces(), &b.request.Pod.Spec
	join := func(kind specs.LinuxNamespaceType, path string) {
		b.spec.Linux.Namespaces = append(b.spec.Linux.Namespaces, specs.LinuxNamespace{Type: kind, Path: path})
	}
	join(specs.MountNamespace, "")
	if !pod.HostNetwork {
		join(specs.NetworkNamespace, namespaces.Network())
		join(specs.UTSNamespace, namespaces.UTS())
	}
	if !pod.HostIPC {
		join(specs.IPCNamespace, namespaces.IPC())
	}
	if b.runtime.cgroups.Unified() && !b.privileged() {
		join(specs.CgroupNamespace, "")
	}
	owner, err := b.request.Target()
	switch {
	case err != nil:
		return err
	case pod.HostPID:
		return nil
	case ptr.Deref(pod.ShareProcessNamespace, false):
		if owner, err = b.runtime.ensurePause(ctx, b.request.Pod); err != nil {
			return fmt.Errorf("starting the pod's shared process namespace: %w", err)
		}
	case owner == 0:
		join(specs.PIDNamespace, "")
		return nil
	}
	join(specs.PIDNamespace, fmt.Sprintf("/proc/%d/ns/pid", owner))
	return nil
}

// accountFileLimit is far above any real /etc/passwd.
const accountFileLimit = 10 << 20

func (b *specBuilder) setUser() error {
	passwd, err := readInRoot(b.rootfs.Path, "/etc/passwd")
	if err != nil {
		return err
	}
	groups, err := readInRoot(b.rootfs.Path, "/etc/group")
	if err != nil {
		return err
	}
	account, err := containerspec.FindUser(b.request.Container, containerspec.Accounts{
		User: b.rootfs.Config.User, Passwd: string(passwd), Group: string(groups),
	})
	if err != nil {
		return err
	}
	ofVolumes, err := b.dirs.volumeGroups()
	if err != nil {
		return err
	}
	gids := slices.Concat([]uint32{account.GID}, account.Groups, supervisor.ExtraGroups(b.request.Pod), ofVolumes)
	slices.Sort(gids)
	b.spec.Process.User = specs.User{UID: account.UID, GID: account.GID, AdditionalGids: slices.Compact(gids)}
	b.spec.Process.Env = provider.WithDefaults(b.spec.Process.Env, "HOME="+account.Home)
	return nil
}

// readInRoot reads an image's file, which may be a link, a device or endless. A missing one is empty.
func readInRoot(root, name string) ([]byte, error) {
	handle, err := pathrs.OpenInRoot(root, name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer handle.Close()
	if info, err := handle.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() > accountFileLimit {
		return nil, fmt.Errorf("the image's %s is not a regular file of up to %d bytes", name, accountFileLimit)
	}
	file, err := os.Open(mount.DescriptorPath(handle.Fd()))
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(file)
}

func statusUser(who specs.User) *v1.ContainerUser {
	linux := &v1.LinuxContainerUser{UID: int64(who.UID), GID: int64(who.GID)}
	for _, gid := range who.AdditionalGids {
		linux.SupplementalGroups = append(linux.SupplementalGroups, int64(gid))
	}
	return &v1.ContainerUser{Linux: linux}
}
