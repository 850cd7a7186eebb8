package provider

import (
	"context"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
)

// Storage is the cluster's side of CSI, for a provider with [Capabilities.VolumeClaims]. Its methods
// may wait for the API server, so call them outside Sync; they are safe for concurrent use. An error is
// never final, and holds no Secret's value. Until the agent has claimed the Node, each wraps [ErrNoCluster].
type Storage interface {
	// Driver returns the CSIDriver of that name, or nil if there is none. It must not be modified.
	Driver(ctx context.Context, name string) (*storagev1.CSIDriver, error)

	// AwaitAttachment returns the volume's publish context, once the API server's Node lists the volume
	// as in use and it is attached there. Put it in [NodeStorage.InUse] first: only that keeps
	// the controller from detaching it. When ctx ends, the error says what was missing.
	AwaitAttachment(ctx context.Context, volume CSIVolume) (publishContext map[string]string, err error)

	// Secret returns the data of a Secret that a CSI volume of one of the node's pods names.
	Secret(ctx context.Context, ref v1.SecretReference) (map[string]string, error)

	// Claim reads a claim of one of the node's pods anew. The caller may modify it.
	Claim(ctx context.Context, namespace, name string) (*v1.PersistentVolumeClaim, error)

	// SetResizeStatus writes the claim's capacity, its conditions and the state of its storage's resize,
	// and returns the new version. It fails if the claim has changed since it was read.
	SetResizeStatus(ctx context.Context, claim *v1.PersistentVolumeClaim) (*v1.PersistentVolumeClaim, error)

	// Token returns a token of the pod's service account, bound to the pod. It returns the same one
	// until that is due for renewal.
	Token(ctx context.Context, pod *v1.Pod, request storagev1.TokenRequest) (authenticationv1.TokenRequestStatus, error)
}

// CSIVolume identifies a persistent volume of a CSI driver.
type CSIVolume struct {
	Driver, Handle string
}

// UniqueName is the volume's name in a Node's volumesInUse and volumesAttached.
func (v CSIVolume) UniqueName() v1.UniqueVolumeName {
	return v1.UniqueVolumeName("kubernetes.io/csi/" + v.Driver + "^" + v.Handle)
}

// NodeStorage is what the cluster must know of a node's CSI drivers and volumes.
type NodeStorage struct {
	// Drivers are those that are registered, sorted by name.
	Drivers []CSIDriver
	// InUse holds, sorted by UniqueName, each volume that needs attaching and that is, or is about to be,
	// staged or published here. It is complete from the first call of Node on.
	InUse []CSIVolume
}

// CSIDriver is what a driver says of this node.
type CSIDriver struct {
	Name, NodeID string
	// MaxVolumes is zero if there is no limit.
	MaxVolumes int64
	// Topology becomes labels of the Node.
	Topology map[string]string
}
