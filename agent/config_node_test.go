package agent

import (
	"testing"

	v1 "k8s.io/api/core/v1"
)

func TestOnlyHostsJoinLoadBalancers(t *testing.T) {
	for name, want := range map[ProviderName]bool{Container: false, Process: false, Cluster: true, Plugin: true, Mock: true} {
		config := Config{Provider: name}
		if _, excluded := config.nodeSettings().Labels[v1.LabelNodeExcludeBalancers]; excluded != want {
			t.Errorf("%s: excluded is %t", name, excluded)
		}
	}
}
