package devices

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"golang.org/x/time/rate"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
)

const (
	// maxResources bounds what plugins can add to the Node.
	maxResources = 256
	// maxConnections bounds the plugins of one resource.
	maxConnections = 4
	// reportBurst is how many changes of a resource are reported at once. It covers a few restarts of its plugin.
	reportBurst = 10
)

// resource is an extended resource that has, or lately had, a plugin. Manager.mu guards it.
type resource struct {
	name v1.ResourceName
	// turn is held by the pod that is getting its devices. Plugins expect one at a time, as under the kubelet.
	turn chan struct{}

	// connected holds the plugins in order of arrival. There are two during a rollout.
	connected []*plugin
	// plugin is the latest of them that has listed its devices. It and devices are nil if none has.
	plugin  *plugin
	devices deviceList
	// capacity outlasts the plugin by the grace period.
	capacity int
	grace    *time.Timer

	// reports paces the writes to the API server that a flapping device causes. reportDue is set while one waits.
	reports   *rate.Limiter
	reportDue bool
}

// addResource needs m.mu.
func (m *Manager) addResource(name v1.ResourceName, capacity int) *resource {
	r := &resource{name: name, turn: make(chan struct{}, 1), capacity: capacity, reports: rate.NewLimiter(rate.Every(m.opts.ReportPeriod), reportBurst)}
	m.resources[name] = r
	m.retired.Delete(name)
	return r
}

// isExtended reports whether a plugin may serve a resource of this name.
func isExtended(name v1.ResourceName) bool {
	text := string(name)
	native := !strings.Contains(text, "/") || strings.Contains(text, v1.ResourceDefaultNamespacePrefix)
	return !native && !strings.HasPrefix(text, v1.DefaultResourceRequestsPrefix) &&
		len(validation.IsQualifiedName(v1.DefaultResourceRequestsPrefix+text)) == 0
}

// deviceList holds a plugin's devices by ID. It is replaced, never modified.
type deviceList map[string]listedDevice

type listedDevice struct {
	Device
	healthy bool
}

// newDeviceList counts an ID once, and as healthy only if each mention of it says so.
func newDeviceList(devices []*pluginapi.Device) deviceList {
	list := make(deviceList, len(devices))
	for _, device := range devices {
		earlier, repeated := list[device.ID]
		listed := listedDevice{Device{ID: device.ID}, device.Health == pluginapi.Healthy && (!repeated || earlier.healthy)}
		for _, node := range device.GetTopology().GetNodes() {
			listed.NUMANodes = append(listed.NUMANodes, node.ID)
		}
		list[device.ID] = listed
	}
	return list
}

// healthy returns IDs in order.
func (l deviceList) healthy() (ids []string) {
	for id, device := range l {
		if device.healthy {
			ids = append(ids, id)
		}
	}
	slices.Sort(ids)
	return ids
}

func (l deviceList) countHealthy() (count int) {
	for _, device := range l {
		if device.healthy {
			count++
		}
	}
	return count
}

func (l deviceList) health(id string) v1.ResourceHealthStatus {
	switch device, listed := l[id]; {
	case !listed:
		return v1.ResourceHealthStatusUnknown
	case device.healthy:
		return v1.ResourceHealthStatusHealthy
	default:
		return v1.ResourceHealthStatusUnhealthy
	}
}

func (m *Manager) attach(p *plugin) (*resource, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	r := m.resources[p.resource]
	if r == nil {
		if len(m.resources) >= maxResources {
			return nil, fmt.Errorf("the node has the resources of %d device plugins already", maxResources)
		}
		r = m.addResource(p.resource, 0)
	}
	// One that registers again and again must not pile up connections. The one in use stays.
	if len(r.connected) == maxConnections {
		oldest := slices.IndexFunc(r.connected, func(other *plugin) bool { return other != r.plugin })
		_ = r.connected[oldest].conn.Close() // which ends its Serve
		r.connected = slices.Delete(r.connected, oldest, oldest+1)
	}
	r.connected = append(r.connected, p)
	m.refresh(r)
	return r, nil
}

// update takes a plugin's new list, and reports whether that changed the capacity.
func (m *Manager) update(r *resource, p *plugin, devices deviceList) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	before := r.capacity
	p.devices = devices
	m.refresh(r)
	return r.capacity != before
}

func (m *Manager) detach(r *resource, p *plugin) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if i := slices.Index(r.connected, p); i >= 0 {
		r.connected = slices.Delete(r.connected, i, i+1)
		m.refresh(r)
	}
}

// refresh follows a change of the resource's plugins or of their lists. It needs m.mu.
func (m *Manager) refresh(r *resource) {
	before, capacity := r.devices, r.capacity
	r.plugin, r.devices = nil, nil
	for _, p := range r.connected {
		if p.devices != nil {
			r.plugin, r.devices = p, p.devices
		}
	}
	devices := r.devices
	if devices == nil {
		m.beginGracePeriod(r)
	} else {
		r.endGracePeriod()
		r.capacity = len(devices)
	}
	same := r.capacity == capacity && maps.EqualFunc(before, devices, func(a, b listedDevice) bool { return a.healthy == b.healthy })
	if same || r.reportDue {
		return
	}
	r.reportDue = true
	time.AfterFunc(r.reports.Reserve().Delay(), func() { m.report(r) })
}

// report tells of a change in the number or the health of a resource's devices.
func (m *Manager) report(r *resource) {
	m.mu.Lock()
	defer m.mu.Unlock()
	r.reportDue = false
	if m.stopped {
		return
	}
	m.opts.Observer.NodeChanged()
	for uid, pod := range m.pods {
		if slices.ContainsFunc(pod.assignments, func(a assignment) bool { return a.Resource == r.name }) {
			m.opts.Observer.PodChanged(uid)
		}
	}
}

// beginGracePeriod does not prolong one that is running. It needs m.mu.
func (m *Manager) beginGracePeriod(r *resource) {
	if r.grace != nil || m.stopped {
		return
	}
	var timer *time.Timer
	timer = time.AfterFunc(m.opts.GracePeriod, func() {
		wanted := slices.ContainsFunc(m.opts.Pods(), func(pod *v1.Pod) bool { return len(requestsOf(pod, r.name)) > 0 })
		m.mu.Lock()
		defer m.mu.Unlock()
		if r.grace == timer {
			m.expire(r, wanted)
		}
	})
	r.grace = timer
}

func (r *resource) endGracePeriod() {
	if r.grace != nil {
		r.grace.Stop()
		r.grace = nil
	}
}

// expire takes the capacity away. The resource stays known while a pod wants it, since
// that pod would otherwise start with no device. It needs m.mu.
func (m *Manager) expire(r *resource, wanted bool) {
	r.grace = nil
	if r.capacity > 0 {
		m.opts.Log.Warn("a device plugin has not come back, so the Node loses its capacity", "resource", r.name)
		r.capacity = 0
		m.opts.Observer.NodeChanged()
	}
	if wanted || len(r.connected) > 0 || len(m.heldByOthers(r.name, "")) > 0 || len(m.lost) > 0 {
		m.beginGracePeriod(r)
		return
	}
	if err := m.catalog.remove(r.name); err != nil {
		m.opts.Log.Warn("the next agent will wait for a device plugin that has gone", "resource", r.name, "error", err)
	}
	delete(m.resources, r.name)
	if len(m.retired) < maxResources {
		m.retired.Insert(r.name)
	}
	m.opts.Observer.NodeChanged()
}
