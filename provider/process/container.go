package process

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/gob"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// mountPointVariable has the meaning that it has in Kubernetes' host-process containers.
const mountPointVariable = "CONTAINER_SANDBOX_MOUNT_POINT"

func (r *hostRuntime) mountPointOf(c supervisor.Container) string {
	return r.sandbox(c.Pod).path(containersDir, c.Spec.Name)
}

// marker is an entry of the environment by which the container's processes can be found.
func (r *hostRuntime) marker(c supervisor.Container) string {
	return mountPointVariable + "=" + r.mountPointOf(c)
}

func (r *hostRuntime) taskFile(c supervisor.Container) string {
	return r.sandbox(c.Pod).path(tasksDir, c.Spec.Name+".gob")
}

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
	links := volumeLinks(r.sandbox(request.Pod), env.VolumeMounts)
	if err := r.makeMountPoint(request.Container, links, user); err != nil {
		if env.SecretSubPath {
			err = supervisor.ConfigError(fmt.Errorf("cannot mount the volumes: %w", provider.Withhold(err)))
		}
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

// userFor is nil when the container runs as the agent's own user.
func (r *hostRuntime) userFor(c supervisor.Container) (*keeper.User, error) {
	own, err := r.ensureSandbox(c.Pod)
	if err != nil || r.users == nil {
		return nil, err
	}
	user := containerUser(c.Pod, c.Spec, own)
	if user.UID == 0 && ptr.Deref(supervisor.Security(c.Pod, c.Spec).RunAsNonRoot, false) {
		return nil, supervisor.ConfigError(errors.New("container's runAsUser breaks non-root policy"))
	}
	return user, nil
}

// makeMountPoint builds the container's folder while it is still the agent's, and then hands it over.
func (r *hostRuntime) makeMountPoint(c supervisor.Container, links []link, user *keeper.User) error {
	if err := r.removeContainerFiles(c); err != nil {
		return err
	}
	top, message := r.mountPointOf(c), r.Postmortem(c).MessageFile
	if err := errors.Join(os.Mkdir(top, 0o700), os.WriteFile(message, nil, 0o600)); err != nil {
		return err
	}
	if err := placeLinks(top, append(slices.Clip(links), messageLink(r.sandbox(c.Pod), c.Spec))); err != nil {
		return supervisor.ConfigError(err)
	}
	if err := makeWorkingDir(top, c.Spec.WorkingDir, links); err != nil {
		return supervisor.ConfigError(fmt.Errorf("workingDir: %w", err))
	}
	if user == nil {
		return nil
	}
	return errors.Join(os.Chown(message, int(user.UID), int(user.GID)), os.Chown(top, int(user.UID), int(user.GID)))
}

// Resize has nothing to change, since limits are not enforced.
func (r *hostRuntime) Resize(context.Context, supervisor.Container) error { return nil }

func (r *hostRuntime) Postmortem(c supervisor.Container) supervisor.Postmortem {
	return supervisor.Postmortem{MessageFile: r.sandbox(c.Pod).path(messagesDir, c.Spec.Name)}
}

func (r *hostRuntime) RemoveContainer(_ context.Context, c supervisor.Container) error {
	return r.removeContainerFiles(c)
}

func (r *hostRuntime) removeContainerFiles(c supervisor.Container) error {
	// A process that escaped may still be writing there. Moved aside, the folder
	// holds up no restart, and goes with the sandbox at the latest.
	aside := r.sandbox(c.Pod).path(containersDir, "."+rand.Text())
	if err := os.Rename(r.mountPointOf(c), aside); err == nil {
		_ = removeTree(aside)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return errors.Join(os.RemoveAll(r.Postmortem(c).MessageFile), os.RemoveAll(r.taskFile(c)))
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
