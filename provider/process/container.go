package process

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/process/launch"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

func (r *hostRuntime) CreateContainer(ctx context.Context, request supervisor.Request) (supervisor.Launch, error) {
	top := r.mountPointOf(request.Container)
	env, err := request.Inputs.Env(ctx, request.Spec, provider.EnvFacts{
		PodIPs: request.PodIPs,
		Vars:   []provider.EnvVar{{Name: mountPointVariable, Value: top}},
	})
	if err != nil {
		return supervisor.Launch{}, supervisor.ConfigError(err)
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
		Env:             provider.WithDefaults(env.Environ(), "PATH="+r.options.Path, "HOME="+top, "HOSTNAME="+podspec.Hostname(request.Pod)),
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
	var run supervisor.Launch
	path := r.taskFile(request.Container)
	if plan.NeedsLauncher() {
		run.CommandRuns = func() bool { return launch.CommandRuns(path) }
	}
	run.Task, err = plan.Task(r.binary, path)
	return run, err
}

func (r *hostRuntime) ExitInfo(c supervisor.Container) supervisor.ExitInfo {
	left := r.limits.exitInfo(c)
	left.MessageFile, left.StartError = r.messageFile(c), launch.StartError(r.taskFile(c))
	return left
}

func (r *hostRuntime) RemoveContainer(_ context.Context, c supervisor.Container) error {
	return errors.Join(r.limits.removeContainer(c), r.removeContainerFiles(c))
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
