package devices

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	apiresource "k8s.io/apimachinery/pkg/api/resource"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/vkubelet/vkubelet/provider/container/devices/devicetest"
	"github.com/vkubelet/vkubelet/provider/container/plugins"
)

type responses = []*pluginapi.ContainerAllocateResponse

func TestNodeFollowsThePluginsList(t *testing.T) {
	r := newRig(t)
	equal(t, "a pod whose resource has no plugin", r.run(r.add("early", 1)), "")
	equal(t, "whether a node without plugins wrote anything", exists(r.opts.StateDir) || exists(r.opts.RunDir), false)
	p := r.serve(&devicetest.Plugin{Resource: gpu}, "a", "b", "c")
	pod := r.add("pod", 2)
	equal(t, "devices", r.run(pod), "a,b")
	health := func() (words []string) {
		statuses := []v1.ContainerStatus{{Name: "main"}}
		r.AddHealth(pod.UID, statuses)
		for _, device := range statuses[0].AllocatedResourcesStatus[0].Resources {
			words = append(words, fmt.Sprint(device.ResourceID, " ", device.Health))
		}
		return words
	}

	p.SetDevices(devicetest.Unhealthy("b", "c"), devicetest.Healthy("a", "a", "c"))
	r.await(gpu, "1 of 3")
	equal(t, "health", health(), []string{"a Healthy", "b Unhealthy"})
	equal(t, "allocatable", r.Allocatable(), map[v1.ResourceName][]Device{gpu: {{ID: "a"}}})
	fails(t, r.start(r.add("late", 1)), "Requested: 1, Available: 0")

	p.Stop()
	r.await(gpu, "0 of 3")
	equal(t, "health", health(), []string{"a Unknown", "b Unknown"})
	equal(t, "a restart without the plugin", r.given(pod, "main"), "a,b")
	r.restart()
	equal(t, "figures after the agent's restart", r.figures(gpu), "0 of 3")
	equal(t, "a restart without the plugin", r.given(pod, "main"), "a,b")
	fails(t, r.start(r.known["late"]), "waiting for the device plugin of "+gpu)

	r.serve(p, "a", "b", "c", "d")
	equal(t, "the waiting pod's device", r.run(r.known["late"]), "c")
	equal(t, "a restart of the pod that came before the plugin", r.given(r.known["early"], "main"), "d")
}

func TestResourceIsRetiredOnlyOnceNoPodWantsIt(t *testing.T) {
	r := newRig(t)
	r.serve(&devicetest.Plugin{Resource: gpu}, "a").Stop()
	waiting := r.add("waiting", 1)
	r.grace = time.Millisecond
	r.restart()
	r.await(gpu, "0 of 0")
	fails(t, r.start(waiting), "waiting for the device plugin")
	r.end(waiting)
	r.await(gpu, "retired")
	equal(t, "a pod whose resource is now the operator's", r.run(r.add("later", 1)), "")
	r.restart()
	equal(t, "figures", r.figures(gpu), "unknown")
}

func TestFlappingDeviceIsReportedAtAPace(t *testing.T) {
	r := newRig(t)
	const changes = 10 * reportBurst
	flap := func(pace time.Duration) {
		r.pace = pace
		r.restart()
		r.reports.Store(0)
		p := &plugin{resource: gpu}
		resource, err := r.attach(p)
		must(t, err)
		for i := range changes {
			r.update(resource, p, deviceList{"a": {healthy: i%2 == 0}})
			if i < reportBurst {
				<-r.nodeChanged
			}
		}
	}
	flap(time.Hour)
	equal(t, "reports", r.reports.Load(), reportBurst)
	flap(50 * time.Millisecond)
	<-r.nodeChanged
}

func TestPodsWaitForAPluginThatOnlyTheNodeRemembers(t *testing.T) {
	r := newRig(t)
	r.Expect(v1.ResourceList{gpu: apiresource.MustParse("2")})
	r.restart()
	equal(t, "figures", r.figures(gpu), "0 of 2")
	pod := r.add("pod", 1)
	fails(t, r.start(pod), "waiting for the device plugin")
	r.serve(&devicetest.Plugin{Resource: gpu}, "a")
	r.Expect(v1.ResourceList{gpu: apiresource.MustParse("2")})
	equal(t, "figures and device", []string{r.figures(gpu), r.run(pod)}, []string{"1 of 1", "a"})
}

