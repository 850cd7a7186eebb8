package node

import (
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"github.com/vkubelet/vkubelet/provider"
)

func featuresOf(node *v1.Node) provider.Features {
	return provider.Features{Runtime: node.Status.Features, Handlers: node.Status.RuntimeHandlers, Declared: node.Status.DeclaredFeatures}
}

func setFeatures(node *v1.Node, features provider.Features) {
	node.Status.Features, node.Status.RuntimeHandlers, node.Status.DeclaredFeatures = features.Runtime, features.Handlers, features.Declared
}

// lastFeatures is what the last write sent, and what the server kept of that. It drops
// those that it is too old for or has turned off. Each heartbeat offers them again.
type lastFeatures struct {
	sent, kept provider.Features
}

// asKept returns the Node as the server would store it.
func (l lastFeatures) asKept(node *v1.Node) *v1.Node {
	if !equality.Semantic.DeepEqual(featuresOf(node), l.sent) {
		return node
	}
	kept := *node
	setFeatures(&kept, l.kept)
	return &kept
}
