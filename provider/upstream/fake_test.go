package upstream_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	dto "github.com/prometheus/client_model/go"
	"github.com/virtual-kubelet/virtual-kubelet/errdefs"
	"github.com/virtual-kubelet/virtual-kubelet/node"
	"github.com/virtual-kubelet/virtual-kubelet/node/api"
	"github.com/virtual-kubelet/virtual-kubelet/node/nodeutil"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/providertest"
	"github.com/vkubelet/vkubelet/provider/upstream"
)

// style is how a provider differs from others.
type style struct {
	notifies bool
	dropsUID bool
	// plainErrors says "not found" without errdefs.
	plainErrors bool
}

// eachStyle runs the test on a fake clock, for each sort of provider.
func eachStyle(t *testing.T, test func(*testing.T, *fake)) {
	for name, s := range map[string]style{
		"polled":                {},
		"polled without UID":    {dropsUID: true},
		"notifying":             {notifies: true},
		"notifying without UID": {notifies: true, dropsUID: true, plainErrors: true},
	} {
		t.Run(name, func(t *testing.T) { withStyle(t, s, test) })
	}
}

func withStyle(t *testing.T, s style, test func(*testing.T, *fake)) {
	synctest.Test(t, func(t *testing.T) { test(t, &fake{style: s}) })
}

// fake is a virtual-kubelet provider whose pods are in memory, and outlast an agent.
type fake struct {
	style
	options      upstream.Options
	nodeProvider node.NodeProvider
	configure    func(*v1.Node)
	// bound and services are what the API server has.
	bound    func() []*v1.Pod
	services []*v1.Service

	mu     sync.Mutex
	config nodeutil.ProviderConfig
	pods   map[string]*v1.Pod
	notify func(*v1.Pod)
	// calls holds the names of the methods, and given the pods of the calls that take one.
	calls []string
	given map[string][]*v1.Pod
	// hooks run before the method of their name, and can fail it.
	hooks map[string]func(ctx context.Context, name string) error
	// lingers makes DeletePod leave the pod running.
	lingers bool
	// edit changes each pod that the provider shows, and listsNothing empties GetPods' answer.
	edit         func(*v1.Pod)
	listsNothing bool
	logs         func(api.ContainerLogOpts) io.ReadCloser
}

type notifyingFake struct{ *fake }

func (f notifyingFake) NotifyPods(_ context.Context, notify func(*v1.Pod)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.notify = notify
}

func (f *fake) open(ctx context.Context, host provider.Host) (provider.Provider, error) {
	if f.bound != nil {
		host.Pods = f.bound
	}
	host.Services = func() []*v1.Service { return f.services }
	return f.options.Kind("fake", func(config nodeutil.ProviderConfig) (nodeutil.Provider, node.NodeProvider, error) {
		f.config = config
		if f.configure != nil {
			f.configure(config.Node)
		}
		if f.notifies {
			return notifyingFake{f}, f.nodeProvider, nil
		}
		return f, f.nodeProvider, nil
	}).Settings().Open(ctx, host)
}

// start returns an agent that has listed the pods, as a real one has.
func (f *fake) start(t *testing.T) *providertest.Agent {
	agent := providertest.NewAgent(t, f.open)
	agent.List()
	t.Cleanup(func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.hooks = nil
		f.lingers = false
	})
	return agent
}

func (f *fake) hook(method string, hook func(ctx context.Context, name string) error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.hooks == nil {
		f.hooks = map[string]func(context.Context, string) error{}
	}
	f.hooks[method] = hook
}

func (f *fake) failWith(method string, err error) {
	f.hook(method, func(context.Context, string) error { return err })
}

func (f *fake) enter(ctx context.Context, method, name string, pod *v1.Pod) error {
	f.mu.Lock()
	if f.pods == nil {
		f.pods = map[string]*v1.Pod{}
		f.given = map[string][]*v1.Pod{}
	}
	f.calls = append(f.calls, method)
	if pod != nil {
		f.given[method] = append(f.given[method], pod.DeepCopy())
	}
	hook := f.hooks[method]
	f.mu.Unlock()
	if hook == nil {
		return nil
	}
	return hook(ctx, name)
}