func TestRegistration(t *testing.T) {
	r := newRig(t)
	old := r.serve(&devicetest.Plugin{Resource: gpu}, "a")
	next := &devicetest.Plugin{Resource: gpu}
	next.SetDevices(devicetest.Healthy("a", "b"))
	must(t, next.Start(r.opts.Plugins.Path("plugins_registry", "gpu.sock")))
	t.Cleanup(next.Stop)
	r.await(gpu, "2 of 2")
	next.Stop()
	r.await(gpu, "1 of 1")

	for range 2 * maxConnections {
		must(t, old.Register(t.Context()))
	}
	r.mu.Lock()
	connections := len(r.resources[gpu].connected)
	r.mu.Unlock()
	equal(t, "connections", connections, maxConnections)

	for _, name := range []string{"cpu", "kubernetes.io/gpu", "requests.example.com/gpu", "../gpu", "example.com/a/b", ""} {
		old.Resource = name
		fails(t, old.Register(t.Context()), "is invalid")
	}
	fails(t, r.Serve(t.Context(), plugins.Plugin{Name: gpu, Versions: []string{"v1alpha"}}, nil), "not supported")

	other := r.opts.Plugins.Path(socketFolder, "checkpoint")
	must(t, os.WriteFile(other, nil, 0o600))
	r.restart()
	equal(t, "what is left of a socket and a file", []bool{exists(r.socket("gpu")), exists(other)}, []bool{false, true})

	// A plugin that found no kubelet.sock is told as soon as there is one.
	must(t, errors.Join(old.Start(r.socket("gpu")), os.Remove(r.socket("kubelet"))))
	r.awaitSocket()
	equal(t, "whether the plugin's socket is left", exists(r.socket("gpu")), false)
}

func TestInitContainersPassTheirDevicesOnAndSidecarsDoNot(t *testing.T) {
	r := newRig(t)
	var asked []string
	r.serve(&devicetest.Plugin{Resource: gpu, Prefer: func(request *pluginapi.ContainerPreferredAllocationRequest) []string {
		asked = append(asked, fmt.Sprint(request.AllocationSize, request.MustIncludeDeviceIDs, request.AvailableDeviceIDs))
		return []string{"e", "d", "c"}
	}}, "a", "b", "c", "d", "e")
	pod := r.add("pod", 2, asking("first", gpu, 2), sidecar(asking("sidecar", gpu, 1)), asking("second", gpu, 1))
	must(t, r.start(pod))
	var given []string
	for _, name := range []string{"first", "sidecar", "second", "main"} {
		given = append(given, r.given(pod, name))
	}
	equal(t, "devices", given, []string{"d,e", "d", "e", "c,e"})
	equal(t, "the plugin's advice was sought for", asked, []string{"2 [] [a b c d e]", "2 [e] [e a b c]"})
	equal(t, "the rest", r.run(r.add("other", 2)), "a,b")
}

func TestRebootAsksThePluginAgainForTheSameDevices(t *testing.T) {
	r := newRig(t)
	var calls atomic.Int32
	p := r.serve(&devicetest.Plugin{Resource: gpu, Allocate: func(_ context.Context, ids []string) (responses, error) {
		calls.Add(1)
		return devicetest.Response(ids), nil
	}}, "b", "c", "d")
	lucky, unlucky := r.add("lucky", 1), r.add("unlucky", 2)
	equal(t, "devices", []string{r.run(lucky), r.run(unlucky), r.run(lucky)}, []string{"b", "c,d", "b"})
	equal(t, "calls", calls.Load(), 2)

	r.reboot()
	fails(t, r.start(lucky), "waiting for the device plugin")
	p.SetDevices(devicetest.Unhealthy("b"))
	r.connect(p, "0 of 1")
	fails(t, r.start(lucky), "Available: 0")
	p.SetDevices(devicetest.Healthy("a", "b", "d"))
	r.await(gpu, "3 of 3")
	equal(t, "devices", []string{r.run(unlucky), r.run(lucky)}, []string{"a,d", "b"})
	equal(t, "calls", calls.Load(), 4)

	// Each now has half of what it needs.
	r.end(lucky)
	rival := r.add("rival", 2)
	r.serve(p, "a", "b", "c", "d")
	equal(t, "devices", r.run(rival), "b,c")
	r.reboot()
	r.serve(p, "a", "b")
	fails(t, r.start(unlucky), "Available: 1")
	equal(t, "devices", r.run(rival), "a,b")
}

func TestPreStartComesBeforeEachStart(t *testing.T) {
	r := newRig(t)
	var calls atomic.Int32
	r.serve(&devicetest.Plugin{Resource: gpu, PreStart: func(ids []string) error {
		if calls.Add(1) == 2 {
			return fmt.Errorf("cannot reset %s", ids)
		}
		return nil
	}}, "a")
	pod := r.add("pod", 1)
	equal(t, "device", r.run(pod), "a")
	_, err := r.PrepareStart(t.Context(), pod, "main")
	fails(t, err, "cannot reset [a]")
	r.restart()
	_, err = r.PrepareStart(t.Context(), pod, "main")
	fails(t, err, "waiting for the device plugin")
}

