//go:build linux

package container

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/containerspec"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
)

const (
	specFile = "config.json"
	// askedSpecFile is a copy for a handler's run. A wrapper rewrites specFile, and may void the variables that it has acted on.
	askedSpecFile = "asked.json"
)

func (r *ociRuntime) CreateContainer(ctx context.Context, request supervisor.Request) (supervisor.Launch, error) {
	launch, err := r.createRun(ctx, request)
	if err != nil {
		r.releasePins(ctx, request.Pod.UID, request.ID)
	}
	return launch, err
}

func (r *ociRuntime) createRun(ctx context.Context, request supervisor.Request) (supervisor.Launch, error) {
	// An earlier try may have got half way.
	if err := r.removeRun(ctx, request.Container); err != nil {
		return supervisor.Launch{}, err
	}
	b := &specBuilder{runtime: r, request: request, dirs: r.podDirs(request.Pod.UID), security: supervisor.Security(request.Pod, request.Spec)}
	bundle := b.dirs.bundle(request.ID)
	err := os.MkdirAll(bundle, 0o700)
	if err != nil {
		return supervisor.Launch{}, err
	}
	engine, err := r.chooseEngine(ctx, request)
	if err != nil {
		return supervisor.Launch{}, err
	}
	volumeRoots, err := r.mountImageVolumes(ctx, request)
	if err != nil {
		return supervisor.Launch{}, err
	}
	if b.rootfs, err = r.mountImage(ctx, request); err != nil {
		return supervisor.Launch{}, err
	}
	if request.DefaultVars, err = b.prepareDevices(ctx); err != nil {
		return supervisor.Launch{}, err
	}
	if b.env, err = request.EnvWithFiles(ctx, b.readEnvFile); err != nil {
		return supervisor.Launch{}, err
	}
	if b.imageSources, err = imageVolumeSources(volumeRoots, b.env); err != nil {
		return supervisor.Launch{}, err
	}
	if err := b.build(ctx); err != nil {
		return supervisor.Launch{}, err
	}
	if err := b.enterUserNamespace(ctx); err != nil {
		return supervisor.Launch{}, err
	}
	// A resize may have come while the container was not running.
	if request.SpecChanged {
		err = r.cgroups.EnsurePod(request.Pod)
	}
	if runtimeClassOf(request.Pod) != "" {
		err = errors.Join(err, b.adaptToHandler(engine), writeSpecAt(filepath.Join(bundle, askedSpecFile), &b.spec))
	}
	if err := errors.Join(err, writeSpec(bundle, &b.spec), r.linkLog(request)); err != nil {
		return supervisor.Launch{}, err
	}
	// The runtime's errors quote the program's name, which is a Secret's only if the image's entrypoint does not come first.
	confidential := b.env.SecretCommand && b.spec.Process.Args[0] == slices.Concat(b.env.Command, b.env.Args)[0]
	launch := r.Launch(request, keeper.Spec{Args: engine.argv(), Env: engine.environ(bundle), Bundle: cmp.Or(b.sharedBundle, bundle), Confidential: confidential})
	launch.ImageID = b.rootfs.ImageID
	launch.StopSignal = containerspec.StopSignal(request.Container, b.rootfs.Config.StopSignal, r.host.Observer.Event)
	launch.User = statusUser(b.spec.Process.User)
	launch.RecursiveReadOnly = b.recursiveReadOnly
	return launch, nil
}

func writeSpec(bundle string, spec *specs.Spec) error {
	return writeSpecAt(filepath.Join(bundle, specFile), spec)
}

func writeSpecAt(path string, spec *specs.Spec) error {
	data, err := json.Marshal(spec)
	if err != nil {
		return err
	}
	return os.WriteFile(path, data, 0o600)
}

// readProcess reads the main process's settings from a configuration that writeSpec made.
func readProcess(path string) (specs.Process, error) {
	var spec struct{ Process specs.Process }
	data, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(data, &spec)
	}
	return spec.Process, err
}

func (r *ociRuntime) ExitInfo(c supervisor.Container) supervisor.ExitInfo {
	used, _ := r.cgroups.Usage(c.Pod, c.ContainerID) // the group may be gone
	return supervisor.ExitInfo{
		CPUNanoseconds: used.CPUNanoseconds,
		MessageFile:    r.podDirs(c.Pod.UID).message(c.ID),
		OOMKilled:      r.cgroups.OOMKilled(c.Pod, c.ContainerID),
	}
}

// RemoveContainer keeps the run's configuration on the pod's tmpfs, for LastEnv.
func (r *ociRuntime) RemoveContainer(ctx context.Context, c supervisor.Container) error {
	dirs := r.podDirs(c.Pod.UID)
	// The OCI runtime reads the configuration when it deletes the container.
	if err := r.removeFromEngine(ctx, dirs.bundle(c.ID)); err != nil {
		return err
	}
	last, kept := dirs.lastSpec(c.Spec.Name), specFile
	if runtimeClassOf(c.Pod) != "" {
		kept = askedSpecFile
	}
	if err := os.Rename(filepath.Join(dirs.bundle(c.ID), kept), last); err != nil && !errors.Is(err, fs.ErrNotExist) {
		// The pod must go on, and an older run's environment must not pass for this one's.
		_ = os.Remove(last)
	}
	return r.removeRun(ctx, c)
}

// LastEnv implements supervisor.EnvRetainer.
func (r *ociRuntime) LastEnv(c supervisor.Container) (args, environ []string, err error) {
	process, err := readProcess(r.podDirs(c.Pod.UID).lastSpec(c.Spec.Name))
	return process.Args, process.Env, err
}

func (r *ociRuntime) removeRun(ctx context.Context, c supervisor.Container) error {
	if err := r.removeFromEngine(ctx, r.podDirs(c.Pod.UID).bundle(c.ID)); err != nil {
		return err
	}
	return errors.Join(r.removeRunFolders(ctx, c), r.images.Unmount(c.ID), r.unmountImageVolumes(c))
}

func (r *ociRuntime) Resize(_ context.Context, c supervisor.Container) error {
	return r.cgroups.Resize(c.Pod, c.Spec, c.ContainerID)
}

func (r *ociRuntime) Usage(_ context.Context, containers []supervisor.Container) (map[string]supervisor.Usage, error) {
	usage := make(map[string]supervisor.Usage, len(containers))
	for _, c := range containers {
		// An error means that the container has just ended.
		if used, err := r.cgroups.Usage(c.Pod, c.ContainerID); err == nil {
			usage[c.ID] = used
		}
	}
	return usage, nil
}
