package remoteapi

import (
	"crypto/sha256"
	"encoding/base32"
	"fmt"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"
)

const (
	// KeyPrefix begins the provider's labels and annotations. Those of a home object that have it are not copied.
	KeyPrefix = "virtual-kubelet.io/"

	// ClusterKey is the label for the home cluster. With NodeKey it is the ownership mark.
	ClusterKey = KeyPrefix + "home-cluster"
	// NodeKey is a label, and an annotation that holds the node's name unshortened.
	NodeKey = KeyPrefix + "home-node"
	// NamespaceKey is an annotation. A pod has it as a label too, for anti-affinity.
	NamespaceKey = KeyPrefix + "home-namespace"
	// NameKey is the annotation for the home object's name.
	NameKey = KeyPrefix + "home-name"
	// AppliedKey is the annotation for what was last copied from the home object.
	AppliedKey = KeyPrefix + "applied"
)

// Owner is the home cluster and node that remote objects belong to.
type Owner struct {
	Cluster, Node string
}

// Labels returns the ownership mark.
func (o Owner) Labels() labels.Set { return labels.Set{ClusterKey: o.Cluster, NodeKey: o.nodeLabel()} }

// Owns reports whether the object has the ownership mark.
func (o Owner) Owns(object metav1.Object) bool {
	return object.GetLabels()[ClusterKey] == o.Cluster && object.GetLabels()[NodeKey] == o.nodeLabel()
}

func (o Owner) nodeLabel() string {
	if len(o.Node) <= validation.LabelValueMaxLength {
		return o.Node
	}
	return HashedName(o.Node, o.Node)
}

// Namespace returns the remote namespace for a home one.
func (o Owner) Namespace(home string) string {
	return HashedName("vk-"+o.Node+"-"+home, o.Cluster, o.Node, home)
}

// ObjectMeta returns the metadata of the remote object that stands for a home one.
func (o Owner) ObjectMeta(homeNamespace, homeName, remoteName string) metav1.ObjectMeta {
	return metav1.ObjectMeta{
		Namespace:   o.Namespace(homeNamespace),
		Name:        remoteName,
		Labels:      o.Labels(),
		Annotations: map[string]string{NodeKey: o.Node, NamespaceKey: homeNamespace, NameKey: homeName},
	}
}

// NotOwned returns the error for a name that someone else's object holds.
func NotOwned(kind, name string) error {
	return fmt.Errorf("the remote cluster has a %s %s that lacks this node's ownership mark; it is left alone, and the name cannot be used until it is gone", kind, name)
}

// HashedName returns a DNS label that begins with as much of readable as fits. Only identity makes it unique.
func HashedName(readable string, identity ...string) string {
	suffix := Hash(identity...)
	return strings.TrimPrefix(DNSLabel(readable, validation.DNS1123LabelMaxLength-1-len(suffix))+"-"+suffix, "-")
}

// Hash returns 16 characters that are valid in a DNS label.
func Hash(parts ...string) string {
	sum := sha256.Sum256([]byte(strings.Join(parts, "\x00")))
	return strings.ToLower(base32.StdEncoding.EncodeToString(sum[:10]))
}

// DNSLabel cuts the text to the length, and replaces what a DNS label cannot hold with dashes.
func DNSLabel(text string, length int) string {
	text = strings.Map(func(r rune) rune {
		if 'a' <= r && r <= 'z' || '0' <= r && r <= '9' {
			return r
		}
		return '-'
	}, text)
	return strings.Trim(text[:min(len(text), length)], "-")
}
