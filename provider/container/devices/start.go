package devices

import (
	"cmp"
	"context"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
)

// Edits is what a container needs in order to use its devices.
type Edits struct {
	Env, Annotations map[string]string
	Mounts           []*pluginapi.Mount
	Nodes            []*pluginapi.DeviceSpec
	CDIDevices       []string
}

// PrepareStart is called before each start of a container. It needs the plugin only if that
// asks for PreStartContainer, or came after the pod, or if its response has been lost.
func (m *Manager) PrepareStart(ctx context.Context, pod *v1.Pod, container string) (Edits, error) {
	var edits Edits
	for _, r := range m.resourcesOf(pod) {
		requests := slices.DeleteFunc(requestsOf(pod, r.name), func(other request) bool { return other.container != container })
		if len(requests) == 0 {
			continue
		}
		if err := m.assign(ctx, r, pod, requests, false); err != nil {
			return Edits{}, err
		}
		a := find(m.assignmentsOf(pod.UID, r.name), container)
		if err := m.preStart(ctx, r, a); err != nil {
			return Edits{}, err
		}
		edits.add(a.Response)
	}
	return edits, nil
}

func (m *Manager) preStart(ctx context.Context, r *resource, a assignment) error {
	m.mu.Lock()
	p := r.plugin
	m.mu.Unlock()
	switch {
	case p != nil:
		return p.preStart(ctx, idsOf(a))
	case a.PreStart:
		return m.errNoPlugin(r.name)
	}
	return nil
}

// add keeps the first of two entries that have one name or path, as the kubelet does.
func (e *Edits) add(response *pluginapi.ContainerAllocateResponse) {
	e.Env = withDefaults(e.Env, response.GetEnvs())
	e.Annotations = withDefaults(e.Annotations, response.GetAnnotations())
	e.Mounts = uniqueBy(slices.Concat(e.Mounts, response.GetMounts()), (*pluginapi.Mount).GetContainerPath)
	e.Nodes = uniqueBy(slices.Concat(e.Nodes, response.GetDevices()), func(node *pluginapi.DeviceSpec) string {
		return cmp.Or(node.ContainerPath, node.HostPath)
	})
	for _, device := range response.GetCdiDevices() {
		e.CDIDevices = append(e.CDIDevices, device.Name)
	}
}

func withDefaults(values, defaults map[string]string) map[string]string {
	merged := map[string]string{}
	maps.Copy(merged, defaults)
	maps.Copy(merged, values)
	return merged
}

func uniqueBy[T any](items []T, key func(T) string) []T {
	seen := sets.New[string]()
	return slices.DeleteFunc(items, func(item T) bool {
		repeated := seen.Has(key(item))
		seen.Insert(key(item))
		return repeated
	})
}