func (f *fake) count(method string) int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return len(slices.DeleteFunc(slices.Clone(f.calls), func(call string) bool { return call != method }))
}

func (f *fake) lastGiven(method string) *v1.Pod {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.given[method][len(f.given[method])-1]
}

// stored returns the provider's pod, with its UID.
func (f *fake) stored(name string) *v1.Pod {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.pods[name].DeepCopy()
}

func (f *fake) shown(pod *v1.Pod) *v1.Pod {
	pod = pod.DeepCopy()
	if f.dropsUID {
		pod.UID = ""
	}
	if f.edit != nil {
		f.edit(pod)
	}
	return pod
}

func (f *fake) announce(pod *v1.Pod) {
	f.mu.Lock()
	notify := f.notify
	f.mu.Unlock()
	if notify != nil {
		notify(f.shown(pod))
	}
}

func (f *fake) store(pod *v1.Pod) {
	f.mu.Lock()
	f.pods[pod.Name] = pod
	f.mu.Unlock()
	f.announce(pod)
}

func (f *fake) forget(name string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.pods, name)
}

func (f *fake) setLingers(lingers bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.lingers = lingers
}

// exited returns the pod as it is once its containers have ended.
func exited(pod *v1.Pod, code int32) *v1.Pod {
	pod = pod.DeepCopy()
	pod.Status.Phase = v1.PodSucceeded
	if code != 0 {
		pod.Status.Phase = v1.PodFailed
	}
	for i := range pod.Status.ContainerStatuses {
		pod.Status.ContainerStatuses[i].Ready = false
		pod.Status.ContainerStatuses[i].State = v1.ContainerState{Terminated: &v1.ContainerStateTerminated{ExitCode: code}}
	}
	return pod
}

func (f *fake) notFound() error {
	if f.plainErrors {
		return errors.New("404")
	}
	return errdefs.NotFound("no such pod")
}

// CreatePod ends a pod at once if its script is "exit 0".
func (f *fake) CreatePod(ctx context.Context, pod *v1.Pod) error {
	if err := f.enter(ctx, "CreatePod", pod.Name, pod); err != nil {
		return err
	}
	now := metav1.Now()
	pod.Status = v1.PodStatus{Phase: v1.PodRunning, PodIP: "192.0.2.1"}
	for _, c := range pod.Spec.InitContainers {
		pod.Status.InitContainerStatuses = append(pod.Status.InitContainerStatuses, v1.ContainerStatus{
			Name: c.Name, State: v1.ContainerState{Terminated: &v1.ContainerStateTerminated{FinishedAt: now}},
		})
	}
	for _, c := range pod.Spec.Containers {
		pod.Status.ContainerStatuses = append(pod.Status.ContainerStatuses, v1.ContainerStatus{
			Name: c.Name, Ready: true, ContainerID: fmt.Sprintf("fake://%s/%s", pod.UID, c.Name),
			State: v1.ContainerState{Running: &v1.ContainerStateRunning{StartedAt: now}},
		})
	}
	if slices.Contains(pod.Spec.Containers[0].Command, "exit 0") {
		pod = exited(pod, 0)
	}
	f.store(pod)
	return nil
}

func (f *fake) UpdatePod(ctx context.Context, pod *v1.Pod) error {
	if err := f.enter(ctx, "UpdatePod", pod.Name, pod); err != nil {
		return err
	}
	f.store(pod)
	return nil
}

func (f *fake) DeletePod(ctx context.Context, pod *v1.Pod) error {
	if err := f.enter(ctx, "DeletePod", pod.Name, pod); err != nil {
		return err
	}
	f.mu.Lock()
	stored, lingers := f.pods[pod.Name], f.lingers
	f.mu.Unlock()
	if stored == nil {
		return f.notFound()
	}
	if !lingers {
		f.forget(pod.Name)
		f.announce(exited(stored, 0))
	}
	return nil
}

