package mock_test

import (
	"slices"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/provider/mock"
	"github.com/vkubelet/vkubelet/provider/providertest"
)

func TestContract(t *testing.T) {
	providertest.Run(t, mock.Open, providertest.Options{})
}

func server() *v1.Pod {
	return providertest.NewPod("web", v1.RestartPolicyAlways, v1.Container{Name: "main", Image: "web:1"})
}

func TestAddresses(t *testing.T) {
	agent := providertest.NewAgent(t, mock.Open)
	// These two have the same CRC-32, and so the same first choice of address.
	first, second, host := server(), server(), server()
	first.UID, second.UID, host.Spec.HostNetwork = "plumless", "buckeroo", true
	a, b := agent.Start(first), agent.Start(second)
	ips := b.Status.PodIPs
	if len(ips) != 1 || slices.Equal(a.Status.PodIPs, ips) {
		t.Fatalf("got addresses %v and %v, want one each", a.Status.PodIPs, ips)
	}
	if got := agent.Start(host).Status.PodIPs; !slices.Equal(got, agent.Host.NodeIPs()) {
		t.Errorf("a host-network pod has %v, want the node's address", got)
	}
	agent.Reopen()
	if got := b.Sync().PodIPs; !slices.Equal(got, ips) {
		t.Errorf("after a restart the address is %v, want %v", got, ips)
	}
}

func TestImageChangeIsOneRestart(t *testing.T) {
	agent := providertest.NewAgent(t, mock.Open)
	pod := agent.Start(server())
	old := pod.Status.Containers[0]
	pod.Spec.Spec.Containers[0].Image = "web:2"
	pod.Sync()
	agent.Reopen()
	got := pod.Sync().Containers[0]
	if last := got.LastTerminationState.Terminated; got.RestartCount != 1 || got.Image != "web:2" || !got.Ready ||
		got.ContainerID == old.ContainerID || last == nil || last.ContainerID != old.ContainerID {
		t.Errorf("got %+v, want one restart into web:2", got)
	}
}

func TestSidecarsAndEphemeralContainersEndWithThePod(t *testing.T) {
	agent := providertest.NewAgent(t, mock.Open)
	spec := server()
	spec.Spec.InitContainers = []v1.Container{{Name: "proxy", Image: "proxy", RestartPolicy: new(v1.ContainerRestartPolicyAlways)}}
	pod := agent.Start(spec)
	pod.Spec.Spec.EphemeralContainers = []v1.EphemeralContainer{{EphemeralContainerCommon: v1.EphemeralContainerCommon{Name: "debug", Image: "sh"}}}
	if got := pod.Sync(); !got.InitContainers[0].Ready || got.InitContainers[0].State.Running == nil || got.EphemeralContainers[0].State.Running == nil {
		t.Fatalf("got %+v, want both running", got)
	}
	agent.Reopen()
	got := pod.Stop(time.Minute)
	if got.Phase != v1.PodSucceeded || got.InitContainers[0].State.Terminated == nil || got.EphemeralContainers[0].State.Terminated == nil {
		t.Errorf("got %+v, want both completed", got)
	}
}

func TestResizeTakesEffectAtOnce(t *testing.T) {
	pod := providertest.NewAgent(t, mock.Open).Start(server())
	pod.Spec.Spec.Containers[0].Resources.Requests = v1.ResourceList{v1.ResourceCPU: resource.MustParse("2")}
	if got := pod.Sync().Containers[0]; got.RestartCount != 0 || got.AllocatedResources.Cpu().Value() != 2 || got.Resources.Requests.Cpu().Value() != 2 {
		t.Errorf("got %+v, want two cores and no restart", got)
	}
}
