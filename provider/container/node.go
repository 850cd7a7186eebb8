//go:build linux

package container

import (
	"context"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/hostinfo"
)

func (r *ociRuntime) Node(ctx context.Context) (provider.NodeInfo, error) {
	info, err := hostinfo.Node(ctx, r.host.StateDir)
	if err != nil {
		return info, err
	}
	info.System.ContainerRuntimeVersion = r.facts.engineVersion
	info.Features = provider.Features{
		Runtime: &v1.NodeFeatures{SupplementalGroupsPolicy: new(true)},
		// The default handler has no name, and is the only one.
		Handlers: []v1.NodeRuntimeHandler{{Features: &v1.NodeRuntimeHandlerFeatures{
			RecursiveReadOnlyMounts: new(r.facts.recursiveReadOnly), UserNamespaces: new(false),
		}}},
		Declared: []string{"InPlacePodVerticalScalingInitContainers"},
	}
	info.ReachesClusterIPs = true
	info.Images = r.images.List()
	if info.NotReady = r.engine.problem(); info.NotReady == nil {
		info.NotReady = r.network.Problem()
	}
	info.Reserved = v1.ResourceList{}
	for _, list := range []v1.ResourceList{r.settings.reserved(), r.settings.Eviction.Reserved(info.Capacity)} {
		for name, quantity := range list {
			sum := info.Reserved[name]
			sum.Add(quantity)
			info.Reserved[name] = sum
		}
	}
	info.MemoryPressure, info.DiskPressure = r.evictor.Pressure()
	return info, nil
}
