package process

import (
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider/supervisor"
)

func (*processProvider) completeFromCgroups(*stats.NodeStats, []supervisor.PodSummary) {}
