package providertest

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"reflect"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/vkubelet/vkubelet/provider"
)

// retryPause stands in for the agent's back-off after an error.
const retryPause = 50 * time.Millisecond

// Pod is one pod under an Agent.
type Pod struct {
	// Spec is what the provider gets a copy of, with the last status fed back.
	// After a change to it, call Sync.
	Spec   *v1.Pod
	Inputs *Inputs
	// Status is the provider's last report.
	Status provider.Status

	agent *Agent
	// stopBy is set once the pod is being stopped.
	stopBy time.Time
	// outdated says that the open provider has yet to report on the pod.
	outdated, removed bool
}

// Sync calls the provider's Sync once, or its Stop if the pod is being stopped.
func (p *Pod) Sync() provider.Status {
	p.agent.t.Helper()
	if err := p.call(); err != nil {
		p.agent.t.Fatalf("Sync and Stop must succeed while the backend works, but pod %s got: %v", p.Spec.Name, err)
	}
	return p.Status
}

// Stop calls the provider's Stop once, with a deadline that is grace from now.
// Await repeats the call with the same deadline.
func (p *Pod) Stop(grace time.Duration) provider.Status {
	p.agent.t.Helper()
	p.stopBy = time.Now().Add(grace)
	return p.Sync()
}

// Remove calls the provider's Remove.
func (p *Pod) Remove() {
	p.agent.t.Helper()
	if err := p.promptly("Remove", func(ctx context.Context) error { return p.agent.Provider.Remove(ctx, p.Spec.UID) }); err != nil {
		p.agent.t.Fatalf("Remove of pod %s: %v", p.Spec.Name, err)
	}
	p.removed = true
}

// Await follows the pod until its status is as described, retrying errors.
func (p *Pod) Await(what string, reached func(provider.Status) bool) provider.Status {
	t := p.agent.t
	t.Helper()
	timeout := time.After(waitTimeout)
	for {
		var err error
		var retry <-chan time.Time
		if p.outdated {
			err = p.call()
		}
		_, rejected := errors.AsType[*provider.Rejection](err)
		switch {
		case rejected:
			t.Fatalf("pod %s was rejected before it was %s: %v", p.Spec.Name, what, err)
		case err != nil:
			retry = time.After(retryPause)
		case reached(p.Status):
			return p.Status
		case p.Status.Finished():
			t.Fatalf("pod %s finished without being %s: %s", p.Spec.Name, what, describe(p.Status))
		}
		select {
		case <-p.agent.observer.changed(p.Spec.UID):
			p.outdated = true
		case <-retry:
		case <-timeout:
			t.Fatalf("pod %s was not %s in %s (is a PodChanged missing?); last error: %v; last status: %s",
				p.Spec.Name, what, waitTimeout, err, describe(p.Status))
		}
	}
}

// AwaitReady waits for the pod to be Running with all its containers ready.
func (p *Pod) AwaitReady() provider.Status {
	p.agent.t.Helper()
	return p.Await("running and ready", func(s provider.Status) bool {
		return s.Phase == v1.PodRunning && len(s.Containers) == len(p.Spec.Spec.Containers) &&
			!slices.ContainsFunc(s.Containers, func(c v1.ContainerStatus) bool { return !c.Ready })
	})
}

// AwaitFinished waits for the pod to have ended for good.
func (p *Pod) AwaitFinished() provider.Status {
	p.agent.t.Helper()
	return p.Await("finished", provider.Status.Finished)
}

// Ref names one of the pod's containers.
func (p *Pod) Ref(container string) provider.ContainerRef {
	return provider.ContainerRef{Pod: p.Spec.UID, Name: container}
}

// Logs returns a container's log, from a provider that is a LogReader.
func (p *Pod) Logs(container string, opts provider.LogOptions) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), waitTimeout)
	defer cancel()
	var log strings.Builder
	err := p.agent.Provider.(provider.LogReader).Logs(ctx, p.Ref(container), opts, &log)
	return log.String(), err
}