func (f *fake) get(ctx context.Context, method, name string) (*v1.Pod, error) {
	if err := f.enter(ctx, method, name, nil); err != nil {
		return nil, err
	}
	if pod := f.stored(name); pod != nil {
		return f.shown(pod), nil
	}
	return nil, f.notFound()
}

func (f *fake) GetPod(ctx context.Context, _, name string) (*v1.Pod, error) {
	return f.get(ctx, "GetPod", name)
}

func (f *fake) GetPodStatus(ctx context.Context, _, name string) (*v1.PodStatus, error) {
	pod, err := f.get(ctx, "GetPodStatus", name)
	if err != nil {
		return nil, err
	}
	return &pod.Status, nil
}

func (f *fake) GetPods(ctx context.Context) ([]*v1.Pod, error) {
	if err := f.enter(ctx, "GetPods", "", nil); err != nil {
		return nil, err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.listsNothing {
		return nil, nil
	}
	var pods []*v1.Pod
	for _, pod := range f.pods {
		pods = append(pods, f.shown(pod))
	}
	return pods, nil
}

// GetContainerLogs gives the UID of the pod that has the name, unless logs is set.
func (f *fake) GetContainerLogs(_ context.Context, _, name, _ string, opts api.ContainerLogOpts) (io.ReadCloser, error) {
	if f.logs != nil {
		return f.logs(opts), nil
	}
	return io.NopCloser(strings.NewReader(string(f.stored(name).UID))), nil
}

func (f *fake) RunInContainer(ctx context.Context, _, name, _ string, _ []string, _ api.AttachIO) error {
	return f.enter(ctx, "RunInContainer", name, nil)
}

func (f *fake) AttachToContainer(ctx context.Context, _, name, _ string, _ api.AttachIO) error {
	return f.enter(ctx, "AttachToContainer", name, nil)
}

// PortForward answers in capitals once the client has closed its half.
func (f *fake) PortForward(ctx context.Context, _, name string, _ int32, stream io.ReadWriteCloser) error {
	if err := f.enter(ctx, "PortForward", name, nil); err != nil {
		return err
	}
	request, err := io.ReadAll(stream)
	if err == nil {
		_, err = io.WriteString(stream, strings.ToUpper(string(request)))
	}
	return err
}

func (f *fake) GetStatsSummary(context.Context) (*stats.Summary, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	summary := &stats.Summary{}
	for _, pod := range f.pods {
		summary.Pods = append(summary.Pods, stats.PodStats{PodRef: stats.PodReference{Namespace: pod.Namespace, Name: pod.Name}})
	}
	return summary, nil
}

func (f *fake) GetMetricsResource(context.Context) ([]*dto.MetricFamily, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	family := &dto.MetricFamily{Name: new("pod_memory_working_set_bytes"), Type: dto.MetricType_GAUGE.Enum()}
	for _, pod := range f.pods {
		family.Metric = append(family.Metric, &dto.Metric{
			Label: []*dto.LabelPair{{Name: new("namespace"), Value: &pod.Namespace}, {Name: new("pod"), Value: &pod.Name}},
			Gauge: &dto.Gauge{Value: new(1.0)},
		})
	}
	return []*dto.MetricFamily{family}, nil
}

func server(name string) *v1.Pod {
	return providertest.NewPod(name, v1.RestartPolicyAlways, v1.Container{Name: "main", Image: "web:1"})
}

func ready(agent *providertest.Agent, spec *v1.Pod) *providertest.Pod {
	pod := agent.Start(spec)
	pod.AwaitReady()
	synctest.Wait()
	return pod
}

// pass moves the fake clock on, and lets all that is due happen.
func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func reasons(agent *providertest.Agent) []string {
	var all []string
	for _, event := range agent.Events() {
		all = append(all, event.Reason)
	}
	return slices.Compact(all)
}

func want[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}
