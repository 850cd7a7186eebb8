package pods

import (
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/kube/podsync"
	"github.com/vkubelet/vkubelet/provider"
)

func TestAnAddressIsEitherPublishedOrShownInACondition(t *testing.T) {
	pod := &v1.Pod{Spec: v1.PodSpec{HostNetwork: true}}
	status := &v1.PodStatus{HostIPs: []v1.HostIP{{IP: "192.0.2.1"}}}
	for i, step := range []struct {
		report           provider.Status
		published, shown string
	}{
		{},
		{report: provider.Status{UnroutedIPs: []string{"10.0.0.1", "fd00::1"}}, shown: "10.0.0.1,fd00::1"},
		{shown: "10.0.0.1,fd00::1"},
		{report: provider.Status{PodIPs: []string{"10.0.0.1"}}, published: "10.0.0.1"},
		{published: "10.0.0.1"},
		{report: provider.Status{UnroutedIPs: []string{"10.0.0.2"}}, shown: "10.0.0.2"},
	} {
		step.report.OffHost = true
		pod = podsync.WithStatus(pod, compose(pod, status, step.report, time.Now()))
		status = &pod.Status
		var shown string
		if condition := podsync.Condition(status, provider.RemoteAddressCondition); condition != nil {
			shown = condition.Message
		}
		if status.PodIP != step.published || (len(status.PodIPs) > 0) != (step.published != "") || shown != step.shown {
			t.Errorf("step %d: published %q %v and shown %q, want %q and %q", i, status.PodIP, status.PodIPs, shown, step.published, step.shown)
		}
	}
}

func TestWithheldAddressesMoveToTheConditionAndBack(t *testing.T) {
	for want, report := range map[string]provider.Status{"10.0.0.1": {PodIPs: []string{"10.0.0.1"}}, "192.0.2.1": {}} {
		pod := &v1.Pod{Spec: v1.PodSpec{HostNetwork: report.PodIPs == nil}, Status: v1.PodStatus{HostIPs: []v1.HostIP{{IP: "192.0.2.1"}}}}
		start := time.Unix(0, 0)
		for i, withhold := range []bool{false, true, true, false} {
			now := start.Add(time.Duration(i) * time.Minute)
			status := compose(pod, &pod.Status, report, now)
			if withhold {
				status = withholdIPs(pod, &pod.Status, status, now)
			}
			pod = podsync.WithStatus(pod, status)
			shown := podsync.Condition(&pod.Status, provider.RemoteAddressCondition)
			switch {
			case !withhold && (pod.Status.PodIP != want || shown != nil):
				t.Errorf("step %d: published %q and shown %v, want %s published", i, pod.Status.PodIP, shown, want)
			case withhold && (pod.Status.PodIP != "" || pod.Status.PodIPs != nil || shown == nil || shown.Message != want):
				t.Errorf("step %d: published %v and shown %v, want %s shown", i, pod.Status.PodIPs, shown, want)
			case withhold && !shown.LastTransitionTime.Time.Equal(start.Add(time.Minute)):
				t.Errorf("step %d: the condition changed at %s", i, shown.LastTransitionTime)
			}
		}
	}
}
