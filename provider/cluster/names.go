package cluster

import (
	"crypto/sha256"
	"encoding/base32"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
)

// Labels and annotations under ownPrefix are the provider's. A pod's own never cross.
const (
	ownPrefix = "virtual-kubelet.io/"

	// clusterKey and nodeKey, as labels, are the ownership mark.
	clusterKey = ownPrefix + "home-cluster"
	nodeKey    = ownPrefix + "home-node"
	// uidKey labels what belongs to one pod.
	uidKey = ownPrefix + "home-uid"

	// namespaceKey and nameKey are annotations. A pod has the first as a label too, for anti-affinity.
	namespaceKey = ownPrefix + "home-namespace"
	nameKey      = ownPrefix + "home-name"
)

// owner is the home cluster and node that remote objects belong to.
type owner struct {
	cluster, node string
}

func (o owner) mark() labels.Set {
	return labels.Set{clusterKey: o.cluster, nodeKey: labelValue(o.node)}
}

func (o owner) owns(object metav1.Object) bool {
	has := object.GetLabels()
	return has[clusterKey] == o.cluster && has[nodeKey] == labelValue(o.node)
}

// homeUID returns the home pod of a remote one. A copy that someone made of a
// remote pod has the labels too, but not the name.
func (o owner) homeUID(remote *v1.Pod) (types.UID, bool) {
	uid := types.UID(remote.Labels[uidKey])
	return uid, o.owns(remote) && remote.Namespace == o.namespace(remote.Annotations[namespaceKey]) &&
		remote.Name == podName(remote.Annotations[nameKey], uid)
}

func (o owner) namespace(home string) string {
	return hashedName("vk-"+o.node+"-"+home, o.cluster, o.node, home)
}

// meta is that of the remote object which stands for one of the home cluster.
func (o owner) meta(homeNamespace, homeName, remoteName string) metav1.ObjectMeta {
	return metav1.ObjectMeta{
		Namespace:   o.namespace(homeNamespace),
		Name:        remoteName,
		Labels:      o.mark(),
		Annotations: map[string]string{nodeKey: o.node, namespaceKey: homeNamespace, nameKey: homeName},
	}
}

func podName(name string, uid types.UID) string { return hashedName(name, "pod", string(uid)) }

// mirrorName is never the home name, which the remote control plane may use too.
func mirrorName(name string) string { return hashedName(name, "mirror", name) }

// filesName is that of the Secret with a pod's tokens and downward API files.
func filesName(pod *v1.Pod) string { return hashedName(pod.Name+"-files", "files", string(pod.UID)) }

// hashedName is a DNS label that begins with as much of readable as fits. Only
// identity tells two of them apart.
func hashedName(readable string, identity ...string) string {
	suffix := hash(identity...)
	return strings.TrimPrefix(dnsLabel(readable, validation.DNS1123LabelMaxLength-1-len(suffix))+"-"+suffix, "-")
}

func hash(parts ...string) string {
	sum := sha256.Sum256([]byte(strings.Join(parts, "\x00")))
	return strings.ToLower(base32.StdEncoding.EncodeToString(sum[:10]))
}

func dnsLabel(text string, length int) string {
	text = strings.Map(func(r rune) rune {
		if 'a' <= r && r <= 'z' || '0' <= r && r <= '9' {
			return r
		}
		return '-'
	}, text)
	return strings.Trim(text[:min(len(text), length)], "-")
}

func labelValue(text string) string {
	if len(text) <= validation.LabelValueMaxLength {
		return text
	}
	return hashedName(text, text)
}
