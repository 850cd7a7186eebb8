package admission

import (
	"strings"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

// AwaitsDevices reports whether the shortage is of devices that the node has, but cannot give out any of.
// So it is while their plugin or the agent restarts, which is no reason to fail a pod that was just scheduled.
func AwaitsDevices(shortage *provider.Rejection, node *v1.Node) bool {
	name := v1.ResourceName(strings.TrimPrefix(shortage.Reason, shortagePrefix))
	return isExtended(name) && count(name, node.Status.Capacity[name]) > 0 && count(name, node.Status.Allocatable[name]) == 0
}
