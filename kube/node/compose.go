package node

import (
	"cmp"
	"encoding/json"
	"maps"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/version"
	kubeletapis "k8s.io/kubelet/pkg/apis"

	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/provider"
)

const (
	// ProviderLabel names the provider on every Node.
	ProviderLabel = "virtual-kubelet.io/provider"
	// TypeLabel is VirtualType on every Node but those of the container provider.
	TypeLabel = "type"
	// VirtualType is what charts look for to recognise a virtual node.
	VirtualType = "virtual-kubelet"

	// hostProvider runs an ordinary Linux node. It has no TypeLabel, which charts take to mean that there is no host.
	hostProvider = "container"

	agentAnnotation = "virtual-kubelet.io/agent-id"
	ownedAnnotation = "virtual-kubelet.io/owned-fields"

	// versionMark ends kubeletVersion. It is build metadata, so it plays no part
	// when versions are compared.
	versionMark = "vkubelet"

	// The kubelet's bounds on the images in a Node's status.
	maxImages, maxImageNames = 50, 5
)

// Settings are the operator's and the agent's part of the Node.
type Settings struct {
	Name string
	// AgentID tells this agent from another that was given the same Name.
	AgentID    string
	Provider   string
	ProviderID string
	// SecondIP, if valid, is of the other family than IP.
	IP, SecondIP netip.Addr
	// GatewayKey is empty unless the node links to the gateway.
	GatewayKey gateway.Fingerprint
	// KeepGatewayEndpoint leaves the gateway's address and port on a Node that has them, until Advertise is called.
	KeepGatewayEndpoint bool
	// ServerVersion is the API server's, which the Node reports as its own.
	ServerVersion *version.Version

	// Labels, OS and Capacity override the defaults and what the provider says.
	Labels   map[string]string
	OS       string
	Capacity v1.ResourceList

	// Taint is put on a new Node, unless Untainted is set.
	Taint     v1.Taint
	Untainted bool
}

// description is everything that the agent sets on its Node.
type description struct {
	Settings
	info provider.NodeInfo
	port int32
	// gatewayEndpoint, if valid, is advertised in the place of IP and port.
	gatewayEndpoint netip.AddrPort
	// network is nil unless the agent keeps routes.
	network *PodNetwork
	// awaitedDrivers has the node ID of each CSI driver of the agent's last run that has yet to register again.
	awaitedDrivers map[string]string
}

// ownedFields is kept on the Node, so that what an earlier configuration put
// there can be distinguished from what others set, and removed.
type ownedFields struct {
	Labels             []string          `json:"labels,omitempty"`
	Annotations        []string          `json:"annotations,omitempty"`
	Resources          []v1.ResourceName `json:"resources,omitempty"`
	Devices            []v1.ResourceName `json:"devices,omitempty"`
	NetworkUnavailable bool              `json:"networkUnavailable,omitempty"`
	PodNetwork         bool              `json:"podNetwork,omitempty"`
	// Untyped says that the agent sets no type label, so that one on the Node is the operator's.
	Untyped bool `json:"untyped,omitempty"`
}

func readOwned(node *v1.Node) (owned ownedFields) {
	if node == nil || json.Unmarshal([]byte(node.Annotations[ownedAnnotation]), &owned) != nil {
		return ownedFields{}
	}
	return owned
}

// listedDevices returns the capacities that the Node, which may be nil, has from device plugins.
func listedDevices(node *v1.Node) v1.ResourceList {
	capacities := v1.ResourceList{}
	for _, name := range readOwned(node).Devices {
		capacities[name] = node.Status.Capacity[name]
	}
	return capacities
}

// compose returns the server's Node with the agent's own fields corrected, which equals the
// argument if they were right. Given nil, it returns the Node to register.
func (d description) compose(server *v1.Node, now time.Time) *v1.Node {
	node := server.DeepCopy()
	if node == nil {
		node = &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: d.Name}, Spec: v1.NodeSpec{ProviderID: d.ProviderID}}
		if !d.Untainted {
			node.Spec.Taints = []v1.Taint{d.Taint}
		}
		for _, taint := range d.info.Taints {
			if taint.Key != d.Taint.Key {
				node.Spec.Taints = append(node.Spec.Taints, taint)
			}
		}
	}
	before := readOwned(node)

	// If the provider does not know these yet, the Node keeps its values, because pods were scheduled by them.
	d.info.OS = cmp.Or(d.info.OS, node.Status.NodeInfo.OperatingSystem, string(v1.Linux))
	d.info.Architecture = cmp.Or(d.info.Architecture, node.Status.NodeInfo.Architecture, runtime.GOARCH)
	system := d.info.System
	system.OperatingSystem, system.Architecture = d.os(), d.info.Architecture
	node.Status.NodeInfo = system
	setFeatures(node, d.info.Features)
	node.Status.Images = largestImages(d.info.Images)
	labels := d.setLabels(node, before)
	annotations := d.setAddresses(node)
	d.setStorage(node, annotations)
	for _, key := range before.Annotations {
		delete(node.Annotations, key)
	}
	for key, value := range annotations {
		metav1.SetMetaDataAnnotation(&node.ObjectMeta, key, value)
	}
	d.setHolder(node)
	if before.PodNetwork && d.network == nil {
		withdrawPodNetwork(node)
	}
	for _, condition := range d.conditions(before.NetworkUnavailable) {
		setCondition(node, condition, now)
	}

	owned, _ := json.Marshal(ownedFields{ // strings and booleans always encode
		Labels:             labels,
		Annotations:        slices.Sorted(maps.Keys(annotations)),
		Resources:          d.setResources(&node.Status, before.Resources),
		Devices:            d.info.DeviceResources,
		NetworkUnavailable: d.info.Unreachable != nil,
		PodNetwork:         d.network != nil,
		Untyped:            d.Provider == hostProvider,
	})
	node.Annotations[ownedAnnotation] = string(owned)
	return node
}

