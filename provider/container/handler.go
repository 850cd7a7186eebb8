//go:build linux

package container

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/renameio/v2"
	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/cgroup"
	"github.com/vkubelet/vkubelet/provider/supervisor/containerspec"
)

// handlerFile holds a handlerRecord. A pod's is on disk, so that it can start after a boot with no API server.
// A run's is in its bundle for as long as the program may know the container.
const handlerFile = "handler.json"

// handlerRecord is a handler that has been tried. Its Program is an absolute path.
type handlerRecord struct {
	RuntimeHandler
	Kind runtimeKind `json:"kind,omitempty"`
}

// runtimeKind names the runtime that a program is, or hands its calls to. It is empty for one that can be treated as runc.
type runtimeKind string

const (
	crunKind  runtimeKind = "crun"
	runscKind runtimeKind = "runsc"
)

func readHandler(dir string) (handlerRecord, error) {
	var record handlerRecord
	data, err := os.ReadFile(filepath.Join(dir, handlerFile))
	if err == nil && (json.Unmarshal(data, &record) != nil || record.Name == "" || record.Program == "") {
		err = fmt.Errorf("the record %s is damaged", filepath.Join(dir, handlerFile))
	}
	return record, err
}

func (h handlerRecord) save(dir string) error {
	data, err := json.Marshal(h)
	if err != nil {
		return err
	}
	return renameio.WriteFile(filepath.Join(dir, handlerFile), data, 0o600, renameio.WithTempDir(dir))
}

// withStockHandlers adds the names that clusters with containerd have classes for. There runc is the
// name of the default handler whatever its program is, so that one is always present.
func withStockHandlers(configured RuntimeHandlers, defaultProgram string) RuntimeHandlers {
	all := slices.Clone(configured)
	for _, name := range []string{"crun", "runc"} {
		program, err := findEngine(name, cgroup.IsHybrid())
		if filepath.Base(defaultProgram) == name || err != nil && name == "runc" {
			program, err = defaultProgram, nil
		}
		if _, taken := all.find(name); !taken && err == nil {
			all = append(all, RuntimeHandler{Name: name, Program: program})
		}
	}
	slices.SortFunc(all, func(a, b RuntimeHandler) int { return strings.Compare(a.Name, b.Name) })
	return all
}

// withNamedHandlers completes a Node's runtimeHandlers. Their features are the agent's own work, so all have the same.
func (r *ociRuntime) withNamedHandlers(listed []v1.NodeRuntimeHandler) []v1.NodeRuntimeHandler {
	for _, handler := range r.handlers {
		listed = append(listed, v1.NodeRuntimeHandler{Name: handler.Name, Features: listed[0].Features})
	}
	return listed
}

// forHandler returns the engine of a handler, given the default one.
func (e engine) forHandler(h handlerRecord) engine {
	// A wrapper looks on PATH for its hooks and for runc or crun, which may be beside it or beside the default program.
	dirs := filepath.SplitList(strings.TrimPrefix(containerspec.DefaultPath, "PATH="))
	for _, dir := range []string{filepath.Dir(e.program), filepath.Dir(h.Program)} {
		if !slices.Contains(dirs, dir) {
			dirs = slices.Insert(dirs, 0, dir)
		}
	}
	handled := engine{program: h.Program, flags: h.Flags, kind: h.Kind, path: "PATH=" + strings.Join(dirs, ":")}
	if e.root != "" {
		handled.root = e.root + "-" + h.Name
	}
	return handled
}

// tryHandler finds the handler's program and asks for its version, to which a wrapper adds that of its runtime.
func (e engine) tryHandler(ctx context.Context, h RuntimeHandler) (_ handlerRecord, version string, _ error) {
	mend := provider.Fix("install it, or correct " + handlersVariable)
	program, err := exec.LookPath(h.Program)
	if err != nil {
		return handlerRecord{}, "", fmt.Errorf("%s cannot be run (%w): %w", h.Program, errors.Unwrap(err), mend)
	}
	record := handlerRecord{RuntimeHandler: RuntimeHandler{Name: h.Name, Program: program, Flags: h.Flags}}
	out, err := e.forHandler(record).run(ctx, "--version")
	if err != nil {
		return handlerRecord{}, "", fmt.Errorf("%w: %w", err, mend)
	}
	for _, kind := range []runtimeKind{crunKind, runscKind} {
		if strings.Contains("\n"+string(out), "\n"+string(kind)+" version ") {
			record.Kind = kind
		}
	}
	switch {
	case record.Kind == crunKind && cgroup.IsHybrid():
		err = fmt.Errorf("%s: %w", notCrun, provider.Fix("use runc, or boot with systemd.unified_cgroup_hierarchy=1"))
	case record.Kind == runscKind && !slices.ContainsFunc(h.Flags, func(flag string) bool { return strings.TrimLeft(flag, "-") == "network=host" }):
		// Only its shim can put a pod's containers in one sandbox. The weaker isolation is for the operator to choose.
		err = fmt.Errorf("runsc's own network stack would take the pod's address away from all but the first run of one container: %w",
			provider.Fix("to use the kernel's stack in the pod's namespace, add --network=host after the program in "+handlersVariable))
	}
	version, _, _ = strings.Cut(string(out), "\n")
	return record, version, err
}

