// Package upstream runs a provider that was written for the virtual-kubelet
// project (github.com/virtual-kubelet/virtual-kubelet, v1.14) under this agent.
// [Kind] takes the function that the provider would pass to nodeutil.NewNode.
//
// That project is called upstream here. The provider gets the calls that it would get
// there, and still does all that a pod needs: this package adds no restarts, probes or
// volumes. It runs those calls in the background, one at a time for each pod name, and
// creates a pod only once the provider no longer has an earlier one of that name.
//
// Nothing is kept on disk. A condition in the pod's status says that the provider's
// pod of that name is this one, so a standby or a new host adopts it too.
//
// The package is a module of its own, so that other programs do not link virtual-kubelet.
package upstream

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/virtual-kubelet/virtual-kubelet/log"
	"github.com/virtual-kubelet/virtual-kubelet/node"
	"github.com/virtual-kubelet/virtual-kubelet/node/nodeutil"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider"
)

// shutdownTimeout is how long Run waits for cancelled calls to return.
const shutdownTimeout = 2 * time.Second

// Kind declares a virtual-kubelet provider to cli.Main. The name is its value of
// VKUBELET_PROVIDER. newProvider is called once, when the agent is about to serve
// the Node, and never on a standby.
//
// From then on virtual-kubelet's default logger, log.L, writes to the agent's log.
func Kind(name string, newProvider nodeutil.NewProviderFunc) provider.Kind {
	return Options{}.Kind(name, newProvider)
}

// Options are the fields of nodeutil.NodeConfig that change what a provider sees.
type Options struct {
	// SkipDownwardAPIResolution leaves env and envFrom as the pod's author wrote them.
	SkipDownwardAPIResolution bool
	// NumWorkers is the most calls about pods that are made at once, so a call that
	// hangs holds up other pods. With zero, the limit is 16, and a call stops counting
	// after two seconds.
	NumWorkers int
}

// Kind is the function [Kind] with options.
func (o Options) Kind(name string, newProvider nodeutil.NewProviderFunc) provider.Kind {
	return provider.Kind{
		Name:     name,
		Summary:  "a virtual-kubelet provider",
		Settings: func() provider.Settings { return &settings{options: o, newProvider: newProvider} },
	}
}

// settings has no variables, since the provider reads its own configuration.
type settings struct {
	options     Options
	newProvider nodeutil.NewProviderFunc
}

// adapter is the provider.Provider in front of a virtual-kubelet provider.
type adapter struct {
	host    provider.Host
	options Options
	backend *backend
	node    *nodeReporter

	// ctx ends when Run does.
	ctx     context.Context
	cancel  context.CancelFunc
	workers sync.WaitGroup

	// usedNames holds the names of the pods that were deleted within usedNameTimeout.
	usedNames *cache.Expiring
	// inheriting is the call of readInherited that is under way.
	inheriting sharedCall[struct{}]
	// listed is set once the first GetPods has answered or failed.
	listed atomic.Bool

	mu sync.Mutex
	// pods holds each pod from its first Sync or Stop until Remove.
	pods map[types.UID]*trackedPod
	// queues holds the pods of each name that the provider has or is yet to get.
	queues map[types.NamespacedName]*nameQueue
	// inherited holds the pods that the provider had at start-up, by the UID that List
	// gives them, until they are tracked. It is nil before GetPods has answered.
	inherited map[types.UID]*v1.Pod
	// inheritedNames are the names of those pods, tracked or not.
	inheritedNames sets.Set[types.NamespacedName]
	// early holds, for each pod that was bound at start-up and is not yet tracked, the
	// provider's last notification or nil.
	early map[types.NamespacedName]*v1.Pod
}

// Open implements provider.Settings.
func (s *settings) Open(_ context.Context, host provider.Host) (provider.Provider, error) {
	a := &adapter{
		host:      host,
		options:   s.options,
		usedNames: cache.NewExpiring(),
		pods:      map[types.UID]*trackedPod{},
		queues:    map[types.NamespacedName]*nameQueue{},
		early:     map[types.NamespacedName]*v1.Pod{},
	}
	for _, pod := range host.Pods() {
		a.early[nameOf(pod)] = nil
	}
	log.L = logger{host.Log}
	a.ctx, a.cancel = context.WithCancel(log.WithLogger(context.Background(), logger{host.Log}))
	if err := recovering(host.Log, func() error { return a.construct(s.newProvider) }); err != nil {
		a.cancel()
		return nil, fmt.Errorf("create the provider: %w", err)
	}
	return a, nil
}

func (a *adapter) construct(newProvider nodeutil.NewProviderFunc) error {
	config := a.listers()
	config.Node = newNode(a.host.NodeName)
	podProvider, nodeProvider, err := newProvider(config)
	if err != nil {
		return err
	}
	if podProvider == nil {
		return errors.New("its function returned neither a provider nor an error")
	}
	notifier, notifies := podProvider.(node.PodNotifier)
	a.backend = newBackend(podProvider, notifies, a.options.NumWorkers, a.host.Log)
	a.node = newNodeReporter(a.host, config.Node, nodeProvider)
	if notifies {
		notifier.NotifyPods(a.ctx, a.notified)
	}
	return nil
}

// Run implements provider.Provider.
func (a *adapter) Run(ctx context.Context) error {
	a.mu.Lock()
	a.workers.Go(func() { a.node.run(a.ctx) })
	a.mu.Unlock()
	<-ctx.Done()

	// No worker is started once the lock has been held with the context cancelled.
	a.mu.Lock()
	a.cancel()
	a.mu.Unlock()
	stopped := make(chan struct{})
	go func() {
		a.workers.Wait()
		close(stopped)
	}()
	select {
	case <-stopped:
	case <-time.After(shutdownTimeout):
		a.host.Log.Warn("not waiting any longer for the provider's calls to return")
	}
	return nil
}

// Node implements provider.Provider.
func (a *adapter) Node(context.Context) (provider.NodeInfo, error) { return a.node.info(), nil }

func nameOf(pod *v1.Pod) types.NamespacedName {
	return types.NamespacedName{Namespace: pod.Namespace, Name: pod.Name}
}
