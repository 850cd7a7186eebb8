package cluster

import (
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

const reasonNotRouted = "PodsNotRouted"

func addressesOf(pod *v1.Pod) (addresses []string) {
	for _, ip := range pod.Status.PodIPs {
		addresses = append(addresses, ip.IP)
	}
	return addresses
}

// withholdAddresses keeps remote addresses out of home's EndpointSlices, where they may be another
// pod's. Those that an earlier agent published stay, as the pod may be serving at them. It needs the lock.
func (c *cluster) withholdAddresses(r *record, status *provider.Status) {
	status.OffHost = true
	if c.options.PodsRouted || len(status.PodIPs) == 0 || slices.Equal(status.PodIPs, addressesOf(r.home)) {
		return
	}
	status.PodIPs, status.UnroutedIPs = nil, status.PodIPs
	if !r.unroutedReported && r.home.Name != "" && conditionOf(r.home, provider.RemoteAddressCondition).Status == "" {
		c.host.Observer.Event(provider.Event{Pod: r.home, Reason: reasonNotRouted, Message: fmt.Sprintf(
			"The pod's address in the remote cluster, %s, is not published, so this cluster's Services leave the pod out. "+
				"If the two pod networks are routed, give the node VKUBELET_PODS_ROUTED=true.", strings.Join(status.UnroutedIPs, " and "))})
	}
	r.unroutedReported = true
}
