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
