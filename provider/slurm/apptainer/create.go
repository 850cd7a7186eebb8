//go:build linux

package apptainer

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/sandbox"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/containerspec"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

// CreateContainer implements supervisor.Runtime.
func (r *Runtime) CreateContainer(ctx context.Context, request supervisor.Request) (supervisor.Launch, error) {
	if err := checkSELinux(request.Container); err != nil {
		return supervisor.Launch{}, supervisor.ConfigError(err)
	}
	image, err := r.options.Image(request.Spec)
	if err != nil {
		return supervisor.Launch{}, err
	}
	env, err := request.Env(ctx)
	if err != nil {
		return supervisor.Launch{}, err
	}
	user, err := containerspec.FindUser(request.Container, containerspec.Accounts{User: image.User, Passwd: image.Passwd, Group: image.Group})
	if err != nil {
		return supervisor.Launch{}, supervisor.ConfigError(err)
	}
	p, err := r.newPlan(request.Container, image, env, user)
	if err != nil {
		return supervisor.Launch{}, err
	}
	mounts, err := r.prepareMounts(ctx, request.Container, env.VolumeMounts)
	if err != nil {
		return supervisor.Launch{}, supervisor.ConfigError(err)
	}
	for _, m := range mounts {
		p.MountPaths = append(p.MountPaths, m.Target)
	}
	writable := r.WritableDir(request.Container)
	staged := staging{
		Dir: r.stagingDir, WritableDir: writable, Mounts: mounts,
		Args: r.apptainerArgs(image.File, user, p.GPU),
		// Apptainer reads nothing of the user's own, and unpacks onto the scratch disk if it cannot mount the image.
		Env: []string{"PATH=" + r.options.Site.Path, "HOME=" + r.stagingDir, "APPTAINER_CONFIGDIR=" + r.stagingDir + "/config", "TMPDIR=" + writable},
	}
	return supervisor.Launch{
		Start:      func(ctx context.Context) error { return r.start(ctx, request, staged, p) },
		ImageID:    image.ID,
		StopSignal: containerspec.StopSignal(request.Container, image.StopSignal, r.options.Event),
		User: &v1.ContainerUser{Linux: &v1.LinuxContainerUser{
			UID: int64(user.UID), GID: int64(user.GID), SupplementalGroups: []int64{int64(user.GID)},
		}},
	}, nil
}

// checkSELinux is for the compute node to answer. Without SELinux, labels mean nothing to the kubelet either.
func checkSELinux(c supervisor.Container) error {
	if _, err := os.Stat("/sys/fs/selinux/enforce"); err == nil && containerspec.AsksForSELinuxLabel(supervisor.Security(c.Pod, c.Spec)) {
		return errors.New("securityContext.seLinuxOptions: the compute node has SELinux, and a job cannot apply its labels")
	}
	return nil
}

func (r *Runtime) newPlan(c supervisor.Container, image *spool.Image, env provider.Env, user containerspec.User) (*plan, error) {
	// The sandbox has set it.
	hostname, err := os.Hostname()
	if err != nil {
		return nil, err
	}
	gpu := gpuCount(c.Spec) > 0
	config := containerspec.Image{Entrypoint: image.Entrypoint, Cmd: image.Cmd, Env: image.Env, WorkingDir: image.WorkingDir}
	if gpu && r.options.GPUs != "" {
		// As a device plugin's variable does, this overrides the image's and yields to the pod's.
		config.Env = slices.Concat(config.Env, []string{"CUDA_VISIBLE_DEVICES=" + visibleDevices(c.Pod, c.Spec, r.options.GPUs)})
	}
	process, err := containerspec.NewProcess(c.Spec, env, config, hostname)
	if err != nil {
		return nil, err
	}
	environ := provider.WithDefaults(process.Env, "HOME="+user.Home)
	if gpu {
		environ = withGPULibraries(environ)
	}
	security := supervisor.Security(c.Pod, c.Spec)
	return &plan{
		Command:      proc.Command{Args: process.Args, Env: environ, Dir: process.Dir},
		Privileges:   newPrivileges(security, user.UID),
		ReadOnlyRoot: ptr.Deref(security.ReadOnlyRootFilesystem, false),
		ImageVolumes: image.Volumes,
		GPU:          gpu,
		TTY:          c.Spec.TTY,
	}, nil
}

// prepareMounts also gives the run an empty writable layer.
func (r *Runtime) prepareMounts(ctx context.Context, c supervisor.Container, asked []v1.VolumeMount) ([]sandbox.Mount, error) {
	// An earlier try may have got half way.
	if err := r.Release(c); err != nil {
		return nil, err
	}
	mounts, err := r.Mounts(ctx, c, asked)
	if err != nil {
		return nil, err
	}
	// Apptainer's /dev has the other usual devices.
	mounts = slices.Insert(mounts, 0, sandbox.Mount{Source: "/dev/full", Target: "/dev/full"})
	return mounts, os.MkdirAll(r.WritableDir(c), 0o700)
}

// apptainerArgs suit Apptainer from 1.2 on. They leave the pod's network, IPC and UTS namespaces as they are.
func (r *Runtime) apptainerArgs(imageFile string, user containerspec.User, gpu bool) []string {
	nvidia := "--no-nv"
	if gpu {
		nvidia = "--nv"
	}
	return []string{
		r.apptainer, "--silent", "--nocolor", "exec",
		"--userns", "--security", fmt.Sprintf("uid:%d,gid:%d", user.UID, user.GID), "--add-caps", "all",
		"--contain", "--pid", "--no-init", "--cleanenv", "--pwd", "/",
		"--no-mount", "bind-paths,hostfs,cwd,home,tmp", nvidia, "--no-rocm",
		"--bind", mountsName + ":" + stagedMounts, "--overlay", overlayName,
		imageFile, mount.DescriptorPath(binaryFD), commandName, initStep,
	}
}
