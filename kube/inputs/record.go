package inputs

import (
	"cmp"
	"maps"
	"reflect"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Recorder hears of the objects that a LastKnown must hold. Every field is required.
// No function may block, call the Resolver or modify what it is given.
type Recorder struct {
	// SourceChanged is called for the sources that were given to Record.
	SourceChanged func(Source, *Content)
	// ClaimRead is called each time that a pod has read a bound claim.
	ClaimRead func(Source, Binding)
	// ServicesChanged says that ServicesIn, and so ClusterServices, may answer differently.
	ServicesChanged func(namespace string)
}

// Binding is a claim with its volume.
type Binding struct {
	Claim  *v1.PersistentVolumeClaim
	Volume *v1.PersistentVolume
}

// SetRecorder must be called before Record. It may be called while the Resolver runs.
func (r *Resolver) SetRecorder(recorder Recorder) { r.recorder.Store(&recorder) }

// Record watches a ConfigMap or a Secret until the pod, which For has been given, is released.
// The Recorder gets its content once that is known, unless it has got it for a pod
// that is not released, and after each change. The pod gets no Sync for this.
func (r *Resolver) Record(uid types.UID, s Source) {
	r.mu.Lock()
	p, known := r.pods[uid]
	r.mu.Unlock()
	if known {
		r.sources.recordFor(p, s)
	}
}

func (r *Resolver) serviceChanged(before, after *v1.Service) {
	same := before != nil && after != nil && maps.Equal(before.Labels, after.Labels) && reflect.DeepEqual(before.Spec, after.Spec)
	if recorder := r.recorder.Load(); recorder != nil && !same {
		recorder.ServicesChanged(cmp.Or(after, before).Namespace)
	}
}
