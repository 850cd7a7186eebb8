package offline

import (
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/kube/inputs"
	"github.com/vkubelet/vkubelet/provider"
)

// Inputs gives a pod controller's pods their provider.Inputs, as an inputs.Resolver does.
type Inputs interface {
	For(*v1.Pod) provider.Inputs
	// Release also forgets the pod.
	Release(types.UID)
	Services() []*v1.Service
}

// Offline returns inputs that answer from disk, for last known pods and static pods.
// Of opts, only Node is required: see inputs.NewOffline.
func (s *Store) Offline(opts inputs.Options) Inputs {
	return offlineInputs{store: s, resolver: inputs.NewOffline(opts, s.disk)}
}

type offlineInputs struct {
	store    *Store
	resolver inputs.Offline
}

func (o offlineInputs) For(pod *v1.Pod) provider.Inputs { return o.resolver.For(pod) }

func (o offlineInputs) Release(uid types.UID) {
	o.resolver.Release(uid)
	o.store.mu.Lock()
	defer o.store.mu.Unlock()
	if state := o.store.pods[uid]; state != nil && !state.recording {
		o.store.forget(uid)
	}
}

// Services returns those of the namespaces whose pods have variables for them.
func (o offlineInputs) Services() []*v1.Service {
	names, _ := o.store.disk.list() // Open has reported a folder that cannot be read.
	var services []*v1.Service
	for _, name := range names {
		if namespace, ok := name.between(servicesPrefix); ok {
			services = append(services, o.store.disk.ServicesIn(namespace)...)
		}
	}
	return services
}
