package devices

import (
	"cmp"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	apiresource "k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider"
)

// Describe adds the plugins' resources to the Node, whose lists must not be nil. A
// device is allocatable only while its plugin is there and calls it healthy.
func (m *Manager) Describe(info *provider.NodeInfo) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for name, r := range m.resources {
		info.Capacity[name] = *apiresource.NewQuantity(int64(r.capacity), apiresource.DecimalSI)
		info.Reserved[name] = *apiresource.NewQuantity(int64(r.capacity-r.devices.countHealthy()), apiresource.DecimalSI)
	}
	info.DeviceResources = slices.Sorted(maps.Keys(m.resources))
	info.RetiredResources = sets.List(m.retired)
}

// Allocatable returns the healthy devices, those in use included.
func (m *Manager) Allocatable() map[v1.ResourceName][]Device {
	lists := map[v1.ResourceName]deviceList{}
	m.mu.Lock()
	for name, r := range m.resources {
		lists[name] = r.devices
	}
	m.mu.Unlock()
	devices := map[v1.ResourceName][]Device{}
	for name, list := range lists {
		for _, id := range list.healthy() {
			devices[name] = append(devices[name], list[id].Device)
		}
	}
	return devices
}

// Assigned returns a container's devices, which must not be modified.
func (m *Manager) Assigned(uid types.UID, container string) map[v1.ResourceName][]Device {
	m.mu.Lock()
	defer m.mu.Unlock()
	devices := map[v1.ResourceName][]Device{}
	if pod := m.pods[uid]; pod != nil {
		for _, a := range pod.assignments {
			if a.Container == container {
				devices[a.Resource] = a.Devices
			}
		}
	}
	return devices
}

// AddHealth fills in allocatedResourcesStatus. Observer.PodChanged follows its changes.
func (m *Manager) AddHealth(uid types.UID, statuses []v1.ContainerStatus) {
	m.mu.Lock()
	defer m.mu.Unlock()
	pod := m.pods[uid]
	if pod == nil {
		return
	}
	for _, a := range pod.assignments {
		i := slices.IndexFunc(statuses, func(status v1.ContainerStatus) bool { return status.Name == a.Container })
		r := m.resources[a.Resource]
		if i < 0 || r == nil {
			continue
		}
		status := v1.ResourceStatus{Name: a.Resource}
		for _, id := range idsOf(a) {
			status.Resources = append(status.Resources, v1.ResourceHealth{ResourceID: v1.ResourceID(id), Health: r.devices.health(id)})
		}
		list := &statuses[i].AllocatedResourcesStatus
		*list = append(*list, status)
		slices.SortFunc(*list, func(a, b v1.ResourceStatus) int { return cmp.Compare(a.Name, b.Name) })
	}
}
