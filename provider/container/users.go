//go:build linux

package container

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/namespace"
	"github.com/vkubelet/vkubelet/provider/container/userns"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/mount"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

func hasUserNamespace(pod *v1.Pod) bool { return !ptr.Deref(pod.Spec.HostUsers, true) }

func (r *ociRuntime) newIDAllocator() *userns.Allocator {
	return &userns.Allocator{
		Dir: r.diskDir, Pool: r.settings.UserNamespaceIDs,
		InUse: func(uid types.UID) (userns.Range, error) { return r.podDirs(uid).namespaces().IDs() },
	}
}

// checkUsers refuses what a pod with a user namespace cannot have.
func (r *ociRuntime) checkUsers(refused *podspec.Refusals, pod *v1.Pod) {
	if !hasUserNamespace(pod) {
		return
	}
	spec := field.NewPath("spec")
	if why := r.users.checkKernel(); why != nil {
		refused.AddNodeLocal(true, spec.Child("hostUsers"), why.Error())
	}
	// The API server refuses these too, but it does not see a static pod first.
	refused.Add(pod.Spec.HostNetwork || pod.Spec.HostPID || pod.Spec.HostIPC, spec.Child("hostUsers"), "false rules out hostNetwork, hostPID and hostIPC")
	for _, ctr := range supervisor.PodContainers(pod) {
		for i, asked := range ctr.VolumeMounts {
			refused.Add(ptr.Deref(asked.MountPropagation, "") == v1.MountPropagationBidirectional,
				ctr.Path.Child("volumeMounts").Index(i).Child("mountPropagation"), "no mount propagates to the host when hostUsers is false")
		}
	}
}

// assignIDs is zero for a pod with the host's users.
func (r *ociRuntime) assignIDs(ctx context.Context, pod *v1.Pod) (userns.Range, error) {
	if !hasUserNamespace(pod) {
		return 0, nil
	}
	engine, err := r.engineOf(r.podDirs(pod.UID).disk)
	if err == nil {
		err = engine.checkUsers(ctx)
	}
	if err != nil {
		return 0, err
	}
	ids, err := r.idRanges.Assign(ctx, pod.UID)
	if err != nil {
		return 0, fmt.Errorf("create user namespace: %w", err)
	}
	return ids, nil
}

// userMapping fails unless the pod has its user namespace.
func (d podDirs) userMapping() (userns.Mapping, error) {
	namespaces := d.namespaces()
	ids, err := namespaces.IDs()
	if err == nil && ids == 0 {
		err = errors.New("hostUsers is false, but the pod's user namespace is gone")
	}
	return userns.Mapping{IDs: ids, Path: namespaces.User()}, err
}

// root holds what the OCI runtime mounts in a container that has a user namespace.
func (d podDirs) root(id string) string { return filepath.Join(d.namespaces().Roots(), id) }

// userRun is one run of a container in its pod's user namespace.
type userRun struct {
	users userns.Mapping
	// pins is a tmpfs that the pod's root can reach.
	pins mount.Pins
}

func (r *ociRuntime) newUserRun(pod *v1.Pod, id string) (userRun, error) {
	dirs := r.podDirs(pod.UID)
	users, err := dirs.userMapping()
	if err != nil {
		return userRun{}, err
	}
	dir := dirs.root(id)
	if err := errors.Join(dirs.namespaces().MakeRoots(users.IDs), mount.Remove(dir)); err != nil {
		return userRun{}, err
	}
	run := userRun{users: users, pins: mount.Pins{Dir: dir, Calls: &r.mountCalls}}
	return run, run.makePinsDir()
}

func (u userRun) makePinsDir() error {
	return mount.EnsureTmpfs(u.pins.Dir, unix.MS_NOSUID, "mode=711")
}

// pin mounts a path where the runtime can reach it, and changes the path to that.
func (u userRun) pin(ctx context.Context, path *string, name string, attach mount.Attach) (err error) {
	source := *path
	*path, _, err = u.pins.Pin(ctx, source, name, attach, func(context.Context) (*os.File, error) { return os.OpenFile(source, unix.O_PATH, 0) })
	return err
}

