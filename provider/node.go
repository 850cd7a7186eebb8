package provider

import v1 "k8s.io/api/core/v1"

// NodeInfo is a provider's part of the Node. The operator's settings override it.
type NodeInfo struct {
	// OS and Architecture are spelt as in GOOS and GOARCH. Empty, while the backend
	// has not told, keeps what the Node has; a new Node gets linux and the agent's own.
	OS, Architecture string
	// Capacity holds at least cpu, memory and pods. Nil, while the backend has never
	// answered, keeps what the Node has.
	Capacity v1.ResourceList
	// Reserved is the part of Capacity that pods cannot have.
	Reserved v1.ResourceList
	// DeviceResources are those of Capacity that device plugins serve. The Node remembers them, for a [DeviceExpecter].
	DeviceResources []v1.ResourceName
	// RetiredResources have left Capacity for good. As under the kubelet they stay on the Node at zero,
	// so that it takes no pod that needs one, until someone else sets them.
	RetiredResources []v1.ResourceName

	// Labels and Annotations yield to the agent's own. A label that a node may not
	// give itself is left out.
	Labels, Annotations map[string]string
	// Taints join the operator's on a new Node. A node may not change them later.
	Taints []v1.Taint

	// System fills the Node's nodeInfo, but for the OS, the architecture and the
	// kubelet's version.
	System v1.NodeSystemInfo
	// Features are what the node declares that it can do.
	Features Features
	// Images are those that the node holds, in any order.
	Images []v1.ContainerImage
	// Storage is nil unless the node can have CSI drivers.
	Storage *NodeStorage

	// NotReady, when set, says why this host cannot run pods.
	NotReady *Problem
	// Unreachable, when set, says why the backend takes no new pods. The Node gets
	// NetworkUnavailable and stays Ready, so that running pods are not evicted.
	Unreachable *Problem
	// Each of these, when set, raises the Node condition of its name.
	MemoryPressure, DiskPressure, PIDPressure *Problem

	// ReachesClusterIPs is false where pods must be pointed at the API server's
	// own address, because nothing routes Service addresses for them.
	ReachesClusterIPs bool
}

// Features fill the Node's status.features, runtimeHandlers and declaredFeatures.
type Features struct {
	Runtime  *v1.NodeFeatures
	Handlers []v1.NodeRuntimeHandler
	// Declared is sorted. The control plane sends no pod or update that needs a feature which is not here.
	Declared []string
}

// Problem is the reason and message of a Node condition.
type Problem struct {
	Reason, Message string
}
