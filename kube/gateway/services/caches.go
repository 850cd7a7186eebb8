package services

import (
	"context"
	"sync"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/kube/gateway/policy"
)

// livePods leaves out those that can neither make nor take a connection.
const livePods = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"

const exportIndex = "exported by namespace"

// caches is the cluster as the gateway sees it.
type caches struct {
	pods       *kube.Informer[pod]
	services   *kube.Informer[service]
	slices     *kube.Informer[endpointSlice]
	policies   *kube.Informer[networkPolicy]
	namespaces *kube.Informer[namespace]

	podsIn, podsByUIDPrefix, unroutedIn, unroutedOn index[pod]
	servicesIn, exportsIn                           index[service]
	slicesOf                                        index[endpointSlice]
	policiesIn                                      index[networkPolicy]
}

func newCaches(c *Controller) *caches {
	client, core := c.opts.Client, c.opts.Client.CoreV1()
	k := &caches{
		pods:       kube.NewInformer(kube.ListWatch(client, core.Pods(""), livePods), &v1.Pod{}, trimPod, whileLeading(c, c.podChanged)),
		services:   kube.NewInformer(kube.ListWatch(client, core.Services(""), ""), &v1.Service{}, trimService, whileLeading(c, c.serviceChanged)),
		namespaces: kube.NewInformer(kube.ListWatch(client, core.Namespaces(), ""), &v1.Namespace{}, trimNamespace, whileLeading(c, c.namespaceChanged)),
		slices: kube.NewInformer(kube.ListWatch(client, managedSlices{client.DiscoveryV1().EndpointSlices("")}, ""),
			&discoveryv1.EndpointSlice{}, trimSlice, whileLeading(c, c.sliceChanged)),
		policies: kube.NewInformer(kube.ListWatch(client, client.NetworkingV1().NetworkPolicies(""), ""),
			&networkingv1.NetworkPolicy{}, trimPolicy, whileLeading(c, c.policyChanged)),
	}
	k.podsIn = newIndex(k.pods, "namespace", func(p *pod) (string, bool) { return p.namespace, !p.ended })
	k.podsByUIDPrefix = newIndex(k.pods, "uid", func(p *pod) (string, bool) { return uidPrefix(p.uid), !p.ended })
	k.unroutedIn = newIndex(k.pods, "unrouted by namespace", func(p *pod) (string, bool) { return p.namespace, p.unrouted })
	k.unroutedOn = newIndex(k.pods, "unrouted by node", func(p *pod) (string, bool) { return p.node, p.unrouted })
	k.servicesIn = newIndex(k.services, "namespace", func(s *service) (string, bool) { return s.namespace, true })
	k.exportsIn = newIndex(k.services, exportIndex, func(s *service) (string, bool) { return s.namespace, s.scope != gateway.NotExported })
	k.slicesOf = newIndex(k.slices, "service", func(s *endpointSlice) (string, bool) { return s.service.String(), true })
	k.policiesIn = newIndex(k.policies, "namespace", func(p *networkPolicy) (string, bool) { return p.namespace, true })
	return k
}

// whileLeading spares a standby all work but the caching.
func whileLeading[Kept any](c *Controller, changed func(before, after *Kept)) func(before, after *Kept) {
	return func(before, after *Kept) {
		if c.leading.Load() {
			changed(before, after)
		}
	}
}

func (k *caches) run(ctx context.Context) {
	var running sync.WaitGroup
	for _, informer := range []cache.SharedInformer{k.pods, k.services, k.slices, k.policies, k.namespaces} {
		running.Go(func() { informer.RunWithContext(ctx) })
	}
	running.Wait()
}

func (k *caches) hasSynced() bool {
	return k.pods.HasSynced() && k.services.HasSynced() && k.slices.HasSynced() && k.policies.HasSynced() && k.namespaces.HasSynced()
}

// uidPrefix sorts pods into 4,096 small groups. An index entry for each UID would be larger than the pod.
func uidPrefix(uid types.UID) string { return string(uid[:min(len(uid), 3)]) }

// livePod is nil if the pod has ended or is unknown.
func (k *caches) livePod(uid types.UID) *pod {
	for _, p := range k.podsByUIDPrefix(uidPrefix(uid)) {
		if p.uid == uid {
			return p
		}
	}
	return nil
}

func (k *caches) policySet(namespace string) (set policy.Set) {
	for _, p := range k.policiesIn(namespace) {
		set = append(set, p.compiled)
	}
	return set
}

func (k *caches) namespaceLabels(name string) labels.Labels {
	if namespace, found := k.namespaces.Get("", name); found {
		return namespace.labels
	}
	return labels.Set{v1.LabelMetadataName: name}
}

// index returns the cached objects that have a key, in no order.
type index[Kept any] func(key string) []*Kept

// newIndex leaves out the objects for which keyOf returns false.
func newIndex[Kept any](informer *kube.Informer[Kept], name string, keyOf func(*Kept) (string, bool)) index[Kept] {
	// These calls fail only for a name that is taken or unknown.
	_ = informer.AddIndexers(cache.Indexers{name: func(object any) ([]string, error) {
		if key, indexed := keyOf(object.(*Kept)); indexed {
			return []string{key}, nil
		}
		return nil, nil
	}})
	return func(key string) []*Kept {
		objects, _ := informer.GetIndexer().ByIndex(name, key)
		kept := make([]*Kept, len(objects))
		for i, object := range objects {
			kept[i] = object.(*Kept)
		}
		return kept
	}
}

// managedSlices narrows a client to the gateway's slices.
type managedSlices struct {
	all kube.Watchable[*discoveryv1.EndpointSliceList]
}

const managedSelector = discoveryv1.LabelManagedBy + "=" + ManagedBy

func (m managedSlices) List(ctx context.Context, opts metav1.ListOptions) (*discoveryv1.EndpointSliceList, error) {
	opts.LabelSelector = managedSelector
	return m.all.List(ctx, opts)
}

func (m managedSlices) Watch(ctx context.Context, opts metav1.ListOptions) (watch.Interface, error) {
	opts.LabelSelector = managedSelector
	return m.all.Watch(ctx, opts)
}
