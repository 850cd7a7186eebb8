// Package inputs resolves what pods take from the cluster: their environment, the
// files of their ConfigMap, Secret, downward API and projected volumes, their pull
// secrets and their claims.
//
// It needs only the rights of a node: it reads and watches Secrets and ConfigMaps
// by name, and asks for tokens that are bound to a pod. With no API server, the same
// code resolves them from the objects that were last known.
package inputs

import (
	"context"
	"errors"
	"log/slog"
	"net/url"
	"slices"
	"sync"
	"sync/atomic"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// Options is what a Resolver needs. Every field but one is required, and no function may block.
type Options struct {
	Client kube.CoreClient
	// Node returns a pod's node, never nil. Its allocatable resources stand in for
	// limits that are not set, and its addresses give status.hostIP.
	Node func(name string) *v1.Node
	// APIServer is where the KUBERNETES_* variables point while ReachesClusterIPs is false.
	APIServer         *url.URL
	ReachesClusterIPs func() bool
	// Changed is called when a pod's inputs change. No lock is held during the call.
	Changed func(types.UID)
	// ServiceChanged, which may be nil, gets each change of the Services, as a kube.Informer gives it.
	ServiceChanged func(before, after *v1.Service)
	Event          func(provider.Event)
	Log            *slog.Logger
}

// Resolver gives each pod of one agent its provider.Inputs.
type Resolver struct {
	opts   Options
	origin origin
	// offline says that origin is not the API server. Then services and sources are nil.
	offline  bool
	services *kube.Informer[v1.Service]
	sources  *sourceCache
	recorder atomic.Pointer[Recorder]

	// ctx bounds the background work, which can begin before Run does.
	ctx  context.Context
	stop context.CancelFunc

	mu   sync.Mutex
	pods map[types.UID]*podInputs
}

// New returns a Resolver that has yet to make a request.
func New(opts Options) *Resolver {
	r := newResolver(opts)
	r.services = newServiceInformer(opts.Client, r.serviceChanged)
	r.sources = &sourceCache{
		ctx: r.ctx, client: opts.Client, log: opts.Log, entries: map[Source]*cachedSource{},
		record: func(s Source, c *Content) { r.recorder.Load().SourceChanged(s, c) },
	}
	r.origin = apiServer{sourceCache: r.sources, resolver: r}
	return r
}

func newResolver(opts Options) *Resolver {
	ctx, stop := context.WithCancel(context.Background())
	return &Resolver{opts: opts, ctx: ctx, stop: stop, pods: map[types.UID]*podInputs{}}
}

// Run follows the cluster's Services until ctx ends, then releases every pod.
func (r *Resolver) Run(ctx context.Context) error {
	defer r.close()
	r.services.RunWithContext(ctx)
	return nil
}

func (r *Resolver) close() {
	r.stop()
	r.mu.Lock()
	pods := r.pods
	r.pods = map[types.UID]*podInputs{}
	r.mu.Unlock()
	for _, p := range pods {
		p.release()
	}
	r.sources.watches.Wait()
}

// HasSynced reports whether the Services have been read once.
func (r *Resolver) HasSynced() bool { return r.services.HasSynced() }

// For returns the pod's inputs, and takes pod as its newest version. It makes no
// request and starts no goroutine. Calls for one pod must not overlap.
func (r *Resolver) For(pod *v1.Pod) provider.Inputs {
	r.mu.Lock()
	p, known := r.pods[pod.UID]
	if !known {
		p = newPodInputs(r, pod)
		r.pods[pod.UID] = p
	}
	r.mu.Unlock()
	p.update(pod)
	return p
}

// Release drops the watches, tokens and timers of a pod that has finished or is
// gone. From then on the Inputs that For gave out return errors.
func (r *Resolver) Release(uid types.UID) {
	r.mu.Lock()
	p, known := r.pods[uid]
	delete(r.pods, uid)
	r.mu.Unlock()
	if known {
		p.release()
	}
}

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
	// claimRead has an entry for each claim that is recorded, which is true once the pod has read it.
	claimRead map[Source]bool
}

func newPodInputs(r *Resolver, pod *v1.Pod) *podInputs {
	p := &podInputs{resolver: r}
	p.ctx, p.cancel = context.WithCancel(r.ctx)
	p.pod.Store(pod)
	// Zero is left for a provider to mean "never written".
	p.version.Store(1)
	if r.offline {
		p.version.Store(firstOfflineVersion)
	}
	return p
}

// FilesVersion implements provider.Inputs.
func (p *podInputs) FilesVersion() uint64 { return p.version.Load() }

// LastKnown implements provider.Inputs.
func (p *podInputs) LastKnown() bool { return p.resolver.offline && !podspec.IsStatic(p.pod.Load()) }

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
	p.resolver.origin.release(p)

	p.mu.Lock()
	defer p.mu.Unlock()
	for _, t := range p.tokens {
		t.stop()
	}
	p.tokens = nil
}
