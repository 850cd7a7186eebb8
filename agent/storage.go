package agent

import (
	"context"
	"fmt"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/vkubelet/vkubelet/kube/node"
	"github.com/vkubelet/vkubelet/kube/storage"
	"github.com/vkubelet/vkubelet/provider"
)

// prepareStorage makes the cluster's side of CSI for the first Node, which is that of provider.Host.
func (n *servedNode) prepareStorage(name string) {
	n.storage = storage.New(storage.Options{Client: n.client, NodeName: name, Node: n.nodes.First(), Log: n.agent.Log})
	n.agent.launch("CSINode", n.storage.Run)
}

func (n *servedNode) csiChanged(state node.CSIState) {
	if n.storage != nil {
		n.storage.CSIChanged(state)
	}
}

func (l *providerLink) storage() provider.Storage {
	if !l.agent.Config.Kind.Capabilities.VolumeClaims {
		return nil
	}
	return linkedStorage{l}
}

// linkedStorage implements provider.Storage for a provider that may open before the Node is claimed.
type linkedStorage struct{ link *providerLink }

func (s linkedStorage) Driver(ctx context.Context, name string) (*storagev1.CSIDriver, error) {
	if n := s.link.node.Load(); n != nil {
		return n.storage.Driver(ctx, name)
	}
	return nil, fmt.Errorf("cannot read CSIDriver %s: %w", name, provider.ErrNoCluster)
}

func (s linkedStorage) AwaitAttachment(ctx context.Context, volume provider.CSIVolume) (map[string]string, error) {
	if n := s.link.node.Load(); n != nil {
		return n.storage.AwaitAttachment(ctx, volume)
	}
	return nil, fmt.Errorf("cannot tell whether volume %s is attached: %w", volume.Handle, provider.ErrNoCluster)
}

func (s linkedStorage) Secret(ctx context.Context, ref v1.SecretReference) (map[string]string, error) {
	if n := s.link.node.Load(); n != nil {
		return n.storage.Secret(ctx, ref)
	}
	return nil, fmt.Errorf("cannot read secret %s/%s: %w", ref.Namespace, ref.Name, provider.ErrNoCluster)
}

func (s linkedStorage) Claim(ctx context.Context, namespace, name string) (*v1.PersistentVolumeClaim, error) {
	if n := s.link.node.Load(); n != nil {
		return n.storage.Claim(ctx, namespace, name)
	}
	return nil, fmt.Errorf("cannot read PVC %s/%s: %w", namespace, name, provider.ErrNoCluster)
}

func (s linkedStorage) SetResizeStatus(ctx context.Context, claim *v1.PersistentVolumeClaim) (*v1.PersistentVolumeClaim, error) {
	if n := s.link.node.Load(); n != nil {
		return n.storage.SetResizeStatus(ctx, claim)
	}
	return nil, fmt.Errorf("cannot write the status of PVC %s/%s: %w", claim.Namespace, claim.Name, provider.ErrNoCluster)
}

func (s linkedStorage) Token(ctx context.Context, pod *v1.Pod, request storagev1.TokenRequest) (authenticationv1.TokenRequestStatus, error) {
	if n := s.link.node.Load(); n != nil {
		return n.inputs.Token(ctx, pod.UID, request)
	}
	return authenticationv1.TokenRequestStatus{}, fmt.Errorf("failed to fetch token: %w", provider.ErrNoCluster)
}
