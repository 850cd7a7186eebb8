package pods

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/provider"
)

func readyStatus() v1.ContainerStatus {
	return v1.ContainerStatus{
		Name: "main", ContainerID: "test://main", Ready: true, Started: new(true),
		State: v1.ContainerState{Running: &v1.ContainerStateRunning{StartedAt: metav1.Now()}},
	}
}

func exitedStatus(name string, code int32, at time.Time) v1.ContainerStatus {
	return v1.ContainerStatus{
		Name: name, ContainerID: "test://" + name,
		State: v1.ContainerState{Terminated: &v1.ContainerStateTerminated{ExitCode: code, FinishedAt: metav1.NewTime(at)}},
	}
}

func list(statuses ...v1.ContainerStatus) []v1.ContainerStatus { return statuses }

// summary gives the phase, each container's state, and each condition that is false.
func summary(status *v1.PodStatus) []string {
	lines := []string{string(status.Phase)}
	for _, c := range slices.Concat(status.InitContainerStatuses, status.ContainerStatuses) {
		state := "running"
		if c.State.Waiting != nil {
			state = c.State.Waiting.Reason
		} else if exit := c.State.Terminated; exit != nil {
			state = fmt.Sprint("exit ", exit.ExitCode, exit.Reason)
		}
		lines = append(lines, fmt.Sprintf("%s %s x%d", c.Name, state, c.RestartCount))
	}
	for _, c := range status.Conditions {
		if c.Status != v1.ConditionTrue && c.Type != v1.ContainersReady {
			lines = append(lines, strings.TrimSpace(fmt.Sprintf("!%s %s %s", c.Type, c.Reason, c.Message)))
		}
	}
	return lines
}

func TestCompose(t *testing.T) {
	plain := v1.PodSpec{Containers: []v1.Container{{Name: "main"}}}
	staged, gated := plain, plain
	staged.InitContainers = []v1.Container{{Name: "init"}, {Name: "side", RestartPolicy: new(v1.ContainerRestartPolicyAlways)}}
	gated.ReadinessGates = []v1.PodReadinessGate{{ConditionType: "lb"}}
	restarted := readyStatus()
	restarted.RestartCount = 3
	up := provider.Status{Phase: v1.PodRunning, SandboxReady: true, Containers: list(readyStatus())}
	now := time.Now()

	for _, c := range []struct {
		name             string
		spec             v1.PodSpec
		server, previous v1.PodStatus
		report           provider.Status
		want             []string
	}{
		{name: "nothing reported", spec: plain, want: []string{
			"Pending", "main ContainerCreating x0", "!PodReadyToStartContainers",
			"!Ready ContainersNotReady containers with unready status: [main]",
		}},
		{name: "initialising", spec: staged,
			report: provider.Status{Phase: v1.PodPending, SandboxReady: true, InitContainers: list(exitedStatus("init", 0, now))},
			want: []string{
				"Pending", "init exit 0 x0", "side PodInitializing x0", "main PodInitializing x0",
				"!Initialized ContainersNotInitialized containers with incomplete status: [side]",
				"!Ready ContainersNotReady containers with unready status: [side main]",
			}},
		{name: "ready", spec: plain, report: up, want: []string{"Running", "main running x0"}},
		{name: "gate absent", spec: gated, report: up, want: []string{
			"Running", "main running x0", `!Ready ReadinessGatesNotReady corresponding condition of pod readiness gate "lb" does not exist.`,
		}},
		{name: "gate false", spec: gated, report: up, server: v1.PodStatus{Conditions: []v1.PodCondition{{Type: "lb", Status: v1.ConditionFalse}}},
			want: []string{"Running", "main running x0", `!Ready ReadinessGatesNotReady the status of pod readiness gate "lb" is not "True", but False`}},
		{name: "nothing moves back", spec: plain, previous: v1.PodStatus{Phase: v1.PodRunning, ContainerStatuses: list(restarted)},
			report: provider.Status{Phase: v1.PodPending, SandboxReady: true, Containers: up.Containers},
			want:   []string{"Running", "main running x3"}},
		{name: "left out is kept", spec: plain, previous: v1.PodStatus{Phase: v1.PodRunning, ContainerStatuses: list(restarted)},
			report: provider.Status{Phase: v1.PodRunning, SandboxReady: true},
			want:   []string{"Running", "main running x3"}},
		{name: "left out is ended", spec: plain, previous: v1.PodStatus{Phase: v1.PodRunning, ContainerStatuses: list(restarted)},
			report: provider.Status{Phase: v1.PodFailed},
			want:   []string{"Failed", "main exit 137ContainerStatusUnknown x3", "!PodReadyToStartContainers", "!Ready PodFailed"}},
		{name: "terminal is final", spec: plain, previous: v1.PodStatus{Phase: v1.PodSucceeded, ContainerStatuses: list(exitedStatus("main", 0, now))},
			report: provider.Status{Phase: v1.PodFailed, Containers: list(exitedStatus("main", 1, now))},
			want:   []string{"Succeeded", "main exit 0 x0", "!PodReadyToStartContainers", "!Ready PodCompleted"}},
		{name: "failed by another", spec: plain, server: v1.PodStatus{Phase: v1.PodFailed}, report: up,
			want: []string{"Failed", "main running x0", "!Ready PodFailed"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			pod := &v1.Pod{Spec: c.spec, Status: c.server}
			untouched := c.previous.DeepCopy()
			got := compose(pod, &c.previous, c.report, now)
			if diff := cmp.Diff(c.want, summary(got)); diff != "" {
				t.Errorf("(-want +got):\n%s", diff)
			}
			if diff := cmp.Diff(untouched, &c.previous); diff != "" {
				t.Errorf("the previous status was modified:\n%s", diff)
			}
			if diff := cmp.Diff(got, compose(pod, got, c.report, now.Add(time.Hour))); diff != "" {
				t.Errorf("the same report gives another status later:\n%s", diff)
			}
		})
	}
}

