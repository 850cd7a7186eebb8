package cluster

import (
	"fmt"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider"
)

func describe(status provider.Status) string {
	words := []string{fmt.Sprintf("%s/%s", status.Phase, status.Reason)}
	for _, c := range status.Containers {
		switch state := c.State; {
		case state.Terminated != nil:
			words = append(words, fmt.Sprintf("exit %d", state.Terminated.ExitCode))
		case state.Waiting != nil:
			words = append(words, state.Waiting.Reason)
		default:
			words = append(words, fmt.Sprintf("ready=%t", c.Ready))
		}
	}
	return strings.Join(words, " ")
}

func TestStatusTellsWhatBecameOfTheRemotePod(t *testing.T) {
	const (
		running   = "containerStatuses: [{name: injected}, {name: main, ready: true, state: {running: {}}}]"
		exited    = "containerStatuses: [{name: main, state: {terminated: {exitCode: 0}}}]"
		preempted = `conditions: [{type: DisruptionTarget, status: "True", reason: PreemptionByScheduler}]`
		runs      = "status: {phase: Running, " + running + "}"
		succeeded = "status: {phase: Succeeded, " + exited + "}"
		grace     = "metadata: {deletionGracePeriodSeconds: 30}, "
		noGrace   = "metadata: {deletionGracePeriodSeconds: 0}, "
	)
	for name, c := range map[string]struct {
		seen                      []string
		gone, stopping, submitted bool
		want                      string
	}{
		"not made yet":            {want: "Pending/ ContainerCreating"},
		"not seen since a start":  {submitted: true, want: "/"},
		"gone while we were away": {submitted: true, gone: true, want: "Failed/RemotePodDeleted"},
		"unschedulable": {
			seen: []string{`status: {phase: Pending, conditions: [{type: PodScheduled, status: "False", reason: Unschedulable}]}`},
			want: "Pending/Unschedulable Unschedulable",
		},
		"running": {seen: []string{runs}, want: "Running/ ready=true"},
		"on a silent node": {
			seen: []string{`status: {phase: Running, conditions: [{type: Ready, status: "False"}, {type: ContainersReady, status: "True"}], ` + running + "}"},
			want: "Running/ ready=false",
		},
		"completed, then collected": {seen: []string{runs, noGrace + succeeded}, gone: true, want: "Succeeded/ exit 0"},
		"completed, then old news":  {seen: []string{succeeded, runs}, want: "Succeeded/ exit 0"},
		"stopped by us":             {seen: []string{grace + runs, noGrace + succeeded}, stopping: true, want: "Succeeded/ exit 0"},
		"deleted by another":        {seen: []string{grace + runs, noGrace + succeeded}, want: "Failed/RemotePodDeleted exit 0"},
		"deleted by force":          {seen: []string{runs, noGrace + runs}, gone: true, want: "Failed/RemotePodDeleted exit 137"},
		"replaced by a namesake":    {seen: []string{runs, "metadata: {uid: other}, " + succeeded}, want: "Failed/RemotePodDeleted exit 137"},
		"preempted":                 {seen: []string{grace + "status: {phase: Succeeded, " + preempted + ", " + exited + "}"}, want: "Failed/Evicted exit 0"},
		"failed with its node":      {seen: []string{"status: {phase: Failed, " + preempted + ", " + running + "}"}, want: "Failed/Evicted exit 137"},
		"refused by its kubelet":    {seen: []string{"status: {phase: Failed, reason: OutOfcpu}"}, want: "Failed/OutOfcpu"},
	} {
		t.Run(name, func(t *testing.T) {
			home := homePod(t, "containers: [{name: main}]")
			if c.submitted {
				home.Status.Conditions = []v1.PodCondition{{Type: provider.SubmittedCondition, Reason: string(provider.Submitted)}}
			}
			var l podLifecycle
			l.advance(podEvent{kind: eventSync, pod: home})
			for _, text := range c.seen {
				state, remote := parse[v1.Pod](t, "{"+text+"}"), translated(t, home)
				remote.UID, remote.DeletionGracePeriodSeconds, remote.Status = state.UID, state.DeletionGracePeriodSeconds, state.Status
				remote.Spec.SchedulingGates, remote.Spec.Containers = nil, append(remote.Spec.Containers, v1.Container{Name: "injected"})
				l.advance(podEvent{kind: eventObserved, pod: remote})
			}
			if c.gone {
				l.advance(podEvent{kind: eventAbsent})
			}
			if c.stopping {
				l.advance(podEvent{kind: eventStop, pod: home})
			}
			equal(t, c.want, describe(l.status(provider.Problem{})))
		})
	}
}

func TestRemoteDefaultsAreNoResize(t *testing.T) {
	home := homePod(t, "containers: [{name: main, resources: {requests: {cpu: 1}}}]")
	remote, defaulted := translated(t, home), parse[v1.ResourceRequirements](t, "requests: {cpu: 1, memory: 1Gi}")
	remote.Spec.Containers[0].Resources = defaulted
	remote.Status.ContainerStatuses = []v1.ContainerStatus{{Name: "main", Resources: &defaulted}}
	equal(t, &home.Spec.Containers[0].Resources, translateStatus(home, remote).Containers[0].Resources)

	remote.Spec.Containers[0].Resources = parse[v1.ResourceRequirements](t, "requests: {cpu: 2, memory: 1Gi}")
	equal(t, &defaulted, translateStatus(home, remote).Containers[0].Resources)
}

func TestCountersGiveBackTheRemoteRates(t *testing.T) {
	start := metav1.Unix(1000, 0)
	remote := translated(t, homePod(t, "containers: [{name: main}]"))
	remote.UID, remote.Status.StartTime = "remote", &start
	remote.Status.ContainerStatuses = []v1.ContainerStatus{{Name: "main", State: v1.ContainerState{Running: &v1.ContainerStateRunning{StartedAt: start}}}}
	running := []*v1.Pod{remote}

	var m usageMeter
	for _, sample := range []struct {
		second      int
		cpu         string
		wantSeconds float64
	}{{10, "500m", 5}, {10, "500m", 5}, {20, "2", 25}} {
		item := parse[podMetrics](t, "containers: [{name: main, usage: {memory: 1Ki, cpu: "+sample.cpu+"}}]")
		item.Metadata, item.Timestamp.Time = remote.ObjectMeta, start.Add(time.Duration(sample.second)*time.Second)
		pod := m.summarize([]podMetrics{item}, running, item.Timestamp.Time).Pods[0]
		equal(t, "team/web uid-1", pod.PodRef.Namespace+"/"+pod.PodRef.Name+" "+pod.PodRef.UID)
		equal(t, sample.wantSeconds, float64(*pod.Containers[0].CPU.UsageCoreNanoSeconds)/1e9)
		equal(t, 1024, *pod.Memory.WorkingSetBytes)
		m.summarize(nil, running, item.Timestamp.Time) // an answer without the pod loses nothing
	}
}
