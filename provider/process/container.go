package process

import (
	"bytes"
	"cmp"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"os"
	"slices"

	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/keeper"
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
	if _, err := r.makeMountPoint(request.Container, links, user); err != nil {
		if env.SecretSubPath {
			err = supervisor.ConfigError(fmt.Errorf("cannot mount the volumes: %w", provider.Withhold(err)))
		}
		return supervisor.Launch{}, err
	}
	if _, err := r.limits.prepare(request.Container); err != nil {
		return supervisor.Launch{}, err
	}
	task := keeper.Spec{
		Args: slices.Concat(env.Command, env.Args),
		Env: provider.WithDefaults(env.Environ(),
			"PATH="+r.options.Path, "HOME="+top,
			"HOSTNAME="+cmp.Or(ptr.Deref(request.Pod.Spec.HostnameOverride, ""), request.Pod.Spec.Hostname, request.Pod.Name)),
		Dir:             workingDir(top, request.Spec.WorkingDir, links),
		User:            user,
		NoNewPrivileges: !ptr.Deref(supervisor.Security(request.Pod, request.Spec).AllowPrivilegeEscalation, true),
		Marker:          r.marker(request.Container),
		Confidential:    env.SecretCommand,
	}
	if request.Spec.TTY {
		task.Env = provider.WithDefaults(task.Env, provider.DefaultTerminal)
	}
	// Not JSON, which would mangle a value that is not UTF-8.
	var data bytes.Buffer
	if err := gob.NewEncoder(&data).Encode(task); err != nil {
		return supervisor.Launch{}, err
	}
	return supervisor.Launch{Task: task}, os.WriteFile(r.taskFile(request.Container), data.Bytes(), 0o600)
}

func (r *hostRuntime) Postmortem(c supervisor.Container) supervisor.Postmortem {
	left := r.limits.postmortem(c)
	left.MessageFile = r.messageFile(c)
	return left
}

func (r *hostRuntime) RemoveContainer(ctx context.Context, c supervisor.Container) error {
	return errors.Join(r.limits.removeContainer(ctx, c), r.removeContainerFiles(c))
}

// Exec runs the command with the user, the variables and the folder that the container started with.
func (r *hostRuntime) Exec(ctx context.Context, c supervisor.Container, command []string, streams provider.Streams) error {
	data, err := os.ReadFile(r.taskFile(c))
	if err != nil {
		return err
	}
	var task keeper.Spec
	if err := gob.NewDecoder(bytes.NewReader(data)).Decode(&task); err != nil {
		return fmt.Errorf("%s is damaged: %w", r.taskFile(c), err)
	}
	task.Args, task.ExecRecords = command, r.execRecords()
	if streams.TTY {
		task.Env = provider.WithDefaults(task.Env, provider.DefaultTerminal)
	}
	return r.executor.Exec(ctx, task, streams)
}
