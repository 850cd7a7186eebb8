package slurm

import (
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/slurmsite"
)

func TestOnlyARoutedPodOnTheHostsNetworkPublishesItsAddress(t *testing.T) {
	t.Parallel()
	const routed = "VKUBELET_PODS_ROUTED=true"
	for name, c := range map[string]struct {
		env                      []string
		byDefault, ofHostNetwork string
	}{
		"not routed":  {nil, "", ""},
		"routed":      {[]string{routed}, "", slurmsite.ComputeIP},
		"all on host": {[]string{routed, "VKUBELET_SLURM_NETWORK=host"}, slurmsite.ComputeIP, slurmsite.ComputeIP},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := startNode(t, c.env...)
			onHost := n.pod("host", idle)
			onHost.Spec.HostNetwork = true
			for pod, want := range map[*v1.Pod]string{n.Create(n.pod("default", idle)): c.byDefault, n.Create(onHost): c.ofHostNetwork} {
				expect.Equal(t, "the address of pod "+pod.Name, n.Await(pod, "be Ready", harness.Ready).Status.PodIP, want)
			}
		})
	}
}