// join puts the container in the user namespace. Its root file system must have the pod's IDs.
func (u userRun) join(ctx context.Context, spec *specs.Spec) error {
	spec.Linux.Namespaces = append(spec.Linux.Namespaces, specs.LinuxNamespace{Type: specs.UserNamespace, Path: u.users.Path})
	// The path should do, but crun and older versions of runc learn who the pod's root is only from these.
	ids := []specs.LinuxIDMapping{{HostID: uint32(u.users.IDs), Size: userns.Size}}
	spec.Linux.UIDMappings, spec.Linux.GIDMappings = ids, ids
	return u.pin(ctx, &spec.Root.Path, "rootfs", mount.BindTree)
}

// userOnHost is the user of an exec, for a pod with a user namespace. Only the owner
// of a pipe can open it as /dev/stdout, and crun cannot change that from inside.
func (r *ociRuntime) userOnHost(pod *v1.Pod, user specs.User) (*proc.User, error) {
	if !hasUserNamespace(pod) {
		return nil, nil
	}
	ids, err := r.podDirs(pod.UID).namespaces().IDs()
	return &proc.User{UID: uint32(ids) + user.UID}, err
}

// userSupport says what can run a pod with hostUsers: false.
type userSupport struct {
	tryKernel   func() error
	kernelWorks atomic.Bool
	// handlers are those that can. The default one has no name.
	handlers sets.Set[string]
}

// readUserSupport runs no program but one that the operator has put in the place of crun or runc.
func (r *ociRuntime) readUserSupport(ctx context.Context) *userSupport {
	support := &userSupport{tryKernel: namespace.CheckUsers, handlers: sets.New[string]()}
	_ = support.checkKernel() // The Node needs only the outcome.
	// A handler that hangs must not hold up the agent's start for long, nor use up the others' time.
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	handlers := append(RuntimeHandlers{{Program: r.engine.program}}, r.handlers...)
	problems := make([]error, len(handlers))
	var checks sync.WaitGroup
	for i, handler := range handlers {
		checks.Go(func() { problems[i] = r.engine.forHandler(handlerRecord{RuntimeHandler: handler}).checkUsers(ctx) })
	}
	checks.Wait()
	for i, handler := range handlers {
		if problems[i] == nil {
			support.handlers.Insert(handler.Name)
		}
	}
	return support
}

// checkKernel tries until it succeeds, as the cause may be a limit that the operator raises.
func (s *userSupport) checkKernel() error {
	if s.kernelWorks.Load() {
		return nil
	}
	if err := s.tryKernel(); err != nil {
		return err
	}
	s.kernelWorks.Store(true)
	return nil
}

// describe sets the feature in a Node's runtimeHandlers, which may share their features.
func (s *userSupport) describe(handlers []v1.NodeRuntimeHandler) {
	for i, handler := range handlers {
		handlers[i].Features = handler.Features.DeepCopy()
		handlers[i].Features.UserNamespaces = new(s.kernelWorks.Load() && s.handlers.Has(handler.Name))
	}
}

// inspectUsers passes a host that lacks user namespaces, as most pods need none.
func (s *Settings) inspectUsers(ctx context.Context) provider.Finding {
	finding := provider.Finding{Check: "user namespaces"}
	if err := namespace.CheckUsers(); err != nil {
		finding.Detail = "none, so pods with hostUsers: false are refused: " + err.Error()
	} else if pool, err := s.UserNamespaceIDs.Resolve(ctx); err != nil {
		finding.Detail, finding.Warning = "pods with hostUsers: false will wait", true
		finding.Fix = provider.Fix(err.Error())
	} else {
		finding.Detail = fmt.Sprintf("pods with hostUsers: false get IDs from %s", pool)
	}
	return finding
}

// checkUsers accepts crun, runc and their wrappers. A runtime with a kernel of its own would leave the namespace unused.
func (e engine) checkUsers(ctx context.Context) error {
	if name := filepath.Base(e.program); name == "crun" || name == "runc" {
		return nil
	}
	out, err := e.run(ctx, "--version")
	if text := "\n" + string(out); err != nil || strings.Contains(text, "\ncrun version ") || strings.Contains(text, "\nrunc version ") {
		return err
	}
	return fmt.Errorf("can't set `spec.hostUsers: false`, runtime does not support user namespaces: %s is neither crun nor runc, nor a wrapper of them", e.program)
}
