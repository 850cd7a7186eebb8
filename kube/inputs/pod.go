package inputs

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	v1 "k8s.io/api/core/v1"
)

var errReleased = errors.New("the pod's inputs have been released")

// podInputs is the provider.Inputs of one pod.
type podInputs struct {
	resolver *Resolver
	// ctx ends when the pod is released.
	ctx     context.Context
	cancel  context.CancelFunc
	pod     atomic.Pointer[v1.Pod]
	version atomic.Uint64

	mu sync.Mutex
	// downward is what the pod's downward API files held at the last update.
	downward []string
	tokens   map[tokenSpec]*token
}

func newPodInputs(r *Resolver, pod *v1.Pod) *podInputs {
	p := &podInputs{resolver: r}
	p.ctx, p.cancel = context.WithCancel(r.ctx)
	p.pod.Store(pod)
	// Zero is left for a provider to mean "never written".
	p.version.Store(1)
	return p
}

// FilesVersion implements provider.Inputs.
func (p *podInputs) FilesVersion() uint64 { return p.version.Load() }

func (p *podInputs) update(pod *v1.Pod) {
	downward := p.downwardAPI(pod).fileValues()

	p.mu.Lock()
	defer p.mu.Unlock()
	p.pod.Store(pod)
	if p.downward != nil && !slices.Equal(p.downward, downward) {
		p.version.Add(1)
	}
	p.downward = downward
	for _, t := range p.tokens {
		t.catchUp()
	}
}

// Field implements provider.Inputs.
func (p *podInputs) Field(path string) (string, error) {
	return p.downwardAPI(p.pod.Load()).field(path)
}

func (p *podInputs) downwardAPI(pod *v1.Pod) downwardAPI {
	return downwardAPI{pod: pod, node: func() *v1.Node { return p.resolver.opts.Node(pod.Spec.NodeName) }}
}

// changed asks for a Sync. The caller holds no lock.
func (p *podInputs) changed() {
	if p.released() {
		return
	}
	p.version.Add(1)
	p.resolver.opts.Changed(p.pod.Load().UID)
}

func (p *podInputs) released() bool { return p.ctx.Err() != nil }

func (p *podInputs) release() {
	p.cancel()
	p.resolver.sources.release(p)

	p.mu.Lock()
	defer p.mu.Unlock()
	for _, t := range p.tokens {
		t.stop()
	}
	p.tokens = nil
}