func TestHostIPs(t *testing.T) {
	got := withAdmission(&v1.PodStatus{}, &v1.Node{Status: v1.NodeStatus{Addresses: []v1.NodeAddress{
		{Type: v1.NodeHostName, Address: "node"},
		{Type: v1.NodeExternalIP, Address: "2001:db8::1"},
		{Type: v1.NodeInternalIP, Address: "10.0.0.1"},
		{Type: v1.NodeInternalIP, Address: "10.0.0.2"},
	}}}, time.Now()).HostIPs
	if want := []v1.HostIP{{IP: "10.0.0.1"}, {IP: "2001:db8::1"}}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestEndedBefore(t *testing.T) {
	deadline := time.Now()
	early := deadline.Add(-time.Second)
	for _, c := range []struct {
		name   string
		policy v1.RestartPolicy
		report provider.Status
		want   bool
	}{
		{"succeeded in time", v1.RestartPolicyOnFailure, provider.Status{Containers: list(exitedStatus("main", 0, early))}, true},
		{"failed in time", v1.RestartPolicyNever, provider.Status{Containers: list(exitedStatus("main", 1, early))}, true},
		{"init failed in time", v1.RestartPolicyNever, provider.Status{InitContainers: list(exitedStatus("init", 1, early))}, true},
		{"would have restarted", v1.RestartPolicyOnFailure, provider.Status{Containers: list(exitedStatus("main", 1, early))}, false},
		{"always restarts", v1.RestartPolicyAlways, provider.Status{Containers: list(exitedStatus("main", 0, early))}, false},
		{"obeyed the signal", v1.RestartPolicyNever, provider.Status{Containers: list(exitedStatus("main", 0, deadline))}, false},
		{"never started", v1.RestartPolicyNever, provider.Status{InitContainers: list(exitedStatus("init", 0, early))}, false},
	} {
		pod := &v1.Pod{Spec: v1.PodSpec{RestartPolicy: c.policy, Containers: []v1.Container{{Name: "main"}}}}
		if got := endedBefore(pod, c.report, deadline); got != c.want {
			t.Errorf("%s: got %t", c.name, got)
		}
	}
}
