package upstream

import (
	"context"
	"slices"

	"github.com/virtual-kubelet/virtual-kubelet/node/nodeutil"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	corelisters "k8s.io/client-go/listers/core/v1"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// objectKind is spelt as in the reasons of upstream's events.
type objectKind string

const (
	configMapKind objectKind = "ConfigMap"
	secretKind    objectKind = "Secret"
)

// listers returns listers that need no more than a node's rights.
func (a *adapter) listers() nodeutil.ProviderConfig {
	return nodeutil.ProviderConfig{
		Pods:     podLister{lister[*v1.Pod]{resource: "pod", find: a.findPods}},
		Services: serviceLister{lister[*v1.Service]{resource: "service", find: a.findServices}},
		ConfigMaps: configMapLister{lister[*v1.ConfigMap]{resource: "configmap", find: func(wanted nameFilter) ([]*v1.ConfigMap, error) {
			return findReferenced(a, configMapKind, wanted, provider.Inputs.ConfigMap)
		}}},
		Secrets: secretLister{lister[*v1.Secret]{resource: "secret", find: func(wanted nameFilter) ([]*v1.Secret, error) {
			return findReferenced(a, secretKind, wanted, provider.Inputs.Secret)
		}}},
	}
}

// nameFilter selects objects. An empty field matches all.
type nameFilter struct {
	namespace, name string
}

func (f nameFilter) matches(namespace, name string) bool {
	return (f.namespace == "" || f.namespace == namespace) && (f.name == "" || f.name == name)
}

// lister is one of client-go's listers, for one namespace or for all.
type lister[T metav1.Object] struct {
	resource, namespace string
	find                func(nameFilter) ([]T, error)
}

func (l lister[T]) in(namespace string) lister[T] {
	l.namespace = namespace
	return l
}

func (l lister[T]) List(selector labels.Selector) ([]T, error) {
	found, err := l.find(nameFilter{namespace: l.namespace})
	return slices.DeleteFunc(found, func(object T) bool { return !selector.Matches(labels.Set(object.GetLabels())) }), err
}

func (l lister[T]) Get(name string) (object T, err error) {
	var found []T
	if l.namespace != "" && name != "" {
		found, err = l.find(nameFilter{l.namespace, name})
	}
	switch {
	case err != nil:
		return object, err
	case len(found) == 0:
		return object, apierrors.NewNotFound(v1.Resource(l.resource), name)
	}
	return found[0], nil
}

type (
	podLister       struct{ lister[*v1.Pod] }
	serviceLister   struct{ lister[*v1.Service] }
	configMapLister struct{ lister[*v1.ConfigMap] }
	secretLister    struct{ lister[*v1.Secret] }
)

func (l podLister) Pods(namespace string) corelisters.PodNamespaceLister { return l.in(namespace) }

func (l serviceLister) Services(namespace string) corelisters.ServiceNamespaceLister {
	return l.in(namespace)
}

func (l configMapLister) ConfigMaps(namespace string) corelisters.ConfigMapNamespaceLister {
	return l.in(namespace)
}

func (l secretLister) Secrets(namespace string) corelisters.SecretNamespaceLister {
	return l.in(namespace)
}

// findPods leaves out a pod while the provider has an earlier one of its name, because
// providers match these pods to their own by name.
func (a *adapter) findPods(wanted nameFilter) ([]*v1.Pod, error) {
	bound := a.host.Pods()
	var states []podState
	a.mu.Lock()
	for _, pod := range bound {
		if !wanted.matches(pod.Namespace, pod.Name) {
			continue
		}
		p := a.pods[pod.UID]
		switch {
		case p == nil && a.queues[nameOf(pod)] == nil:
			states = append(states, podState{pod: pod, status: statusFromAPIServer(pod)})
		case p != nil && !a.isContested(p.name):
			states = append(states, podState{pod: pod, status: p.state.status})
		}
	}
	a.mu.Unlock()

	pods := make([]*v1.Pod, len(states))
	for i, s := range states {
		pods[i] = s.podWithStatus()
	}
	return pods, nil
}

func (a *adapter) findServices(wanted nameFilter) ([]*v1.Service, error) {
	var services []*v1.Service
	for _, service := range a.host.Services() {
		if wanted.matches(service.Namespace, service.Name) {
			services = append(services, service.DeepCopy())
		}
	}
	return services, nil
}

// findReferenced reads the objects that unfinished pods name, each through the inputs of
// one such pod.
func findReferenced[T any](a *adapter, kind objectKind, wanted nameFilter, read func(provider.Inputs, context.Context, string) (*T, error)) ([]*T, error) {
	readers := map[types.NamespacedName]provider.Inputs{}
	a.mu.Lock()
	for _, p := range a.pods {
		s := p.state
		if s.inputs == nil || s.finished() || s.rejection != nil {
			continue
		}
		for _, name := range referencesOf(s.pod)[kind] {
			if name != "" && wanted.matches(p.name.Namespace, name) {
				readers[types.NamespacedName{Namespace: p.name.Namespace, Name: name}] = s.inputs
			}
		}
	}
	a.mu.Unlock()

	ctx, cancel := context.WithTimeout(a.ctx, readTimeout)
	defer cancel()
	var objects []*T
	for name, inputs := range readers {
		object, err := read(inputs, ctx, name.Name)
		if err != nil {
			return nil, err
		}
		if object != nil {
			objects = append(objects, object)
		}
	}
	return objects, nil
}

// podReferences holds the names of a pod's ConfigMaps and Secrets.
type podReferences map[objectKind][]string

func (r podReferences) add(kind objectKind, name string) { r[kind] = append(r[kind], name) }

// referencesOf returns what the node authorizer lets a node read for the pod.
func referencesOf(pod *v1.Pod) podReferences {
	refs := podReferences{}
	for _, secret := range pod.Spec.ImagePullSecrets {
		refs.add(secretKind, secret.Name)
	}
	for _, container := range podspec.Containers(pod) {
		refs.addEnv(container.Container)
	}
	for i := range pod.Spec.Volumes {
		refs.addVolume(&pod.Spec.Volumes[i])
	}
	return refs
}

func (r podReferences) addEnv(container *v1.Container) {
	for _, from := range container.EnvFrom {
		if from.ConfigMapRef != nil {
			r.add(configMapKind, from.ConfigMapRef.Name)
		}
		if from.SecretRef != nil {
			r.add(secretKind, from.SecretRef.Name)
		}
	}
	for _, variable := range container.Env {
		from := ptr.Deref(variable.ValueFrom, v1.EnvVarSource{})
		if from.ConfigMapKeyRef != nil {
			r.add(configMapKind, from.ConfigMapKeyRef.Name)
		}
		if from.SecretKeyRef != nil {
			r.add(secretKind, from.SecretKeyRef.Name)
		}
	}
}

func (r podReferences) addVolume(volume *v1.Volume) {
	var credentials *v1.LocalObjectReference
	switch {
	case volume.ConfigMap != nil:
		r.add(configMapKind, volume.ConfigMap.Name)
	case volume.Secret != nil:
		r.add(secretKind, volume.Secret.SecretName)
	case volume.AzureFile != nil:
		r.add(secretKind, volume.AzureFile.SecretName)
	case volume.Projected != nil:
		for _, source := range volume.Projected.Sources {
			if source.ConfigMap != nil {
				r.add(configMapKind, source.ConfigMap.Name)
			}
			if source.Secret != nil {
				r.add(secretKind, source.Secret.Name)
			}
		}
	case volume.CSI != nil:
		credentials = volume.CSI.NodePublishSecretRef
	case volume.CephFS != nil:
		credentials = volume.CephFS.SecretRef
	case volume.Cinder != nil:
		credentials = volume.Cinder.SecretRef
	case volume.FlexVolume != nil:
		credentials = volume.FlexVolume.SecretRef
	case volume.ISCSI != nil:
		credentials = volume.ISCSI.SecretRef
	case volume.RBD != nil:
		credentials = volume.RBD.SecretRef
	case volume.ScaleIO != nil:
		credentials = volume.ScaleIO.SecretRef
	case volume.StorageOS != nil:
		credentials = volume.StorageOS.SecretRef
	}
	if credentials != nil {
		r.add(secretKind, credentials.Name)
	}
}
