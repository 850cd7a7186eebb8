package devices

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	apiresource "k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	registerapi "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/devices/devicetest"
	"github.com/vkubelet/vkubelet/provider/container/plugins"
)

const (
	gpu      = "example.com/gpu"
	patience = 30 * time.Second
)

// tester is what *testing.T and *rapid.T share.
type tester interface {
	Helper()
	Fatalf(format string, args ...any)
	Cleanup(func())
	Context() context.Context
}

// rig is a node: it outlasts its Managers, and knows its pods as the supervisor would.
type rig struct {
	*Manager
	t     tester
	dir   string
	grace time.Duration
	pace  time.Duration
	stop  func()
	// nodeChanged is the only thing that wakes await, so a missing notice fails a test.
	nodeChanged chan struct{}
	reports     atomic.Int32

	podsMu  sync.Mutex
	known   map[types.UID]*v1.Pod
	started map[types.UID]bool
}

func newRig(t tester) *rig {
	dir, err := os.MkdirTemp("", "devices")
	must(t, err)
	r := &rig{t: t, dir: dir, pace: time.Nanosecond, stop: func() {}, nodeChanged: make(chan struct{}, 1), known: map[types.UID]*v1.Pod{}, started: map[types.UID]bool{}}
	t.Cleanup(func() {
		r.stop()
		must(t, os.RemoveAll(dir))
	})
	r.restart()
	return r
}

func must(t tester, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

func equal[T any](t tester, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("%s (-want +got):\n%s", what, diff)
	}
}

func fails(t tester, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Fatalf("got the error %v, want one with %q", err, part)
	}
}

func (r *rig) PodChanged(types.UID) {}
func (r *rig) Event(provider.Event) {}
func (r *rig) NodeChanged() {
	r.reports.Add(1)
	select {
	case r.nodeChanged <- struct{}{}:
	default:
	}
}

// restart is as good as kill -9, since a Manager saves nothing when it stops.
func (r *rig) restart() {
	r.t.Helper()
	r.stop()
	log := slog.New(slog.DiscardHandler)
	dir := plugins.Open(filepath.Join(r.dir, "kubelet"), log)
	must(r.t, errors.Join(dir.Problem(), os.RemoveAll(dir.Path(socketFolder, "kubelet.sock"))))
	m, err := Open(Options{
		Plugins: dir, StateDir: filepath.Join(r.dir, "state"), RunDir: filepath.Join(r.dir, "run"), GracePeriod: r.grace, ReportPeriod: r.pace,
		HasSandbox:     func(uid types.UID) bool { return locked(r, func() bool { return r.known[uid] != nil }) },
		SandboxStarted: func(uid types.UID) bool { return locked(r, func() bool { return r.started[uid] }) },
		Pods:           func() []*v1.Pod { return locked(r, func() []*v1.Pod { return slices.Collect(maps.Values(r.known)) }) },
		Observer:       r, Log: log,
	})
	must(r.t, err)
	r.Manager = m
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { _ = m.Run(ctx) })
	running.Go(func() { _ = dir.Watch(ctx, map[string]plugins.Handler{registerapi.DevicePlugin: m}) })
	r.stop = sync.OnceFunc(func() {
		cancel()
		running.Wait()
		dir.Close()
	})
	r.awaitSocket()
}

func (r *rig) awaitSocket() {
	r.t.Helper()
	for deadline := time.Now().Add(patience); !exists(r.socket("kubelet")); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			r.t.Fatalf("kubelet.sock has not appeared")
		}
	}
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

func locked[T any](r *rig, read func() T) T {
	r.podsMu.Lock()
	defer r.podsMu.Unlock()
	return read()
}

func (r *rig) reboot() {
	r.t.Helper()
	r.stop()
	must(r.t, os.RemoveAll(filepath.Join(r.dir, "run")))
	r.podsMu.Lock()
	clear(r.started)
	r.podsMu.Unlock()
	r.restart()
}

