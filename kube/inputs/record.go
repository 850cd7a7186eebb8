package inputs

import (
	"cmp"
	"maps"
	"math"
	"reflect"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/kube"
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

// Record has the Recorder hear of a source of a pod that For has been given, whether or not the pod reads it.
// It makes no request itself, and may be repeated.
//
// A ConfigMap or a Secret is watched until the pod is released, which causes no Sync. The
// Recorder gets its content once that is known, unless it has got it for a pod that is
// not released, and after each change. A claim is read once.
func (r *Resolver) Record(uid types.UID, s Source) {
	r.mu.Lock()
	p, known := r.pods[uid]
	r.mu.Unlock()
	switch {
	case !known:
	case s.Kind == ClaimKind:
		p.recordClaim(s)
	default:
		r.sources.recordFor(p, s)
	}
}

// recordClaim reads the claim unless the provider soon does so. A provider has no need
// of it where an earlier agent has mounted the volume.
func (p *podInputs) recordClaim(s Source) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if _, recorded := p.claimRead[s]; recorded {
		return
	}
	if p.claimRead == nil {
		p.claimRead = map[Source]bool{}
	}
	p.claimRead[s] = false
	go func() {
		backoff := wait.Backoff{Duration: time.Second, Factor: 2, Jitter: 0.5, Cap: time.Minute, Steps: math.MaxInt}
		for kube.Sleep(p.ctx, backoff.Step()) && !p.hasReadClaim(s) {
			if _, err := p.boundVolume(p.ctx, s, false); err == nil {
				return
			}
		}
	}()
}

func (p *podInputs) noteClaimRead(s Source) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if _, recorded := p.claimRead[s]; recorded {
		p.claimRead[s] = true
	}
}

func (p *podInputs) hasReadClaim(s Source) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.claimRead[s]
}

func (r *Resolver) serviceChanged(before, after *v1.Service) {
	if r.opts.ServiceChanged != nil {
		r.opts.ServiceChanged(before, after)
	}
	same := before != nil && after != nil && maps.Equal(before.Labels, after.Labels) && reflect.DeepEqual(before.Spec, after.Spec)
	if recorder := r.recorder.Load(); recorder != nil && !same {
		recorder.ServicesChanged(cmp.Or(after, before).Namespace)
	}
}