// AwaitLog waits for a container's log to hold the text.
func (p *Pod) AwaitLog(container, text string) {
	p.agent.t.Helper()
	// A provider announces no output, so this has to ask.
	for end := time.Now().Add(waitTimeout); ; time.Sleep(retryPause) {
		log, err := p.Logs(container, provider.LogOptions{})
		if strings.Contains(log, text) {
			return
		}
		if time.Now().After(end) {
			p.agent.t.Fatalf("the log of %s/%s lacks %q: got %q, error %v", p.Spec.Name, container, text, log, err)
		}
	}
}

// promptly fails the test if the method does not return in time, even if it ignores its context.
func (p *Pod) promptly(method string, call func(context.Context) error) error {
	p.agent.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), waitTimeout)
	defer cancel()
	returned := make(chan error, 1)
	go func() { returned <- call(ctx) }()
	var err error
	select {
	case err = <-returned:
	case <-ctx.Done():
	}
	if ctx.Err() != nil {
		p.agent.t.Fatalf("%s must be prompt and leave slow work to the background, but took over %s for pod %s", method, waitTimeout, p.Spec.Name)
	}
	return err
}

// call makes one call, and checks the rules that apply to every call.
func (p *Pod) call() error {
	t := p.agent.t
	t.Helper()
	want := p.Spec.DeepCopy()
	p.agent.Journal.show(want)
	given := want.DeepCopy()
	var status provider.Status
	var err error
	if p.stopBy.IsZero() {
		err = p.promptly("Sync", func(ctx context.Context) (err error) {
			status, err = p.agent.Provider.Sync(ctx, given, p.Inputs)
			return err
		})
	} else {
		err = p.promptly("Stop", func(ctx context.Context) (err error) {
			status, err = p.agent.Provider.Stop(ctx, given, p.stopBy)
			return err
		})
	}
	if !reflect.DeepEqual(given, want) {
		t.Errorf("a provider must not modify the pod that it is given, but pod %s changed", p.Spec.Name)
	}
	if p.outdated = err != nil; err != nil {
		return err
	}

	if p.Status.Finished() && !status.Finished() {
		t.Errorf("a finished pod must stay so, but pod %s went from %s to %s", p.Spec.Name, p.Status.Phase, status.Phase)
	}
	for _, c := range slices.Concat(status.InitContainers, status.Containers, status.EphemeralContainers) {
		if status.Finished() && c.State.Running != nil {
			t.Errorf("nothing of a finished pod may run, but container %s does: %s", c.Name, describe(status))
		}
	}
	p.Status = status
	p.feedBack()
	return nil
}

// feedBack gives the pod the status that it would come to have on the API server.
func (p *Pod) feedBack() {
	status := &p.Spec.Status
	if !provider.IsTerminal(status.Phase) {
		status.Phase, status.Reason, status.Message = p.Status.Phase, p.Status.Reason, p.Status.Message
	}
	if ips := p.Status.PodIPs; len(ips) > 0 {
		status.PodIP, status.PodIPs = ips[0], nil
		for _, ip := range ips {
			status.PodIPs = append(status.PodIPs, v1.PodIP{IP: ip})
		}
	}
	status.InitContainerStatuses = overlay(status.InitContainerStatuses, p.Status.InitContainers)
	status.ContainerStatuses = overlay(status.ContainerStatuses, p.Status.Containers)
	status.EphemeralContainerStatuses = overlay(status.EphemeralContainerStatuses, p.Status.EphemeralContainers)
}

func overlay(kept, reported []v1.ContainerStatus) []v1.ContainerStatus {
	for _, container := range reported {
		if i := slices.IndexFunc(kept, func(c v1.ContainerStatus) bool { return c.Name == container.Name }); i >= 0 {
			kept[i] = *container.DeepCopy()
		} else {
			kept = append(kept, *container.DeepCopy())
		}
	}
	return kept
}

// describe shows times in whole seconds, which is all that the API server keeps.
func describe(status provider.Status) string {
	text, err := json.Marshal(status)
	if err != nil {
		return err.Error()
	}
	return string(text)
}