func TestBadAnswersGiveAClearErrorAndAreAskedForAgain(t *testing.T) {
	r := newRig(t)
	var answer atomic.Pointer[responses]
	r.serve(&devicetest.Plugin{
		Resource: gpu,
		Prefer: func(*pluginapi.ContainerPreferredAllocationRequest) []string {
			return []string{"a", "nowhere", "c", "c"}
		},
		Allocate: func(_ context.Context, ids []string) (responses, error) {
			if given := answer.Load(); given != nil {
				return *given, nil
			}
			return slices.Concat(devicetest.Response(ids), devicetest.Response(nil)), nil
		},
	}, "a", "b", "c")
	equal(t, "device", r.run(r.add("first", 1)), "a")
	pod := r.add("pod", 2)
	for part, bad := range map[string]responses{
		"no response":          {},
		`"A=B" is not valid`:   {{Envs: map[string]string{"A=B": ""}}},
		"absolute host path":   {{Mounts: []*pluginapi.Mount{{HostPath: "lib", ContainerPath: "/lib"}}}},
		`the permissions "rx"`: {{Devices: []*pluginapi.DeviceSpec{{HostPath: "/dev/x", Permissions: "rx"}}}},
		"larger than max":      {{Envs: map[string]string{"A": strings.Repeat("x", maxResponse)}}},
	} {
		answer.Store(&bad)
		fails(t, r.start(pod), part)
	}
	answer.Store(nil)
	equal(t, "devices", r.run(pod), "b,c")
	fails(t, r.start(r.add("greedy", 1<<62)), "Available: 0")
}

func TestHungOrHugePluginHoldsUpOnlyItsOwnPods(t *testing.T) {
	r := newRig(t)
	const hung = "example.com/hung"
	called := make(chan struct{})
	r.serve(&devicetest.Plugin{Resource: hung, Allocate: func(ctx context.Context, _ []string) (responses, error) {
		close(called)
		<-ctx.Done()
		return nil, ctx.Err()
	}}, "x", "y")
	huge := r.serve(&devicetest.Plugin{Resource: "example.com/huge"}, "x")
	var many []string
	for i := range 5000 {
		many = append(many, strings.Repeat("x", 1000)+strconv.Itoa(i))
	}
	huge.SetDevices(devicetest.Healthy(many...))
	r.await(huge.Resource, "0 of 1")

	ctx, cancel := context.WithCancel(t.Context())
	results := make(chan error)
	for _, uid := range []string{"calling", "queueing"} {
		pod := r.add(uid, 0, asking("init", hung, 1))
		go func() { results <- r.Allocate(ctx, pod) }()
		<-called
	}
	equal(t, "the record of the call in flight", exists(r.store.disk.Path("calling")), true)
	r.serve(&devicetest.Plugin{Resource: gpu}, "a")
	equal(t, "another plugin's device", r.run(r.add("pod", 1)), "a")
	cancel()
	fails(t, <-results, "canceled")
	fails(t, <-results, "canceled")
}

func TestDamagedRecordFreesNoDevice(t *testing.T) {
	r := newRig(t)
	p := r.serve(&devicetest.Plugin{Resource: gpu}, "a", "b")
	pod, next := r.add("pod", 1), r.add("next", 2)
	equal(t, "device", r.run(pod), "a")
	damage := func(path string) {
		data, err := os.ReadFile(path)
		must(t, errors.Join(err, os.WriteFile(path, bytes.ReplaceAll(data, []byte(`"a"`), []byte(`"z"`)), 0o600)))
	}
	for _, path := range []string{r.store.disk.Path(pod.UID), r.store.memory.Path(pod.UID)} {
		damage(path)
		must(t, os.RemoveAll(string(r.catalog)))
		r.restart()
		fails(t, r.start(next), "waiting for the device plugin")
		r.connect(p, "2 of 2")
		fails(t, r.start(next), "Available: 1")
		equal(t, "device", r.given(pod, "main"), "a")
	}

	damage(r.store.disk.Path(pod.UID))
	damage(r.store.memory.Path(pod.UID))
	for range 2 {
		r.restart()
		r.connect(p, "2 of 2")
		fails(t, r.start(next), "until the pod with the UID pod has ended")
	}
	r.serve(&devicetest.Plugin{Resource: "example.com/other"}, "x")
	must(t, r.start(r.add("other", 0, asking("init", "example.com/other", 1))))
	r.end(pod)
	equal(t, "devices", r.run(next), "a,b")

	r.forget(next)
	r.end(r.known["other"])
	r.restart()
	left, err := filepath.Glob(filepath.Join(r.dir, "*", "pods", "*"))
	must(t, err)
	equal(t, "records", left, nil)
}
