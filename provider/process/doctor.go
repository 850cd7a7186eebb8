package process

import (
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

// CheckPod implements provider.PodChecker. It leaves out the refusals that depend on a value, a setting or the host.
func (*Settings) CheckPod(pod *v1.Pod) error { return podspec.ProcessProvider().Check(pod) }