// Shell returns a container that runs a script with `sh -c`.
func Shell(name, image, script string) v1.Container {
	return v1.Container{Name: name, Image: image, Command: []string{"sh", "-c", script}}
}

// NewPod returns a pod for Agent.Add or Agent.Start.
func NewPod(name string, policy v1.RestartPolicy, containers ...v1.Container) *v1.Pod {
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       v1.PodSpec{RestartPolicy: policy, Containers: containers},
	}
}

// withDefaults returns the pod as a provider gets it: created, bound and admitted.
func withDefaults(pod *v1.Pod, host provider.Host) *v1.Pod {
	pod = pod.DeepCopy()
	now := metav1.Now().Rfc3339Copy()
	pod.UID = cmp.Or(pod.UID, uuid.NewUUID())
	pod.Namespace = cmp.Or(pod.Namespace, metav1.NamespaceDefault)
	pod.Generation, pod.CreationTimestamp = 1, now

	spec := &pod.Spec
	spec.NodeName = host.NodeName
	spec.RestartPolicy = cmp.Or(spec.RestartPolicy, v1.RestartPolicyAlways)
	spec.DNSPolicy = cmp.Or(spec.DNSPolicy, v1.DNSClusterFirst)
	spec.SchedulerName = cmp.Or(spec.SchedulerName, v1.DefaultSchedulerName)
	spec.ServiceAccountName = cmp.Or(spec.ServiceAccountName, "default")
	spec.SecurityContext = cmp.Or(spec.SecurityContext, &v1.PodSecurityContext{})
	spec.EnableServiceLinks = cmp.Or(spec.EnableServiceLinks, new(v1.DefaultEnableServiceLinks))
	spec.TerminationGracePeriodSeconds = cmp.Or(spec.TerminationGracePeriodSeconds, new(int64(v1.DefaultTerminationGracePeriodSeconds)))
	for _, containers := range [][]v1.Container{spec.InitContainers, spec.Containers} {
		for i := range containers {
			defaultContainer(&containers[i])
		}
	}

	status := &pod.Status
	status.Phase = cmp.Or(status.Phase, v1.PodPending)
	status.StartTime = cmp.Or(status.StartTime, &now)
	status.HostIP = host.NodeIPs()[0]
	status.HostIPs = []v1.HostIP{{IP: status.HostIP}}
	return pod
}

func defaultContainer(c *v1.Container) {
	c.ImagePullPolicy = cmp.Or(c.ImagePullPolicy, v1.PullIfNotPresent)
	c.TerminationMessagePath = cmp.Or(c.TerminationMessagePath, v1.TerminationMessagePathDefault)
	c.TerminationMessagePolicy = cmp.Or(c.TerminationMessagePolicy, v1.TerminationMessageReadFile)
	for i := range c.Ports {
		c.Ports[i].Protocol = cmp.Or(c.Ports[i].Protocol, v1.ProtocolTCP)
	}
	for _, probe := range []*v1.Probe{c.StartupProbe, c.ReadinessProbe, c.LivenessProbe} {
		if probe == nil {
			continue
		}
		probe.TimeoutSeconds, probe.PeriodSeconds = cmp.Or(probe.TimeoutSeconds, 1), cmp.Or(probe.PeriodSeconds, 10)
		probe.SuccessThreshold, probe.FailureThreshold = cmp.Or(probe.SuccessThreshold, 1), cmp.Or(probe.FailureThreshold, 3)
		defaultHTTP(probe.HTTPGet)
	}
	if c.Lifecycle != nil {
		for _, hook := range []*v1.LifecycleHandler{c.Lifecycle.PostStart, c.Lifecycle.PreStop} {
			if hook != nil {
				defaultHTTP(hook.HTTPGet)
			}
		}
	}
}

func defaultHTTP(get *v1.HTTPGetAction) {
	if get != nil {
		get.Path, get.Scheme = cmp.Or(get.Path, "/"), cmp.Or(get.Scheme, v1.URISchemeHTTP)
	}
}
