package node

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/provider"
)

func TestRetiredResourceStaysAtZeroUntilSomeoneElseSetsIt(t *testing.T) {
	const gpu = "example.com/gpu"
	status := v1.NodeStatus{Capacity: v1.ResourceList{gpu: resource.MustParse("2")}}
	d := description{info: provider.NodeInfo{Capacity: v1.ResourceList{}, RetiredResources: []v1.ResourceName{gpu}}}
	owned := d.setResources(&status, []v1.ResourceName{gpu})
	if left, listed := status.Allocatable[gpu]; !listed || !left.IsZero() {
		t.Errorf("allocatable is %v, want the resource at zero", status.Allocatable)
	}
	status.Capacity[gpu] = resource.MustParse("5")
	d.setResources(&status, owned)
	if left := status.Allocatable[gpu]; left.Value() != 5 {
		t.Errorf("allocatable is %v, want the operator's 5", status.Allocatable)
	}
}
