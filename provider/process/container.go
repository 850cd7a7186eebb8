package process

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/process/launch"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

func (r *hostRuntime) CreateContainer(ctx context.Context, request supervisor.Request) (supervisor.Launch, error) {
	top := r.mountPointOf(request.Container)
	env, err := request.EnvWithFiles(ctx, r.envFileReader(request.Pod), provider.EnvVar{Name: mountPointVariable, Value: top})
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
	used, _ := r.limits.cgroups.Usage(c) // It may have no cgroup.
	return supervisor.ExitInfo{
		MessageFile:    r.messageFile(c),
		StartError:     launch.StartError(r.taskFile(c)),
		OOMKilled:      r.limits.cgroups.OOMKilled(c) || r.limits.memory.kills.has(c),
		CPUNanoseconds: used.CPUNanoseconds,
	}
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
	return errors.Join(r.limits.cgroups.RemoveContainer(c), r.limits.memory.kills.remove(c), r.removeContainerFiles(c))
}

// retainTaskFile makes a copy where the task file is on disk, as no rename leads to a tmpfs.
func (r *hostRuntime) retainTaskFile(c supervisor.Container) error {
	last := r.lastTaskFile(c)
	if !r.layout.hasOldLayout(c.Pod.UID) {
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
	plan.Args = command
	plan.Confidential = false
	if r.limits.cgroups.admitsExecs() != nil {
		// The agent was started outside the delegated cgroup, so the memory watcher covers its execs.
		plan.Cgroups = nil
	}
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

// mountPointVariable has the meaning that it has in Kubernetes' host-process containers.
const mountPointVariable = "CONTAINER_SANDBOX_MOUNT_POINT"

// marker is an entry of the environment by which the container's processes can be found.
func (r *hostRuntime) marker(c supervisor.Container) string {
	// Release 7a2cbe8 left the links in the state directory's path, which a confined run may not see.
	if r.host.StateDir != r.layout.stateDir && r.layout.hasOldLayout(c.Pod.UID) {
		if running, err := launch.Load(r.taskFile(c)); err == nil {
			return running.Marker
		}
	}
	return mountPointVariable + "=" + r.mountPointOf(c)
}

// userFor is nil when the container runs as the agent's own user.
func (r *hostRuntime) userFor(c supervisor.Container) (*proc.User, error) {
	own, err := r.ensureSandbox(c.Pod)
	if err != nil || r.users == nil {
		return nil, err
	}
	user := containerUser(c.Pod, c.Spec, own)
	if user.UID == 0 && ptr.Deref(supervisor.Security(c.Pod, c.Spec).RunAsNonRoot, false) {
		return nil, supervisor.ConfigError(errors.New("container's runAsUser breaks non-root policy"))
	}
	if hasHostPath(c.Pod) {
		user.Groups = append(user.Groups, r.users.cacheGroup())
		err = r.users.checkCacheGroup(c.Pod.UID)
	}
	return user, err
}

// mounted is what one of a container's volume mounts gives it.
type mounted struct {
	// path is real. For a volume with files it is the whole volume, as updates replace what is in it.
	path     string
	readOnly bool
}

// makeMountPoint builds the container's folder while the agent owns it, and then changes its owner.
// It returns what each of the links leads to.
func (r *hostRuntime) makeMountPoint(c supervisor.Container, links []link, user *proc.User) ([]mounted, error) {
	if err := r.removeContainerFiles(c); err != nil {
		return nil, err
	}
	top, message := r.mountPointOf(c), r.messageFile(c)
	if err := errors.Join(os.Mkdir(top, 0o700), os.WriteFile(message, nil, 0o600)); err != nil {
		return nil, err
	}
	links, mounts := slices.Clone(links), make([]mounted, len(links))
	for i := range links {
		l := &links[i]
		if err := l.resolve(); err != nil {
			return nil, supervisor.ConfigError(fmt.Errorf("cannot mount at %s: %w", l.at, err))
		}
		mounts[i] = mounted{l.target(), l.readOnly}
		if l.hasFiles {
			mounts[i] = mounted{l.source, true}
		}
	}
	if err := checkReadOnly(links); err != nil {
		return nil, supervisor.ConfigError(err)
	}
	if err := placeLinks(top, append(slices.Clip(links), r.messageLink(c))); err != nil {
		return nil, supervisor.ConfigError(err)
	}
	if err := makeWorkingDir(top, c.Spec.WorkingDir, links); err != nil {
		return nil, supervisor.ConfigError(fmt.Errorf("workingDir: %w", err))
	}
	if user == nil {
		return mounts, nil
	}
	return mounts, errors.Join(os.Chown(message, int(user.UID), int(user.GID)), os.Chown(top, int(user.UID), int(user.GID)))
}

func (r *hostRuntime) removeContainerFiles(c supervisor.Container) error {
	// A process that escaped may still be writing there. Moved aside, the folder
	// holds up no restart, and goes with the sandbox at the latest.
	top := r.mountPointOf(c)
	aside := filepath.Join(filepath.Dir(top), "."+rand.Text())
	if err := os.Rename(top, aside); err == nil {
		_ = supervisor.RemoveTree(aside)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	tasks, task := filepath.Split(r.taskFile(c))
	entries, err := os.ReadDir(tasks)
	errs := []error{ignore(fs.ErrNotExist, err), os.RemoveAll(r.messageFile(c))}
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name()+".", task+".") {
			errs = append(errs, os.RemoveAll(filepath.Join(tasks, entry.Name())))
		}
	}
	return errors.Join(errs...)
}