func runtimeClassOf(pod *v1.Pod) string { return ptr.Deref(pod.Spec.RuntimeClassName, "") }

// chooseHandler records the handler of the pod's new sandbox, if the pod has a RuntimeClass.
func (r *ociRuntime) chooseHandler(ctx context.Context, pod *v1.Pod, in provider.Inputs) error {
	class, dir := runtimeClassOf(pod), r.podDirs(pod.UID).disk
	if class == "" {
		return nil
	}
	name, err := provider.RuntimeHandler(ctx, in, class)
	if errors.Is(err, provider.ErrUnread) {
		if last, lost := readHandler(dir); lost == nil {
			name, err = last.Name, nil
		}
	}
	if err != nil {
		return err
	}
	handler, known := r.handlers.find(name)
	if !known {
		return fmt.Errorf("no runtime for %q is configured: add it to the node's %s", name, handlersVariable)
	}
	return r.recordHandler(ctx, handler, dir)
}

func (r *ociRuntime) recordHandler(ctx context.Context, handler RuntimeHandler, dir string) error {
	record, _, err := r.engine.tryHandler(ctx, handler)
	if err != nil {
		return fmt.Errorf("runtime handler %q: %w", handler.Name, err)
	}
	return record.save(dir)
}

// chooseEngine records in a new run's bundle what is to run it. The pod keeps its handler, but a new run
// follows a correction of that handler's program.
func (r *ociRuntime) chooseEngine(ctx context.Context, request supervisor.Request) (engine, error) {
	if runtimeClassOf(request.Pod) == "" {
		return r.engine, nil
	}
	dirs := r.podDirs(request.Pod.UID)
	record, err := readHandler(dirs.disk)
	if err != nil {
		if err = r.chooseHandler(ctx, request.Pod, request.Inputs); err == nil {
			record, err = readHandler(dirs.disk)
		}
		if err != nil {
			return engine{}, err
		}
	}
	handler, known := r.handlers.find(record.Name)
	if !known {
		handler = record.RuntimeHandler
	}
	if err := r.recordHandler(ctx, handler, dirs.bundle(request.ID)); err != nil {
		return engine{}, err
	}
	return r.engineOf(dirs.bundle(request.ID))
}

// engineOf returns the engine that was given the bundle.
func (r *ociRuntime) engineOf(bundle string) (engine, error) {
	record, err := readHandler(bundle)
	if errors.Is(err, fs.ErrNotExist) {
		return r.engine, nil
	}
	return r.engine.forHandler(record), err
}

// removeFromEngine kills whatever is left of the bundle's container, and has its runtime forget it.
func (r *ociRuntime) removeFromEngine(ctx context.Context, bundle string) error {
	id := filepath.Base(bundle)
	e, err := r.engineOf(bundle)
	switch {
	case err != nil:
		return err
	case e.root == r.engine.root:
		return e.remove(ctx, id)
	case e.problem() != nil:
		// A pod must be able to end after its handler was uninstalled. The rest goes with its cgroup.
		r.host.Log.Warn("a runtime handler's program is gone, so its container is removed without it", "path", e.program)
		err = e.removeState(id)
	default:
		err = e.removeAnyLayout(ctx, id)
	}
	if err != nil {
		return err
	}
	return os.Remove(filepath.Join(bundle, handlerFile))
}

// adaptToHandler adds to a finished configuration what a handler may expect of containerd.
func (b *specBuilder) adaptToHandler(e engine) (err error) {
	if b.spec.Annotations == nil {
		b.spec.Annotations = map[string]string{}
	}
	// With container-type or sandbox-id, a runtime would look for a sandbox container, and there is none.
	pod, ctr := b.request.Pod, b.request.Spec
	for key, value := range map[string]string{
		"sandbox-namespace": pod.Namespace, "sandbox-name": pod.Name, "sandbox-uid": string(pod.UID), "container-name": ctr.Name, "image-name": ctr.Image,
	} {
		b.spec.Annotations["io.kubernetes.cri."+key] = value
	}
	if e.kind != runscKind {
		return nil
	}
	// Its own kernel takes nothing from the namespaces that the configuration joins.
	if target, _ := b.request.Target(); target != 0 || ptr.Deref(pod.Spec.ShareProcessNamespace, false) {
		return supervisor.ConfigError(errors.New("under runsc each container has a sandbox of its own, so neither shareProcessNamespace nor targetContainerName can work"))
	}
	b.spec.Hostname, err = b.runtime.settings.DNS.Hostname(pod)
	return err
}

// inspectHandlers has a finding for each handler in the variable.
func (s *Settings) inspectHandlers(ctx context.Context) (findings []provider.Finding) {
	program, _ := findEngine(s.Runtime, cgroup.IsHybrid()) // CheckHost has passed.
	for _, handler := range s.Handlers {
		record, version, err := engine{program: program}.tryHandler(ctx, handler)
		finding := provider.Finding{Check: "runtime handler", Detail: fmt.Sprintf("%s is %s (%s)", handler.Name, record.Program, version)}
		if fix, failed := errors.AsType[provider.Fix](err); failed {
			finding.Fix = fix
			finding.Detail = fmt.Sprintf("the pods of %s will wait: %s", handler.Name, strings.TrimSuffix(err.Error(), ": "+string(fix)))
		}
		findings = append(findings, finding)
	}
	return findings
}
