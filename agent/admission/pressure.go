package admission

import (
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/klog/v2"

	"github.com/vkubelet/vkubelet/kube/node"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// UnderPressure refuses a pod that would worsen a shortage on the node.
func UnderPressure(pod *v1.Pod, on *v1.Node) error {
	pressure := node.Pressure(on)
	if len(pressure) == 0 || podspec.IsCritical(pod) {
		return nil
	}
	if slices.Equal(pressure, []v1.NodeConditionType{v1.NodeMemoryPressure}) {
		taint := &v1.Taint{Key: v1.TaintNodeMemoryPressure, Effect: v1.TaintEffectNoSchedule}
		if pod.Status.QOSClass != v1.PodQOSBestEffort || corev1.TolerationsTolerateTaint(klog.Background(), pod.Spec.Tolerations, taint, true) {
			return nil
		}
	}
	return &provider.Rejection{Reason: provider.ReasonEvicted, Message: fmt.Sprintf("The node had condition: %v. ", pressure)}
}