func (r *rig) socket(name string) string { return r.opts.Plugins.Path(socketFolder, name+".sock") }

// connect starts and registers the plugin, and waits until the Node has these figures.
func (r *rig) connect(p *devicetest.Plugin, want string) {
	r.t.Helper()
	must(r.t, p.Start(r.socket(filepath.Base(p.Resource))))
	r.t.Cleanup(p.Stop)
	must(r.t, p.Register(r.t.Context()))
	r.await(p.Resource, want)
}

// serve connects a plugin with healthy devices.
func (r *rig) serve(p *devicetest.Plugin, ids ...string) *devicetest.Plugin {
	r.t.Helper()
	p.Stop()
	if _, capacity, known := strings.Cut(r.figures(p.Resource), " of "); known {
		r.await(p.Resource, "0 of "+capacity)
	}
	p.SetDevices(devicetest.Healthy(ids...))
	r.connect(p, fmt.Sprintf("%d of %[1]d", len(ids)))
	return p
}

// figures reads "allocatable of capacity".
func (r *rig) figures(name string) string {
	info := provider.NodeInfo{Capacity: v1.ResourceList{}, Reserved: v1.ResourceList{}}
	r.Describe(&info)
	capacity, listed := info.Capacity[v1.ResourceName(name)]
	switch reserved := info.Reserved[v1.ResourceName(name)]; {
	case listed:
		return fmt.Sprintf("%d of %d", capacity.Value()-reserved.Value(), capacity.Value())
	case slices.Contains(info.RetiredResources, v1.ResourceName(name)):
		return "retired"
	}
	return "unknown"
}

func (r *rig) await(name, want string) {
	r.t.Helper()
	for r.figures(name) != want {
		select {
		case <-r.nodeChanged:
		case <-time.After(patience):
			r.t.Fatalf("the Node was last told of %s: %s, want %s", name, r.figures(name), want)
		}
	}
}

func asking(name string, resource v1.ResourceName, count int64) v1.Container {
	limits := v1.ResourceList{resource: *apiresource.NewQuantity(count, apiresource.DecimalSI)}
	return v1.Container{Name: name, Resources: v1.ResourceRequirements{Limits: limits}}
}

func sidecar(container v1.Container) v1.Container {
	container.RestartPolicy = new(v1.ContainerRestartPolicyAlways)
	return container
}

// add makes a pod with a container called main.
func (r *rig) add(uid string, count int64, init ...v1.Container) *v1.Pod {
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: types.UID(uid)}, Spec: v1.PodSpec{InitContainers: init, Containers: []v1.Container{asking("main", gpu, count)}}}
	r.podsMu.Lock()
	defer r.podsMu.Unlock()
	r.known[pod.UID] = pod
	return pod
}

// start is StartSandbox.
func (r *rig) start(pod *v1.Pod) error {
	err := r.Allocate(r.t.Context(), pod)
	r.podsMu.Lock()
	defer r.podsMu.Unlock()
	r.started[pod.UID] = err == nil
	return err
}

// run starts the pod, and returns what its main container is given.
func (r *rig) run(pod *v1.Pod) string {
	r.t.Helper()
	must(r.t, r.start(pod))
	return r.given(pod, "main")
}

func (r *rig) given(pod *v1.Pod, container string) string {
	r.t.Helper()
	edits, err := r.PrepareStart(r.t.Context(), pod, container)
	must(r.t, err)
	return edits.Env[devicetest.Variable]
}

// forget ends a pod behind the Manager's back.
func (r *rig) forget(pod *v1.Pod) {
	r.podsMu.Lock()
	defer r.podsMu.Unlock()
	delete(r.known, pod.UID)
	delete(r.started, pod.UID)
}

func (r *rig) end(pod *v1.Pod) {
	r.t.Helper()
	must(r.t, r.Release(pod.UID))
	r.forget(pod)
}
