package pods

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

func TestAPodWaitsOnlyWhileItsDevicePluginIsAway(t *testing.T) {
	const gpu = "example.com/gpu"
	withGPU := func(pod *v1.Pod) {
		pod.Spec.Containers[0].Resources.Requests = v1.ResourceList{gpu: resource.MustParse("1")}
	}
	withRig(t, func(r *rig) {
		advertise := func(allocatable, capacity string) {
			r.changeNode(func(node *v1.Node) {
				node.Status.Capacity = v1.ResourceList{gpu: resource.MustParse(capacity)}
				node.Status.Allocatable = v1.ResourceList{gpu: resource.MustParse(allocatable), v1.ResourcePods: resource.MustParse("9")}
			})
		}
		advertise("0", "1")
		first := r.create("first", withGPU)
		r.want("first", "Pending OutOf"+gpu, first, "absent")
		advertise("1", "1")
		r.want("first", "Running", first, "running")
		r.want("surplus", "Failed OutOf"+gpu, r.create("surplus", withGPU), "absent")

		advertise("0", "1")
		late := r.create("late", withGPU)
		r.restartAgent()
		r.want("late", "Pending OutOf"+gpu, late, "absent")
		advertise("0", "0")
		r.want("late", "Failed OutOf"+gpu, late, "absent")
		r.want("first", "Running", first, "running")
	})
}