// largestImages has a fixed order, so that the same images cause no write.
func largestImages(images []v1.ContainerImage) []v1.ContainerImage {
	sorted := slices.SortedFunc(slices.Values(images), func(a, b v1.ContainerImage) int {
		return cmp.Or(cmp.Compare(b.SizeBytes, a.SizeBytes), slices.Compare(a.Names, b.Names))
	})
	sorted = sorted[:min(len(sorted), maxImages)]
	for i, image := range sorted {
		sorted[i].Names = image.Names[:min(len(image.Names), maxImageNames)]
	}
	return sorted
}

// setHolder marks the Node as this agent's.
func (s Settings) setHolder(node *v1.Node) {
	metav1.SetMetaDataAnnotation(&node.ObjectMeta, agentAnnotation, s.AgentID)
	node.Status.NodeInfo.KubeletVersion = "v" + s.ServerVersion.WithBuildMetadata(versionMark).String()
}

func (d description) os() string { return cmp.Or(d.OS, d.info.OS) }

// setLabels returns the keys that came from the provider or the operator.
func (d description) setLabels(node *v1.Node, before ownedFields) (owned []string) {
	if node.Labels == nil {
		node.Labels = map[string]string{}
	}
	for _, key := range before.Labels {
		delete(node.Labels, key)
	}
	for key, value := range d.info.Labels {
		if _, overridden := d.Labels[key]; !overridden && !isRestricted(key) {
			node.Labels[key] = value
			owned = append(owned, key)
		}
	}
	if d.Provider != hostProvider {
		node.Labels[TypeLabel] = VirtualType
	} else if !before.Untyped && node.Labels[TypeLabel] == VirtualType {
		delete(node.Labels, TypeLabel)
	}
	maps.Copy(node.Labels, map[string]string{
		ProviderLabel:         d.Provider,
		v1.LabelHostname:      d.Name,
		v1.LabelOSStable:      d.os(),
		v1.LabelArchStable:    d.info.Architecture,
		kubeletapis.LabelOS:   d.os(),
		kubeletapis.LabelArch: d.info.Architecture,
	})
	for key, value := range d.Labels {
		if !isRestricted(key) {
			node.Labels[key] = value
			owned = append(owned, key)
		}
	}
	slices.Sort(owned)
	return owned
}

// isRestricted reports whether NodeRestriction keeps a node from setting the
// label on itself, as it does for node-role.kubernetes.io.
func isRestricted(label string) bool {
	domain, _, qualified := strings.Cut(label, "/")
	reserved := strings.HasSuffix("."+domain, ".kubernetes.io") || strings.HasSuffix("."+domain, ".k8s.io")
	return qualified && reserved && !kubeletapis.IsKubeletLabel(label)
}

// setResources returns the names that it set. As under the kubelet, a capacity
// that someone else added becomes allocatable.
func (d description) setResources(status *v1.NodeStatus, before []v1.ResourceName) []v1.ResourceName {
	own := v1.ResourceList{}
	maps.Copy(own, d.info.Capacity)
	if d.info.Capacity == nil {
		for _, name := range before {
			if last, known := status.Allocatable[name]; known {
				own[name] = last
			}
		}
	}
	maps.Copy(own, d.Capacity)

	if status.Capacity == nil {
		status.Capacity = v1.ResourceList{}
	}
	for _, name := range before {
		delete(status.Capacity, name)
		if slices.Contains(d.info.RetiredResources, name) {
			status.Capacity[name] = *resource.NewQuantity(0, resource.DecimalSI)
		}
	}
	maps.Copy(status.Capacity, own.DeepCopy())

	status.Allocatable = status.Capacity.DeepCopy()
	for name, reserved := range d.info.Reserved {
		if left, ok := status.Allocatable[name]; ok {
			if left.Sub(reserved); left.Sign() < 0 {
				left.Set(0)
			}
			status.Allocatable[name] = left
		}
	}
	return slices.Sorted(maps.Keys(own))
}
