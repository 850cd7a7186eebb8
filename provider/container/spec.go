//go:build linux

package container

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/opencontainers/runtime-spec/specs-go"
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/image"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

const (
	defaultPath = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	// ociVersion is the oldest that has all that we use, for distributions' older runtimes.
	ociVersion = "1.0.2"
)

// builder makes the OCI runtime's configuration for one run of a container.
type builder struct {
	*ociRuntime
	supervisor.Request
	box      sandbox
	rootfs   *image.Rootfs
	env      provider.Env
	security v1.SecurityContext
	spec     specs.Spec
	// recursiveReadOnly holds the mount paths that are read-only with all below them.
	recursiveReadOnly []string
	// hostMounts is read when the first volumeMount needs it.
	hostMounts mountTable
}

func (b *builder) privileged() bool { return ptr.Deref(b.security.Privileged, false) }

func (b *builder) build(ctx context.Context) error {
	b.spec = specs.Spec{
		Version: ociVersion,
		Root:    &specs.Root{Path: b.rootfs.Path, Readonly: ptr.Deref(b.security.ReadOnlyRootFilesystem, false)},
		Linux: &specs.Linux{
			CgroupsPath: b.cgroups.ContainerPath(b.Pod, b.ContainerID),
			Resources:   b.cgroups.Resources(b.Pod, b.Spec),
		},
	}
	if err := b.setProcess(); err != nil {
		return err
	}
	if err := b.setUser(); err != nil {
		return supervisor.ConfigError(err)
	}
	if err := b.setMounts(ctx); err != nil {
		return supervisor.ConfigError(err)
	}
	if err := b.box.checkRoom(textSize(b.spec.Process.Args) + textSize(b.spec.Process.Env)); err != nil {
		return supervisor.ConfigError(err)
	}
	if err := b.setNamespaces(ctx); err != nil {
		return err
	}
	return b.confine()
}

func textSize(texts []string) (size int) {
	for _, text := range texts {
		size += len(text)
	}
	return size
}

func (b *builder) setProcess() error {
	config := b.rootfs.Config
	// This is how a Dockerfile drops the entrypoint of its base image.
	if slices.Equal(config.Entrypoint, []string{""}) {
		config.Entrypoint = nil
	}
	args := slices.Concat(b.env.Command, b.env.Args)
	switch {
	case len(b.env.Command) > 0:
	case len(args) > 0:
		args = slices.Concat(config.Entrypoint, args)
	default:
		args = slices.Concat(config.Entrypoint, config.Cmd)
	}
	if len(args) == 0 {
		return errors.New("no command specified, by the pod or by the image")
	}
	hostname, err := b.settings.DNS.Hostname(b.Pod)
	if err != nil {
		return err
	}
	// runc refuses an entry that is not name=value, and containerd drops it.
	fromImage := slices.DeleteFunc(slices.Clone(config.Env), func(entry string) bool { return strings.Index(entry, "=") < 1 })
	// An image's later value of a name overrides its earlier one.
	slices.Reverse(fromImage)
	env := provider.WithDefaults(b.env.Environ(), slices.Concat([]string{"HOSTNAME=" + hostname}, fromImage, []string{defaultPath})...)
	if b.Spec.TTY {
		env = provider.WithDefaults(env, provider.DefaultTerminal)
	}
	// The runtime's JSON would mangle them.
	if i := slices.IndexFunc(env, func(entry string) bool { return !utf8.ValidString(entry) }); i >= 0 {
		name, _, _ := strings.Cut(env[i], "=")
		return supervisor.ConfigError(fmt.Errorf("the value of variable %s is not valid UTF-8; mount it as a file instead", name))
	}
	b.spec.Process = &specs.Process{
		Args:        args,
		Env:         env,
		Cwd:         path.Join("/", cmp.Or(b.Spec.WorkingDir, config.WorkingDir)),
		Terminal:    b.Spec.TTY,
		OOMScoreAdj: new(b.cgroups.OOMScoreAdj(b.Pod, b.Spec)),
	}
	return nil
}

func (b *builder) setNamespaces(ctx context.Context) error {
	spaces, pod := b.box.namespaces(), &b.Pod.Spec
	join := func(kind specs.LinuxNamespaceType, path string) {
		b.spec.Linux.Namespaces = append(b.spec.Linux.Namespaces, specs.LinuxNamespace{Type: kind, Path: path})
	}
	join(specs.MountNamespace, "")
	if !pod.HostNetwork {
		join(specs.NetworkNamespace, spaces.Network())
		join(specs.UTSNamespace, spaces.UTS())
	}
	if !pod.HostIPC {
		join(specs.IPCNamespace, spaces.IPC())
	}
	if b.cgroups.Unified() && !b.privileged() {
		join(specs.CgroupNamespace, "")
	}
	owner, err := b.Target()
	switch {
	case err != nil:
		return err
	case pod.HostPID:
		return nil
	case ptr.Deref(pod.ShareProcessNamespace, false):
		if owner, err = b.ensurePause(ctx, b.Pod); err != nil {
			return fmt.Errorf("starting the pod's shared process namespace: %w", err)
		}
	case owner == 0:
		join(specs.PIDNamespace, "")
		return nil
	}
	join(specs.PIDNamespace, fmt.Sprintf("/proc/%d/ns/pid", owner))
	return nil
}
