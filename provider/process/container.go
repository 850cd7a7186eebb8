package process

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/process/launch"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

func (r *hostRuntime) CreateContainer(ctx context.Context, request supervisor.Request) (supervisor.Launch, error) {
	top := r.mountPointOf(request.Container)
	env, err := request.Env(ctx, provider.EnvVar{Name: mountPointVariable, Value: top})
	if err != nil {
		return supervisor.Launch{}, err
	}
	user, err := r.userFor(request.Container)
	if err != nil {
		return supervisor.Launch{}, err
	}
	links := r.volumeLinks(request.Pod, env.VolumeMounts)
	volumes, err := r.makeMountPoint(request.Container, links, user)
	if err != nil {
		if env.SecretSubPath {
			err = supervisor.ConfigError(fmt.Errorf("cannot mount the volumes: %w", provider.Withhold(err)))
		}
		return supervisor.Launch{}, err
	}
	cgroups, err := r.limits.prepare(request.Container)
	if err != nil {
		return supervisor.Launch{}, err
	}
	plan := &launch.Plan{
		Args:            slices.Concat(env.Command, env.Args),
		Env:             provider.WithDefaults(env.Environ(), "PATH="+string(r.settings.Path), "HOME="+top, "HOSTNAME="+podspec.Hostname(request.Pod)),
		Dir:             workingDir(top, request.Spec.WorkingDir, links),
		User:            user,
		NoNewPrivileges: !ptr.Deref(supervisor.Security(request.Pod, request.Spec).AllowPrivilegeEscalation, true),
		Marker:          r.marker(request.Container),
		Confidential:    env.SecretCommand,
		Pod:             string(request.Pod.UID),
		Cgroups:         cgroups,
	}
	if request.Spec.TTY {
		plan.Env = provider.WithDefaults(plan.Env, provider.DefaultTerminal)
	}
	r.isolate(plan, request, volumes)
	path := r.taskFile(request.Container)
	task, err := plan.Task(r.binary, path)
	if err != nil {
		return supervisor.Launch{}, err
	}
	if plan.NeedsLauncher() {
		return r.LaunchIndirectly(request, task, func() bool { return launch.CommandRuns(path) }), nil
	}
	return r.Launch(request, task), nil
}

func (r *hostRuntime) ExitInfo(c supervisor.Container) supervisor.ExitInfo {
	left := r.limits.exitInfo(c)
	left.MessageFile, left.StartError = r.messageFile(c), launch.StartError(r.taskFile(c))
	return left
}

// LastEnv implements supervisor.EnvRetainer.
func (r *hostRuntime) LastEnv(c supervisor.Container) (args, environ []string, err error) {
	plan, err := launch.Load(r.lastTaskFile(c))
	if err != nil {
		return nil, nil, err
	}
	return plan.Args, plan.Env, nil
}

// RemoveContainer keeps the run's task file, for LastEnv.
func (r *hostRuntime) RemoveContainer(_ context.Context, c supervisor.Container) error {
	if err := r.retainTaskFile(c); err != nil && !errors.Is(err, fs.ErrNotExist) {
		// The pod must go on, and an older run's environment must not pass for this one's.
		_ = os.Remove(r.lastTaskFile(c))
	}
	return errors.Join(r.limits.removeContainer(c), r.removeContainerFiles(c))
}

// retainTaskFile makes a copy where the task file is on disk, as no rename leads to a tmpfs.
func (r *hostRuntime) retainTaskFile(c supervisor.Container) error {
	last := r.lastTaskFile(c)
	if !r.layout.isOld(c.Pod.UID) {
		return os.Rename(r.taskFile(c), last)
	}
	task, err := os.ReadFile(r.taskFile(c))
	if err != nil {
		return err
	}
	if err := r.layout.memory.add(c.Pod.UID); err != nil {
		return err
	}
	return errors.Join(makeDir(filepath.Dir(last), 0o700), os.WriteFile(last, task, 0o600))
}

// Exec runs the command with the user, the variables, the folder and the confinement that the container started with.
func (r *hostRuntime) Exec(ctx context.Context, c supervisor.Container, command []string, streams provider.Streams) error {
	plan, err := launch.Load(r.taskFile(c))
	if err != nil {
		return err
	}
	plan.Args, plan.Confidential = command, false
	plan.Cgroups = r.limits.execCgroups(plan.Cgroups)
	if streams.TTY {
		plan.Env = provider.WithDefaults(plan.Env, provider.DefaultTerminal)
	}
	spec, err := plan.Exec()
	if err != nil {
		return err
	}
	spec.RecordDir = r.execRecords()
	return r.executor.Exec(ctx, spec, streams)
}
